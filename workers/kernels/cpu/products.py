"""Matmuls by the C kernels, of plain float32 weights and of packed ones. Inputs of any dtype multiply in float32."""

import ctypes
import math
import threading
from collections.abc import Callable
from ctypes import byref

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.workers.kernels.cpu.bindings import NUMBER_TYPES, Linear, address, widened
from kvrelay.workers.kernels.reference import FP8
from kvrelay.workers.kernels.specs import Activation, Experts
from kvrelay.workers.tensors.memory import map_pages
from kvrelay.workers.tensors.packed import Packed, Weight

_MAPPING_BYTES = 2**26  # Small weights share a mapping, so that huge pages cover them too.
_LINE_BYTES = 64


class _Rows:
    """A weight as it was loaded, or all of a layer's experts, one row after another."""

    def __init__(self, weight: Weight, bias: Tensor | None) -> None:
        *leading, depth = weight.shape
        bias, width = None if bias is None else bias.float(), math.prod(leading)
        self.linear = linear = Linear(depth=depth, width=width)
        if isinstance(weight, Packed):
            parts = [weight.codes, bias, weight.scales, weight.zeros, weight.row_scales]
            linear.element, linear.group = NUMBER_TYPES.index(weight.element), weight.group
            linear.scale_type = NUMBER_TYPES.index("fp8" if weight.scales.dtype == FP8 else weight.scales.dtype)
            assert weight.codes.shape[-1] * 8 >= depth * weight.bits and weight.scales.shape[-1] * weight.group >= depth
        else:
            parts = [weight.float(), bias]
        self._parts = {index: part.contiguous() for index, part in enumerate(parts) if part is not None}
        for index, part in self._parts.items():
            linear.parts[index], linear.row_bytes[index] = part.data_ptr(), part.nbytes // max(1, width)

    def panel_bytes(self, columns: int) -> list[int]:
        """Of each part, in panels of so many columns in all."""
        return [columns * -(-size // 4) * 4 for size in self.linear.row_bytes]


class Matmul:
    def __init__(self, library: ctypes.CDLL, linear: Linear, panels: Tensor) -> None:
        self._c = library
        self._panels = panels  # `linear` holds only their addresses.
        self.linear = linear

    def __call__(self, x: Tensor) -> Tensor:
        (rows, depth), wide = x.shape, widened(x)
        assert depth == self.linear.depth
        out = wide.new_empty(rows, self.linear.width)
        self._c.matmul(out.data_ptr(), wide.data_ptr(), byref(self.linear), rows)
        return out.to(x.dtype)

    def rows(self, indices: Tensor, like: Tensor) -> Tensor:
        indices = indices.long().contiguous()
        if (indices.numpy().view("uint64") >= self.linear.width).any():
            raise IndexError(f"a weight of {self.linear.width} rows has no such row")
        out = torch.empty(len(indices), self.linear.depth, dtype=torch.float32)
        self._c.weight_rows(out.data_ptr(), byref(self.linear), indices.data_ptr(), len(indices))
        return out.to(like.dtype)


class Products:
    def __init__(self, library: ctypes.CDLL) -> None:
        self._c = library
        self._columns: int = library.panel_width()
        self._room = torch.empty(0)  # What is left of the weights' latest mapping.
        self._room_lock = threading.Lock()

    def matmul(self, weight: Weight, bias: Tensor | None) -> Matmul:
        """It copies the weight into panels, packed as it was, and keeps nothing of the original."""
        rows = _Rows(weight, bias)
        linear = Linear.from_buffer_copy(rows.linear)
        sizes = rows.panel_bytes(linear.width + -linear.width % self._columns)
        panels = self._allocate(sum(sizes))
        for index, size in enumerate(sizes):
            linear.parts[index] = panels.data_ptr() + sum(sizes[:index]) if size else None
        self._c.fill_panels(byref(linear), byref(rows.linear))
        return Matmul(self._c, linear, panels)

    def mix_experts(
        self,
        x: Tensor,
        experts: Experts,
        chosen: Tensor,
        shares: Tensor,
        activate: Callable[[Tensor, Activation], Tensor],
    ) -> Tensor:
        ordered, order = chosen.flatten().sort()
        busy, counts = ordered.unique_consecutive(return_counts=True)
        starts = functional.pad(counts.cumsum(0), (1, 0))

        def multiply(inputs: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
            (count, width, depth), stack, threads = weight.shape, _Rows(weight, bias), torch.get_num_threads()
            assert depth == inputs.shape[1] and (busy.numpy().view("uint64") < count).all()
            out = inputs.new_empty(len(inputs), width)
            room = torch.empty(threads, sum(stack.panel_bytes(2 * self._columns)), dtype=torch.uint8)
            self._c.expert_matmul(
                out.data_ptr(), address(inputs), byref(stack.linear), width, busy.data_ptr(), starts.data_ptr(),
                len(busy), room.data_ptr(), threads,
            )  # fmt: skip
            return out

        gate_up = multiply(x.float().index_select(0, order // chosen.shape[1]), experts.gate_up, experts.gate_up_bias)
        results = multiply(activate(gate_up, experts.activation), experts.down, experts.down_bias)
        places = order.argsort().view(chosen.shape)
        return functional.embedding_bag(places, results, mode="sum", per_sample_weights=shares).to(x.dtype)

    def _allocate(self, size: int) -> Tensor:
        with self._room_lock:
            if size > len(self._room):
                self._room = map_pages(max(size, _MAPPING_BYTES), torch.uint8)
            taken, self._room = self._room[:size], self._room[size + -size % _LINE_BYTES :]
        return taken
