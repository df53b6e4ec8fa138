"""A quantised weight in memory. Every format on disk is loaded into this one form, which is all that kernels know.

    value = (element - zero) * scale * row scale

Each output row has scales of its own, so rows can be merged, reordered and sharded freely.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.core.errors import UnsupportedModelError

Element = Literal["int8", "int4", "fp8", "fp4"]  # The integers are unsigned. fp8 is e4m3, and fp4 is e2m1.


@dataclass(frozen=True, slots=True)
class Packed:
    """[..., outputs, inputs]. Experts have one leading axis."""

    element: Element
    depth: int  # The inputs.
    codes: Tensor  # uint8 [..., outputs, bytes]. With 4 bits, the low half of a byte is the even input.
    # [..., outputs, groups]: float32, float16, bfloat16, float8_e4m3fn, or uint8 for 2 ** (byte - 127).
    scales: Tensor
    group: int  # The inputs that share a scale. The last group may be short.
    zeros: Tensor | None = None  # uint8, shaped like `scales`. None: 2 ** (bits - 1) for integers, and 0 for floats.
    row_scales: Tensor | None = None  # float32 [..., outputs]
    fp8_inputs: bool = False  # The checkpoint was made for inputs that are rounded to FP8, as tensor cores need.

    @property
    def bits(self) -> int:
        return 8 if self.element in ("int8", "fp8") else 4

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.depth)

    @property
    def device(self) -> torch.device:
        return self.codes.device

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.tensors)

    @property
    def tensors(self) -> list[Tensor]:
        return [part for part in (self.codes, self.scales, self.zeros, self.row_scales) if part is not None]

    def map(self, change: Callable[[Tensor], Tensor]) -> "Packed":
        """Changes each of its `tensors`, in that order. `change` may touch only the axes before the inputs'."""
        codes, scales = change(self.codes), change(self.scales)
        zeros, row_scales = (None if part is None else change(part) for part in (self.zeros, self.row_scales))
        return replace(self, codes=codes, scales=scales, zeros=zeros, row_scales=row_scales)

    def __getitem__(self, index: int | slice | Tensor) -> "Packed":
        """Along the first axis."""
        return self.map(lambda part: part[index])


@dataclass(frozen=True, slots=True, kw_only=True)
class Reordered(Packed):
    """Its columns are sorted by group, as GPTQ's `desc_act` needs. `Linear` reorders x, so no kernel sees one."""

    order: Tensor  # int64 [inputs]: the input that each column multiplies.

    @property
    def columns(self) -> Packed:
        return Packed(*(getattr(self, field.name) for field in fields(Packed)))


Weight = Tensor | Packed


def take_rows(weight: Weight, rows: Tensor) -> Weight:
    """Chooses and orders its outputs, in every expert if it has several."""
    axis = len(weight.shape) - 2

    def take(part: Tensor) -> Tensor:
        return part.index_select(axis, rows.to(part.device))

    return take(weight) if isinstance(weight, Tensor) else weight.map(take)


def join_rows(parts: list[Weight]) -> Weight:
    """One part's outputs after another's."""
    if len(parts) == 1:
        return parts[0]
    parts = _alike(parts)
    first, axis = parts[0], len(parts[0].shape) - 2
    joined = (torch.cat(same, axis) for same in zip(*map(_tensors, parts), strict=True))
    return next(joined) if isinstance(first, Tensor) else first.map(lambda _: next(joined))


def stack(experts: Iterable[Weight], count: int) -> Weight:
    """Takes the experts one at a time, so that they are never in memory twice."""

    def room(part: Tensor) -> Tensor:
        return part.new_empty(count, *part.shape)

    whole: Weight | None = None
    for index, expert in enumerate(experts):
        assert not isinstance(expert, Reordered)
        if whole is None:
            whole = room(expert) if isinstance(expert, Tensor) else expert.map(room)
        whole, fitted = _alike([whole, expert])
        for target, source in zip(_tensors(whole), _tensors(fitted), strict=True):
            target[index] = source
    assert whole is not None
    return whole


def take_the_same_inputs(first: Weight, second: Weight) -> bool:
    if isinstance(first, Reordered) and isinstance(second, Reordered):
        return torch.equal(first.order, second.order)
    return not isinstance(first, Reordered) and not isinstance(second, Reordered)


