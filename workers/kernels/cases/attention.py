"""Attention, and the small operations around it."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from kvrelay.workers.engine.cache.groups import Window
from kvrelay.workers.kernels.checked import CheckedKernels
from kvrelay.workers.kernels.reference import FP8, Kernels, to_pool
from kvrelay.workers.kernels.specs import SILU, AttentionSpec, HeadNorms, KVScales
from kvrelay.workers.tensors.batch import lay_out
from kvrelay.workers.tensors.kv_cache import AttentionState, KVPool, PoolLayout, allocate_blocks


@dataclass(frozen=True, slots=True)
class Case:
    heads: int = 4
    kv_heads: int = 2
    dim: int = 64
    block_size: int = 16
    window: int = 0
    is_chunked: bool = False
    fp8: bool = False  # The pool's dtype.
    softcap: float = 0.0
    sinks: bool = False
    rope: bool = True
    head_norms: bool = False
    float32_norms: bool = False  # Their weights, whatever the model's dtype.
    gap_bytes: int = 0  # After each block, as when another group's blocks are larger.
    skipped_elements: int = 0  # Of the pool, before the blocks that are used.
    cached: int = 0  # Tokens that each sequence has before its first step. A multiple of the block size.
    image_tokens: int = 0  # Prompts have images of this length, whose tokens see each other.


CASES = {
    "grouped heads": Case(heads=8, dim=128),
    "odd sizes": Case(heads=3, kv_heads=1, dim=40, block_size=5, head_norms=True),
    "window and sinks": Case(window=21, sinks=True, rope=False),
    "chunks": Case(window=24, is_chunked=True, dim=32),
    "an FP8 pool": Case(fp8=True, dim=48, head_norms=True),
    "soft cap and wide heads": Case(heads=2, dim=256, softcap=2.0),
    "past 4 GiB and 2**31 elements": Case(skipped_elements=2**31),
    "long cached prefixes": Case(cached=2400),
}

IMAGE_CASES = {
    "images": Case(image_tokens=50),
    "images that outgrow the window": Case(heads=3, kv_heads=1, dim=40, block_size=5, window=21, image_tokens=90),
}

# As published models have them. A GPU's tiles depend on these sizes.
_GEMMA = Case(head_norms=True, float32_norms=True, gap_bytes=4096)
REAL_CASES = {
    "gpt-oss in FP8": Case(heads=16, window=128, sinks=True, fp8=True, cached=1024),
    "Llama 4's chunks": Case(heads=10, dim=128, window=1024, is_chunked=True, cached=1952),
    "Gemma 4's window": replace(_GEMMA, dim=256, window=1024, cached=1200),
    "Gemma 4's images": replace(_GEMMA, dim=256, window=1024, cached=1200, image_tokens=140),
    "Gemma 4's full layers": replace(_GEMMA, heads=8, kv_heads=1, dim=512, cached=320),
    "Qwen3.5 in FP8": replace(_GEMMA, heads=6, kv_heads=1, dim=256, fp8=True, cached=320),
}


class CaseStep(NamedTuple):
    chunks: list[tuple[int, int, int]]  # (sequence, start, end)
    graph: tuple[int, int] | None = None  # The (tokens, sequences) that it is padded to.
    verifies: bool = False


_STEPS = [
    # Prefills, then a mixed step, then decodes.
    CaseStep([(0, 0, 1), (1, 0, 70), (2, 0, 32)]),
    CaseStep([(0, 1, 2), (2, 32, 33), (1, 70, 230)]),
    CaseStep([(1, 230, 231), (0, 2, 3), (2, 33, 34)]),
    CaseStep([(1, 231, 232)]),
    # The rest go over the same keys again.
    CaseStep([(0, 2, 3), (1, 231, 232)], (3, 3)),
    CaseStep([(0, 2, 3), (2, 32, 34), (1, 213, 232)], (24, 5)),
    CaseStep([(0, 2, 3), (2, 29, 34), (1, 200, 232)], verifies=True),
    CaseStep([(2, 31, 34), (0, 2, 3), (1, 223, 232)], (16, 4), verifies=True),
]
LONGEST = 232


def case_steps(*, graphs: bool, drafts: bool = True) -> list[CaseStep]:
    return [step for step in _STEPS if (graphs or not step.graph) and (drafts or not step.verifies)]


def check_case(fast: Kernels, case: Case, device: torch.device, dtype: torch.dtype, *, graphs: bool = False) -> None:
    """Raises `KernelMismatchError` if `fast` disagrees with the reference. `graphs` adds padded batches."""
    run_case(CheckedKernels(fast), case, device, dtype, graphs=graphs)


def run_case(kernels: Kernels, case: Case, device: torch.device, dtype: torch.dtype, *, graphs: bool = False) -> None:
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    def norm_weight(length: int) -> torch.Tensor:
        return 1 + randn(length).float() / 3 if case.float32_norms else randn(length)

    layout = PoolLayout([AttentionState(case.kv_heads, case.dim)] * 2, case.block_size, FP8 if case.fp8 else dtype)
    layout.block_bytes += case.gap_bytes
    first = max(1, -(-case.skipped_elements * dtype.itemsize // layout.block_bytes))
    each = -(-(case.cached + LONGEST) // case.block_size)
    [pool] = KVPool(layout, allocate_blocks(layout, first + 3 * each, device)).views
    for unwritten in pool[first:], pool[0]:  # NaN in every dtype, so that reading such a slot shows.
        unwritten.view(torch.uint8).fill_(0xFF)
    tables = (torch.randperm(3 * each, generator=generator) + first).view(3, each).tolist()
    for table in tables if case.cached else ():
        prefix = table[: case.cached // case.block_size]
        pool[prefix] = to_pool(randn(len(prefix), *pool.shape[1:]), pool.dtype, 0.02)

    window, sinks = Window(case.window, case.is_chunked), randn(case.heads) + 2 if case.sinks else None
    spec = AttentionSpec(case.dim**-0.5, window, case.softcap, sinks, KVScales(0.02, 0.005), case.image_tokens > 0)
    norms = HeadNorms(norm_weight(case.dim), norm_weight(case.dim), 1e-6) if case.head_norms else None
    for step, graph, verifies in case_steps(graphs=graphs):
        sequences = []
        for index, start, end in step:  # The blocks that a window has left are gone.
            stale = spec.window.first_seen(case.cached + start) // case.block_size
            sequences.append((case.cached + start, case.cached + end, [0] * stale + tables[index][stale:]))
        batch = replace(lay_out(sequences, case.block_size, device, graph), verifies=verifies)
        if case.image_tokens and not graph and not verifies:
            batch.last_seen = _last_seen(sequences, case.image_tokens).to(device)
        angles = randn(len(batch.positions), 1, case.dim).float()
        qkv = randn(len(batch.positions), case.heads + 2 * case.kv_heads, case.dim)
        query = kernels.rope_store(
            qkv, pool, 1, batch, (angles.cos(), angles.sin()) if case.rope else None, norms, spec.kv_scales
        )
        kernels.attend(query, pool, 1, batch, spec)

    kernels.rotation(batch.positions, randn(case.dim).float(), 1.25)
    hidden = case.heads * case.dim
    for residual in (None, randn(3, hidden)):
        kernels.add_norm(randn(3, hidden), residual, norm_weight(hidden), 1e-5)
    kernels.activate(randn(3, 2 * (1024 + hidden)), SILU)
    for bias in (None, randn(75)):
        if matmul := kernels.own_matmul(randn(75, hidden), bias):
            for rows in (1, 8, 111):
                matmul(randn(rows, hidden))


def _last_seen(sequences: list[tuple[int, int, list[int]]], image_tokens: int) -> torch.Tensor:
    """Three tokens of text come before each image, and a chunk's last image is shorter."""
    last_seen = []
    for start, end, _ in sequences:
        for position in range(start, end):
            place = (position - start) % (3 + image_tokens)
            last_seen.append(position if place < 3 else min(position - place + 3 + image_tokens, end) - 1)
    return torch.tensor(last_seen, dtype=torch.int32)
