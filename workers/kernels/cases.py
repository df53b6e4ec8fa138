"""Shapes and options that between them take every branch of a fast path, each checked against the reference."""

from dataclasses import dataclass

import torch

from kvrelay.workers.kernels.checked import CheckedKernels
from kvrelay.workers.kernels.reference import AttentionSpec, HeadNorms, Kernels
from kvrelay.workers.tensors.batch import lay_out
from kvrelay.workers.tensors.kv_cache import KVShape, allocate_pool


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
    cached: int = 0  # Tokens that each sequence has before its first step. A multiple of the block size.


CASES = {
    "grouped heads": Case(heads=8, dim=128),
    "odd sizes": Case(heads=3, kv_heads=1, dim=40, block_size=5, head_norms=True),
    "window and sinks": Case(window=21, sinks=True, rope=False),
    "soft cap and wide heads": Case(heads=2, dim=256, softcap=2.0),
    "past 4 GiB and 2**31 elements": Case(skipped_elements=2**31),
    "long cached prefixes": Case(cached=2400),
}


# (sequence, start, end). Prefills, then a mixed step, then decodes.
_STEPS = [
    [(0, 0, 1), (1, 0, 70), (2, 0, 32)],
    [(0, 1, 2), (2, 32, 33), (1, 70, 230)],
    [(1, 230, 231), (0, 2, 3), (2, 33, 34)],
    [(1, 231, 232)],
]
# Steps over the same keys, each with the (tokens, sequences) of the graph that it is padded to.
_GRAPH_STEPS = [
    ([(0, 2, 3), (1, 231, 232)], (3, 3)),
    ([(0, 2, 3), (2, 32, 34), (1, 213, 232)], (24, 5)),
]
_LONGEST = 232


def check_case(fast: Kernels, case: Case, device: torch.device, dtype: torch.dtype, *, graphs: bool = False) -> None:
    """Raises `KernelMismatchError` if `fast` disagrees with the reference. `graphs` adds padded batches."""
    run_case(CheckedKernels(fast), case, device, dtype, graphs=graphs)


def run_case(kernels: Kernels, case: Case, device: torch.device, dtype: torch.dtype, *, graphs: bool = False) -> None:
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    shape = KVShape(num_layers=2, num_kv_heads=case.kv_heads, head_dim=case.dim)
    first = -(-case.skipped_elements * dtype.itemsize // shape.block_bytes(case.block_size, dtype))
    each = -(-(case.cached + _LONGEST) // case.block_size)
    pool = allocate_pool(shape, first + 3 * each, case.block_size, dtype, device)
    pool[first:] = pool[0] = torch.nan  # Reading a slot that was never written must show.
    tables = (torch.randperm(3 * each, generator=generator) + first).view(3, each).tolist()
    for table in tables if case.cached else ():
        prefix = table[: case.cached // case.block_size]
        pool[prefix] = randn(len(prefix), *pool.shape[1:])

    spec = AttentionSpec(case.dim**-0.5, case.window, case.softcap, randn(case.heads) + 2 if case.sinks else None)
    norms = HeadNorms(randn(case.dim), randn(case.dim), 1e-6) if case.head_norms else None
    for step, graph in [*((step, None) for step in _STEPS), *(_GRAPH_STEPS if graphs else ())]:
        sequences = [(case.cached + start, case.cached + end, tables[index]) for index, start, end in step]
        batch = lay_out(sequences, case.block_size, device, graph)
        angles = randn(len(batch.positions), 1, case.dim).float()
        qkv = randn(len(batch.positions), case.heads + 2 * case.kv_heads, case.dim)
        query = kernels.rope_store(qkv, pool, 1, batch, (angles.cos(), angles.sin()) if case.rope else None, norms)
        kernels.attend(query, pool, 1, batch, spec)

    kernels.rotation(batch.positions, randn(case.dim).float(), 1.25)
    hidden = case.heads * case.dim
    for residual in (None, randn(3, hidden)):
        kernels.add_norm(randn(3, hidden), residual, randn(hidden), 1e-5)
    kernels.silu_mul(randn(3, 2 * (1024 + hidden)))
    for bias in (None, randn(75)):
        if matmul := kernels.own_matmul(randn(75, hidden), bias):
            for rows in (1, 8, 111):
                matmul(randn(rows, hidden))
