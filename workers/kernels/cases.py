"""Shapes and options that between them take every branch of a fast path, each checked against the reference."""

from dataclasses import dataclass

import torch

from kvrelay.core.wire import Request, SamplingParams
from kvrelay.workers.batch import pack
from kvrelay.workers.kernels.checked import CheckedKernels
from kvrelay.workers.kernels.reference import AttentionSpec, Experts, HeadNorms, Kernels
from kvrelay.workers.kv_cache import KVShape, allocate_pool
from kvrelay.workers.sequence import Chunk, Sequence


@dataclass(frozen=True, slots=True)
class Case:
    heads: int = 4
    kv_heads: int = 2
    dim: int = 64
    block_size: int = 16
    window: int = 0
    softcap: float = 0.0
    sinks: bool = False
    rope: bool = True
    head_norms: bool = False
    skipped_elements: int = 0  # Of the pool, before the blocks that are used.


CASES = {
    "grouped heads": Case(heads=8, dim=128),
    "odd sizes": Case(heads=3, kv_heads=1, dim=40, block_size=5, head_norms=True),
    "window and sinks": Case(window=21, sinks=True, rope=False),
    "soft cap and wide heads": Case(heads=2, dim=256, softcap=2.0),
    "past 4 GiB and 2**31 elements": Case(skipped_elements=2**31),
}


@dataclass(frozen=True, slots=True)
class MixtureCase:
    experts: int
    per_token: int
    hidden: int
    inner: int
    rows: tuple[int, ...]
    favoured: int = 0  # So many of the last experts are always chosen.


MIXTURE_CASES = {
    "odd experts": MixtureCase(experts=5, per_token=3, hidden=136, inner=70, rows=(1, 20, 60)),
    "crowded and idle experts": MixtureCase(experts=8, per_token=2, hidden=32, inner=16, rows=(17, 520), favoured=2),
}

# (sequence, start, end). Prefills, then a mixed step, then decodes.
_STEPS = [
    [(0, 0, 1), (1, 0, 70), (2, 0, 32)],
    [(0, 1, 2), (2, 32, 33), (1, 70, 230)],
    [(1, 230, 231), (0, 2, 3), (2, 33, 34)],
    [(1, 231, 232)],
]
_LONGEST = 232


def check_case(fast: Kernels, case: Case, device: torch.device, dtype: torch.dtype) -> None:
    """Raises `KernelMismatchError` if `fast` disagrees with the reference."""
    run_case(CheckedKernels(fast), case, device, dtype)


def run_mixture_case(kernels: Kernels, case: MixtureCase, device: torch.device, dtype: torch.dtype) -> None:
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    gate_up, down = randn(case.experts, 2 * case.inner, case.hidden), randn(case.experts, case.hidden, case.inner)
    experts = Experts(gate_up * case.hidden**-0.5, down * case.inner**-0.5)
    for rows in case.rows:
        scores = randn(rows, case.experts).float()
        scores[:, case.experts - case.favoured :] += 20
        shares, chosen = scores.softmax(-1).topk(case.per_token)
        kernels.mix_experts(randn(rows, case.hidden), experts, chosen, shares)


def run_case(kernels: Kernels, case: Case, device: torch.device, dtype: torch.dtype) -> None:
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    shape = KVShape(num_layers=2, num_kv_heads=case.kv_heads, head_dim=case.dim)
    first = -(-case.skipped_elements * dtype.itemsize // shape.block_bytes(case.block_size, dtype))
    each = -(-_LONGEST // case.block_size)
    pool = allocate_pool(shape, first + 3 * each, case.block_size, dtype, device)
    pool[first:] = pool[0] = torch.nan  # Reading a slot that was never written must show.
    sequences = [Sequence(Request("case", [0] * _LONGEST, SamplingParams(1)), b"", 0) for _ in range(3)]
    for sequence, blocks in zip(sequences, torch.randperm(3 * each, generator=generator).split(each), strict=True):
        sequence.blocks = (blocks + first).tolist()

    spec = AttentionSpec(case.dim**-0.5, case.window, case.softcap, randn(case.heads) + 2 if case.sinks else None)
    norms = HeadNorms(randn(case.dim), randn(case.dim), 1e-6) if case.head_norms else None
    for step in _STEPS:
        chunks = [Chunk(sequences[index], start, end, True) for index, start, end in step]
        batch = pack(chunks, case.block_size).to(device)
        angles = randn(len(batch.positions), 1, case.dim).float()
        qkv = randn(len(batch.positions), case.heads + 2 * case.kv_heads, case.dim)
        query = kernels.rope_store(qkv, pool, 1, batch, (angles.cos(), angles.sin()) if case.rope else None, norms)
        kernels.attend(query, pool, 1, batch, spec)

    hidden = case.heads * case.dim
    for residual in (None, randn(3, hidden)):
        kernels.add_norm(randn(3, hidden), residual, randn(hidden), 1e-5)
    kernels.silu_mul(randn(3, 2 * (1024 + hidden)))
    for bias in (None, randn(75)):
        if product := kernels.own_product(randn(75, hidden), bias):
            for rows in (1, 8, 111):
                product(randn(rows, hidden))
    keys = torch.randint(-(2**31), 2**31, (2, 2), dtype=torch.int32, generator=generator)
    kernels.add_noise(randn(2, 5000).float(), keys.to(device))