def cut_codes(codes: Tensor, bits: int, start: int, stop: int) -> Tensor:
    """Those of the inputs from `start` to `stop`. It may be a view."""
    if bits == 8:
        return codes[..., start:stop]
    part = codes[..., start // 2 : (stop + 1) // 2]
    return join_nibbles(split_nibbles(part)[..., 1 : 1 + stop - start]) if start % 2 else part


def cut_groups(by_group: Tensor, group: int, start: int, stop: int) -> tuple[Tensor, int]:
    """The scales or zeros of those inputs, and their group size."""
    part, finer = by_group[..., start // group : math.ceil(stop / group)], group_after_cut(group, start, stop)
    if part.shape[-1] == 1:
        return part, finer
    return _refine(part, group // finer, start % group // finer, math.ceil((stop - start) / finer)), finer


def group_after_cut(group: int, start: int, stop: int) -> int:
    """It is finer if `start` lies inside a group."""
    return stop - start if start // group == (stop - 1) // group else math.gcd(group, start)


def split_nibbles(codes: Tensor) -> Tensor:
    return torch.stack([codes & 15, codes >> 4], -1).flatten(-2)


def join_nibbles(nibbles: Tensor) -> Tensor:
    if nibbles.shape[-1] % 2:
        nibbles = functional.pad(nibbles, (0, 1))
    return nibbles[..., ::2] | (nibbles[..., 1::2] << 4)


def unpack(weight: Weight, dtype: torch.dtype) -> Tensor:
    """The values, worked out in float32 and rounded once. It never waits for a GPU."""
    if isinstance(weight, Tensor):
        return weight.to(dtype)
    if isinstance(weight, Reordered):
        return unpack(weight.columns, dtype).index_select(-1, weight.order.argsort())

    def by_input(by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(weight.group, -1)[..., : weight.depth]

    values = _elements(weight)
    if weight.zeros is not None:
        values = values - by_input(weight.zeros)
    elif weight.element in ("int8", "int4"):
        values = values - 2 ** (weight.bits - 1)
    scales = _float_scales(weight.scales)
    if weight.row_scales is not None:
        scales = scales * weight.row_scales[..., None]
    return (values * by_input(scales)).to(dtype)


def _elements(weight: Packed) -> Tensor:
    codes = weight.codes
    if weight.bits == 8:
        return (codes.view(torch.float8_e4m3fn) if weight.element == "fp8" else codes).float()
    codes = split_nibbles(codes)[..., : weight.depth]
    if weight.element == "int4":
        return codes.float()
    # An e2m1 code's bits, moved to their places in an e4m3 byte, give a 64th of its value.
    return (((codes & 8) << 4) | ((codes & 7) << 2)).view(torch.float8_e4m3fn).float() * 64


def _float_scales(scales: Tensor) -> Tensor:
    return torch.exp2(scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()


def _refine(by_group: Tensor, times: int, first: int, count: int) -> Tensor:
    """Splits each group into `times`, and takes `count` of the new ones."""
    if times == 1:
        return by_group
    return by_group.index_select(-1, torch.arange(first, first + count, device=by_group.device) // times)


def _tensors(weight: Weight) -> list[Tensor]:
    return [weight] if isinstance(weight, Tensor) else weight.tensors


class _Layout(NamedTuple):
    element: Element
    group: int
    scale_dtype: torch.dtype
    has_zeros: bool
    has_row_scales: bool
    fp8_inputs: bool

    @classmethod
    def of(cls, it: Packed) -> "_Layout":
        return cls(
            it.element, it.group, it.scales.dtype, it.zeros is not None, it.row_scales is not None, it.fp8_inputs
        )


def _alike(parts: list[Weight]) -> list[Weight]:
    """The same values in one layout. Packed parts stay packed and exact, unless another part is plain."""
    packed = [part for part in parts if isinstance(part, Packed)]
    if len(packed) < len(parts):
        dtype = next(part.dtype for part in parts if isinstance(part, Tensor))
        return [unpack(part, dtype) for part in parts]
    if not all(take_the_same_inputs(packed[0], part) for part in packed[1:]):
        raise UnsupportedModelError("this checkpoint", "weights that must be one matrix differ in their g_idx")
    layouts = set(map(_Layout.of, packed))
    if len(layouts) == 1:
        return parts
    elements, groups, scale_dtypes, zeros, row_scales, fp8_inputs = map(set, zip(*layouts, strict=True))
    if elements & {"int4", "int8"} and elements & {"fp4", "fp8"}:
        reason = f"weights that must be one matrix, as a layer's experts are, mix {' and '.join(sorted(elements))}"
        raise UnsupportedModelError("this checkpoint", reason)
    depth = packed[0].depth
    layout = _Layout(
        max(packed, key=lambda part: part.bits).element,
        math.gcd(*(group for group in groups if group < depth)) or depth,
        scale_dtypes.pop() if len(scale_dtypes) == 1 else torch.float32,
        any(zeros),
        any(row_scales),
        all(fp8_inputs),
    )
    return [_convert(part, layout) for part in packed]


def _convert(weight: Packed, to: _Layout) -> Packed:
    codes, scales, zeros, row_scales = weight.codes, weight.scales, weight.zeros, weight.row_scales
    if to.has_zeros and zeros is None:
        zeros = codes.new_full(scales.shape, 2 ** (weight.bits - 1))
    if to.has_row_scales and row_scales is None:
        row_scales = codes.new_ones(codes.shape[:-1], dtype=torch.float32)
    if weight.element == "int4" and to.element == "int8":  # 120 moves the default zero from 8 to 128.
        codes, zeros = split_nibbles(codes)[..., : weight.depth] + 120, None if zeros is None else zeros + 120
    elif weight.element != to.element:
        codes = _elements(weight).to(torch.float8_e4m3fn).view(torch.uint8)
    if scales.dtype != to.scale_dtype:
        scales = _float_scales(scales)
    finer = (math.ceil(weight.group / to.group), 0, math.ceil(weight.depth / to.group))
    scales, zeros = _refine(scales, *finer), None if zeros is None else _refine(zeros, *finer)
    return replace(
        weight, element=to.element, codes=codes, scales=scales, group=to.group, zeros=zeros, row_scales=row_scales,
        fp8_inputs=to.fp8_inputs,
    )  # fmt: skip
