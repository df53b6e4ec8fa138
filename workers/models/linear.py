"""Linear layers, with CPU weights packed once where that is faster.

Kernels that have their own matmul take the weights. Otherwise oneDNN's packed layout is up to three times faster on a
few rows. On one row the matmul is bound by memory, and the faster layout depends on the processor, so that is measured.
"""

import math
import time
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.specs import Matmul, OwnMatmul
from kvrelay.workers.tensors import memory, torch_internals
from kvrelay.workers.tensors.packed import Weight, join_rows

_TYPICAL_ROWS = 16
# Without hardware for it, a 16-bit matmul of 128 rows takes five times as long as converting to float32 first.
_WIDEN_ABOVE_ROWS = 24
_SAMPLE_BYTES = 256 * 2**20  # More than the caches hold, as in a real step.
_WORTH_A_COPY = 0.8  # Plain weights are kept beside the packed ones if they take at most this share of the time.


class Linear:
    __slots__ = ("_bias", "_own", "_packed", "_plain_rows", "plain")

    def __init__(self, weight: Tensor, bias: Tensor | None = None) -> None:
        self.plain = weight
        self._bias = bias
        self._own: OwnMatmul | None = None
        self._packed: Matmul | None = None
        self._plain_rows = math.inf  # The plain weight serves inputs of up to this many rows.

    @classmethod
    def merged(cls, parts: list[Weight], bias: Tensor | None = None) -> "Linear":
        """Its output is the parts' outputs, side by side. The parts may differ in format."""
        weight = join_rows(parts)
        assert isinstance(weight, Tensor)
        return cls(weight, bias)

    def rows(self, indices: Tensor, like: Tensor) -> Tensor:
        """An embedding's lookup, in the dtype of `like`."""
        return self._own.rows(indices, like) if self._own else self.plain.index_select(0, indices)

    def __call__(self, x: Tensor) -> Tensor:
        if self._own:
            return self._own(x)
        if x.shape[0] <= self._plain_rows:
            return functional.linear(x, self.plain, self._bias)
        return self._widened_matmul(x) if self._packed is None else self._packed(x)

    @property
    def matmul(self) -> Matmul:
        return self._own or self

    def hand_to(self, kernels: Kernels) -> bool:
        self._own = kernels.own_matmul(self.plain, self._bias)
        if self._own:
            self.drop_plain()
        return self._own is not None

    def pack(self) -> Matmul:
        if self._packed is None:
            self._packed = torch_internals.onednn_matmul(self.plain, self._bias, _TYPICAL_ROWS)
            self._plain_rows = 1
        return self._packed

    def drop_plain(self) -> None:
        self.plain, self._plain_rows = self.plain.new_empty(0), -1
        memory.give_back_freed()

    def widen_many_rows(self) -> None:
        self._plain_rows = _WIDEN_ABOVE_ROWS

    def _widened_matmul(self, x: Tensor) -> Tensor:
        """In float32, a slice of the weight at a time, so that no second copy of it is held."""
        wide = x.float()
        out = torch.cat([functional.linear(wide, part.float()) for part in self.plain.split(1024)], dim=1)
        return (out if self._bias is None else out + self._bias).to(x.dtype)


def pack_weights(linears: list[Linear], kernels: Kernels) -> None:
    if all(linear.hand_to(kernels) for linear in linears):
        return
    first = linears[0].plain
    if not _can_pack(first):
        for linear in linears if first.is_cpu and first.itemsize == 2 else ():
            linear.widen_many_rows()
        return
    totals = list(accumulate(linear.plain.nbytes for linear in linears))
    sample = linears[: bisect_left(totals, _SAMPLE_BYTES) + 1]
    packed = [linear.pack() for linear in sample]
    room_for_both = 8 * totals[-1] < memory.free_bytes(torch.device("cpu"))
    keep_plain = room_for_both and _plain_wins_on_one_row(sample, packed)
    for linear in linears:
        linear.pack()
        if not keep_plain:
            linear.drop_plain()


def _can_pack(weight: Tensor) -> bool:
    if weight.is_cuda or not torch.backends.mkldnn.is_available():
        return False
    if weight.dtype == torch.bfloat16:
        return torch_internals.onednn_has_bfloat16()
    return weight.dtype == torch.float32


def _plain_wins_on_one_row(sample: list[Linear], packed: list[Matmul]) -> bool:
    rows = [linear.plain[:1].clone() for linear in sample]

    def seconds(matmuls: Sequence[Matmul]) -> float:
        start = time.perf_counter()
        for matmul, row in zip(matmuls, rows, strict=True):
            matmul(row)
        return time.perf_counter() - start

    plain_s, packed_s = zip(*[(seconds(sample), seconds(packed)) for _ in range(6)], strict=True)
    return bool(min(plain_s) < _WORTH_A_COPY * min(packed_s))
