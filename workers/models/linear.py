"""Linear layers, with CPU weights packed once where that is faster.

Kernels that have their own matmul take the weights. Otherwise oneDNN's packed layout is up to three times faster on a
few rows. On one row the matmul is bound by memory, and the faster layout depends on the processor, so that is measured.
A quantised weight that no kernel takes is unpacked a slice at a time, at each call.
"""

import math
import time
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.specs import Matmul, OwnMatmul
from kvrelay.workers.tensors import memory, torch_internals
from kvrelay.workers.tensors.packed import Packed, Reordered, Weight, join_rows, take_rows, take_the_same_inputs, unpack

_TYPICAL_ROWS = 16
# Without hardware for it, a 16-bit matmul of 128 rows takes five times as long as converting to float32 first.
_WIDEN_ABOVE_ROWS = 24
_UNPACKED_VALUES = 2**22  # At a time.
_SAMPLE_BYTES = 256 * 2**20  # More than the caches hold, as in a real step.
_WORTH_A_COPY = 0.8  # Plain weights are kept beside the packed ones if they take at most this share of the time.


class Linear:
    __slots__ = ("_bias", "_is_embedding", "_order", "_own", "_packed", "_plain_rows", "weight")

    def __init__(self, weight: Weight, bias: Tensor | None = None, *, is_embedding: bool = False) -> None:
        """`is_embedding`: `rows` must go on working after `pack_weights`."""
        self.weight = weight.columns if isinstance(weight, Reordered) else weight
        self._order = weight.order if isinstance(weight, Reordered) else None
        self._bias = bias
        self._is_embedding = is_embedding
        self._own: OwnMatmul | None = None
        self._packed: Matmul | None = None
        self._plain_rows = math.inf  # The plain weight serves inputs of up to this many rows.

    @classmethod
    def merged(cls, parts: list[Weight], bias: Tensor | None = None) -> "Linear":
        """Its output is the parts' outputs, side by side. The parts may differ in format."""
        runs = [[parts[0]]]
        for before, part in pairwise(parts):
            if _element(before) != _element(part) or not take_the_same_inputs(before, part):
                runs.append([])
            runs[-1].append(part)
        weights = [join_rows(run) for run in runs]
        return cls(weights[0], bias) if len(weights) == 1 else _SideBySide(weights, bias)

    def rows(self, indices: Tensor, like: Tensor) -> Tensor:
        """An embedding's lookup, in the dtype of `like`."""
        rows = self._own.rows(indices, like) if self._own else unpack(take_rows(self.weight, indices), like.dtype)
        return rows if self._order is None else rows.index_select(1, self._order.argsort())

    def __call__(self, x: Tensor) -> Tensor:
        if self._order is not None:
            x = x.index_select(1, self._order)
        if self._own:
            return self._own(x)
        weight = self.weight
        if isinstance(weight, Packed):
            return self._matmul_in_slices(x, max(1, _UNPACKED_VALUES // weight.depth))
        if x.shape[0] <= self._plain_rows:
            return functional.linear(x, weight, self._bias)
        return self._matmul_in_slices(x, 1024) if self._packed is None else self._packed(x)

    @property
    def matmul(self) -> Matmul:
        return self._own if self._own and self._order is None else self

    @property
    def parts(self) -> list["Linear"]:
        """One for each matmul."""
        return [self]

    @property
    def plain(self) -> Tensor:
        assert isinstance(self.weight, Tensor)
        return self.weight

    def hand_to(self, kernels: Kernels) -> bool:
        self._own = kernels.own_matmul(self.weight, self._bias)
        if self._own:
            self.drop_weight()
        return self._own is not None

    def pack(self) -> Matmul:
        if self._packed is None:
            self._packed = torch_internals.onednn_matmul(self.plain, self._bias, _TYPICAL_ROWS)
            self._plain_rows = 1
        return self._packed

    def drop_weight(self) -> None:
        self._plain_rows = -1
        if self._own or not self._is_embedding:
            self.weight = torch.empty(0)
            memory.give_back_freed()

    def widen_many_rows(self) -> None:
        self._plain_rows = _WIDEN_ABOVE_ROWS

    def _matmul_in_slices(self, x: Tensor, outputs: int) -> Tensor:
        """So that no second copy of the weight is held. A CPU works in float32."""
        weight, wide = self.weight, x.float() if x.is_cpu else x
        slices = (weight[first : first + outputs] for first in range(0, weight.shape[0], outputs))
        out = torch.cat([functional.linear(wide, unpack(part, wide.dtype)) for part in slices], dim=1)
        return (out if self._bias is None else out + self._bias).to(x.dtype)


class _SideBySide(Linear):
    """A merged layer whose parts' formats need a matmul each."""

    __slots__ = ("_parts",)

    def __init__(self, weights: list[Weight], bias: Tensor | None) -> None:
        super().__init__(torch.empty(0))
        biases = [None] * len(weights) if bias is None else bias.split([weight.shape[0] for weight in weights])
        self._parts = list(map(Linear, weights, biases))

    def __call__(self, x: Tensor) -> Tensor:
        return torch.cat([part(x) for part in self._parts], dim=1)

    @property
    def parts(self) -> list[Linear]:
        return self._parts


def pack_weights(linears: list[Linear], kernels: Kernels) -> None:
    parts = [part for linear in linears for part in linear.parts]
    linears = [part for part in parts if not part.hand_to(kernels) and isinstance(part.weight, Tensor)]
    if not linears:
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
            linear.drop_weight()


def _element(weight: Weight) -> str | None:
    return weight.element if isinstance(weight, Packed) else None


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
