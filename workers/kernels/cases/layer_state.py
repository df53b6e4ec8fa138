"""Latent attention and the recurrent layers, in a pool that they share with another group."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvrelay.workers.engine.step import state_table
from kvrelay.workers.kernels.cases.attention import LONGEST, case_steps
from kvrelay.workers.kernels.recurrence import convolution_rows
from kvrelay.workers.kernels.reference import FP8, Kernels, to_pool
from kvrelay.workers.kernels.specs import AttentionSpec, KVScales, Scan
from kvrelay.workers.tensors.batch import lay_out
from kvrelay.workers.tensors.kv_cache import AttentionState, LayerState, RecurrentState, allocate_pool


@dataclass(frozen=True, slots=True)
class LatentCase:
    heads: int
    rank: int
    rope_dim: int
    block_size: int = 16
    fp8: bool = False
    cached: int = 0  # Tokens that each sequence has before its first step. A multiple of the block size.


@dataclass(frozen=True, slots=True)
class RecurrentCase:
    is_mamba: bool
    groups: int  # The pool's heads.
    heads: int
    key_dim: int
    value_dim: int
    taps: int = 4
    kv_dim: int = 64  # Of the attention layer beside it, which sets the size of a block.
    longer_by: int = 0  # Tokens added to the longest sequence's first chunk.


LATENT_CASES = {
    "DeepSeek's latent": LatentCase(heads=16, rank=512, rope_dim=64),
    "odd latent in FP8": LatentCase(heads=5, rank=24, rope_dim=6, block_size=5, fp8=True),
}

RECURRENT_CASES = {
    "Qwen's delta net": RecurrentCase(False, groups=1, heads=2, key_dim=128, value_dim=128, kv_dim=200),
    "odd delta net": RecurrentCase(False, groups=2, heads=6, key_dim=12, value_dim=10, taps=3, kv_dim=5),
    "Nemotron's Mamba": RecurrentCase(True, groups=1, heads=2, key_dim=128, value_dim=64, kv_dim=200),
    "odd Mamba": RecurrentCase(True, groups=2, heads=6, key_dim=12, value_dim=10, taps=2, kv_dim=5),
}

# Too long for a quick test.
REAL_LATENT_CASES = {
    "DeepSeek on one rank": LatentCase(heads=128, rank=512, rope_dim=64),
    "DeepSeek on eight ranks": LatentCase(heads=16, rank=512, rope_dim=64, cached=1024),
    "DeepSeek on eight ranks in FP8": LatentCase(heads=16, rank=512, rope_dim=64, fp8=True, cached=320),
    "GLM's latent": LatentCase(heads=20, rank=512, rope_dim=64, cached=320),
}

REAL_RECURRENT_CASES = {
    "Qwen3.5 on four ranks": RecurrentCase(False, 4, 12, key_dim=128, value_dim=128, kv_dim=1024, longer_by=1000),
    "Nemotron 3 on four ranks": RecurrentCase(True, 2, 16, key_dim=128, value_dim=64, kv_dim=192, longer_by=1000),
}


class _Random:
    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.generator, self._target = torch.Generator().manual_seed(0), (device, dtype)

    def __call__(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator).to(*self._target)

    def sliced(self, tokens: int, *shape: int) -> Tensor:
        """A slice of wider rows, as a merged matmul leaves it."""
        return self(tokens, torch.Size(shape).numel() + 32)[:, 16:-16].view(tokens, *shape)


def run_latent_case(
    kernels: Kernels, case: LatentCase, device: torch.device, dtype: torch.dtype, *, graphs: bool = False
) -> None:
    randn, dim = _Random(device, dtype), case.rank + case.rope_dim
    each = -(-(case.cached + LONGEST) // case.block_size)
    layers = [AttentionState(1, dim, is_latent=True)] * 2
    whole = allocate_pool(layers, 3 * each, case.block_size, FP8 if case.fp8 else dtype, device)
    whole.blocks.fill_(0xFF)  # NaN in every dtype, so that reading a slot that was never written shows.
    [pool], tables = whole.views, torch.randperm(3 * each, generator=randn.generator).view(3, each).tolist()
    spec, norm = AttentionSpec(dim**-0.5, kv_scales=KVScales(0.02, 0.02)), randn(case.rank)
    for table in tables if case.cached else ():
        prefix = table[: case.cached // case.block_size]
        pool[prefix] = to_pool(randn(len(prefix), *pool.shape[1:]), pool.dtype, spec.kv_scales.key)
    for step, graph, verifies in case_steps(graphs=graphs):
        sequences = [(case.cached + start, case.cached + end, tables[index]) for index, start, end in step]
        batch = replace(lay_out(sequences, case.block_size, device, graph), verifies=verifies)
        angles = randn(tokens := len(batch.positions), 1, case.rope_dim).float()
        query, latent = randn(tokens, case.heads, 16 + case.rope_dim)[..., 16:], randn.sliced(tokens, dim)
        rotation = angles.cos(), angles.sin()
        rotated = kernels.latent_store(query, latent, pool, 1, batch, rotation, norm, 1e-6, spec.kv_scales)
        kernels.attend_latent(
            torch.cat([randn(tokens, case.heads, case.rank), rotated], 2), pool, 1, batch, spec, case.rank
        )


def run_recurrent_case(
    kernels: Kernels, case: RecurrentCase, device: torch.device, dtype: torch.dtype, *, graphs: bool = False
) -> None:
    randn, members = _Random(device, dtype), case.heads // case.groups
    height, width = (case.value_dim, case.key_dim) if case.is_mamba else (case.key_dim, case.value_dim)
    channels = 2 * case.key_dim + members * case.value_dim
    conv_rows = convolution_rows(channels, case.taps, width)
    layer = RecurrentState(case.groups, conv_rows + members * height, width)
    layers: list[LayerState] = [AttentionState(2, case.kv_dim), layer, layer]
    count = allocate_pool(layers, 1, 16, torch.float32, device).layout.groups.state_blocks
    whole = allocate_pool(layers, 6 * count, 16, torch.float32, device)
    whole.blocks.fill_(0xFF)
    pool, (_, row) = whole.views[1], whole.layout.places[2]
    states = torch.randperm(6 * count, generator=randn.generator).view(3, 2, count).tolist()

    weight, bias = randn(case.groups, channels, case.taps), randn(case.groups, channels) if case.is_mamba else None
    rate, step_bias, skip = (randn(case.heads).float() for _ in range(3))
    scan = Scan((2 * rate - 2).exp(), step_bias, case.key_dim, case.value_dim)
    if case.is_mamba:
        scan = Scan(scan.rate, scan.bias, case.key_dim, case.value_dim, skip, (0.05, 3.0))
    for number, (step, graph, _) in enumerate(case_steps(graphs=graphs, drafts=False)):
        sequences = []
        for index, start, end in step:
            source = states[index][0]
            if (number + index) % 2:  # It leaves its state as it is, and goes on in other blocks.
                states[index].reverse()
            added = case.longer_by if index == 1 else 0
            sequences.append((start and start + added, end + added, list(state_table(source, states[index][0]))))
        batch = lay_out(sequences, 0, device, graph)
        tokens = len(batch.positions)
        mixed = kernels.convolve(randn.sliced(tokens, case.groups, channels), weight, bias, pool, row, batch)
        decay, beta = randn.sliced(tokens, case.heads), randn.sliced(tokens, case.heads)
        if case.is_mamba:
            kernels.mamba_scan(mixed, decay, scan, pool, row + conv_rows, batch)
        else:
            kernels.delta_scan(mixed, decay, beta, scan, pool, row + conv_rows, batch)

    shape = (case.groups, members * case.value_dim) if case.is_mamba else (case.heads, case.value_dim)
    kernels.gated_norm(randn(5, *shape), randn.sliced(5, *shape), randn(*shape), 1e-6, gate_first=case.is_mamba)
