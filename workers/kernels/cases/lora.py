"""Adapters of several ranks in one product, beside rows that have none."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from kvrelay.workers.engine.step import NO_ADAPTER
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.specs import AdapterRows, LoraWeights


@dataclass(frozen=True, slots=True)
class LoraCase:
    depth: int
    widths: tuple[int, ...]  # Of each part.
    ranks: tuple[int, ...]  # Of each slot. Its second part has half of that.
    most_rank: int = 16
    rows: tuple[int, ...] = (1, 40, 300)
    spare_columns: int = 0  # The inputs and the result are slices of rows that are so much wider.


LORA_CASES = {
    "three parts": LoraCase(320, (288, 32, 32), (16, 0, 8, 4)),
    "one deep part": LoraCase(1200, (48,), (16, 16), rows=(1, 17, 257)),
    "high and low ranks": LoraCase(64, (32, 32), (72, 1, 33), most_rank=80, rows=(5, 260)),
    "odd sizes": LoraCase(131, (37, 1, 130, 5), (3, 0, 7, 7, 2), most_rank=7, rows=(2, 33, 259), spare_columns=3),
}
_REAL_ROWS = 1, 16, 256, 257, 2000  # Each height's first and last.
# Llama-3.1-8B's.
REAL_LORA_CASES = {
    "qkv": LoraCase(4096, (4096, 1024, 1024), (16, 0, 8, 16, 4, 16, 16, 16), rows=_REAL_ROWS),
    "gate and up, rank 64": LoraCase(4096, (14336, 14336), (64, 8, 32), 64, _REAL_ROWS),
    "down, rank 256": LoraCase(14336, (4096,), (256, 16, 100), 256, _REAL_ROWS),
}


def random_lora(case: LoraCase, generator: torch.Generator, device: torch.device, dtype: torch.dtype) -> LoraWeights:
    """A product is about as large as an input."""
    edges = tuple(accumulate(case.widths, initial=0))
    a = torch.zeros(len(case.ranks), len(case.widths), case.most_rank, case.depth)
    b = torch.zeros(len(case.ranks), case.most_rank, edges[-1])
    for slot, highest in enumerate(case.ranks):
        for part, (first, end) in enumerate(pairwise(edges)):
            if rank := highest // 2 if part == 1 else highest:
                a[slot, part, :rank].normal_(0, case.depth**-0.5, generator=generator)
                b[slot, :rank, first:end].normal_(0, rank**-0.5, generator=generator)
    ranks = torch.tensor(case.ranks, dtype=torch.int32).to(device)
    return LoraWeights(a.to(device, dtype), b.to(device, dtype), ranks, edges)


def run_lora_case(kernels: Kernels, case: LoraCase, device: torch.device, dtype: torch.dtype) -> None:
    """Give it `CheckedKernels` to have the results compared."""
    generator = torch.Generator().manual_seed(0)

    def randn(rows: int, columns: int) -> Tensor:
        return torch.randn(rows, columns + case.spare_columns, generator=generator).to(device, dtype)[:, :columns]

    weights = random_lora(case, generator, device, dtype)
    for count in case.rows:  # Decodes, and then a prompt.
        slots = torch.randint(NO_ADAPTER, len(case.ranks), (count,), generator=generator, dtype=torch.int32)
        slots[count // 2 :] = 0
        rows = AdapterRows(slots.to(device))
        kernels.add_lora(randn(count, weights.edges[-1]), randn(count, case.depth), weights, rows)
