"""A quantised weight in memory. Every format on disk is loaded into this one form, which is all that kernels know.

    value = (element - zero) * scale * row scale

Each output row has scales of its own, so rows can be merged, reordered and sharded freely.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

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
        return sum(part.nbytes for part in (self.codes, self.scales, self.zeros, self.row_scales) if part is not None)

    def map(self, change: Callable[[Tensor], Tensor]) -> "Packed":
        """Changes each of its tensors. `change` may touch only the axes before the inputs'."""
        zeros, row_scales = (None if part is None else change(part) for part in (self.zeros, self.row_scales))
        return replace(self, codes=change(self.codes), scales=change(self.scales), zeros=zeros, row_scales=row_scales)

    def __getitem__(self, index: int | slice | Tensor) -> "Packed":
        """Along the first axis."""
        return self.map(lambda part: part[index])


Weight = Tensor | Packed


def take_rows(weight: Weight, rows: Tensor) -> Weight:
    """Chooses and orders its outputs, in every expert if it has several."""
    axis = len(weight.shape) - 2

    def take(part: Tensor) -> Tensor:
        return part.index_select(axis, rows.to(part.device))

    return take(weight) if isinstance(weight, Tensor) else weight.map(take)


def join_rows(parts: list[Weight]) -> Weight:
    """One part's outputs after another's."""
    return torch.cat([unpack(part, parts[0].dtype) for part in parts], -2)  # type: ignore[union-attr]


def stack(experts: Iterable[Weight], count: int) -> Weight:
    """Takes the experts one at a time, so that they are never in memory twice."""
    whole = None
    for index, expert in enumerate(experts):
        assert isinstance(expert, Tensor)
        whole = expert.new_empty(count, *expert.shape) if whole is None else whole
        whole[index] = expert
    assert whole is not None
    return whole


def unpack(weight: Weight, dtype: torch.dtype) -> Tensor:
    """The values, worked out in float32 and rounded once. It never waits for a GPU."""
    if isinstance(weight, Tensor):
        return weight.to(dtype)

    def by_input(by_group: Tensor) -> Tensor:
        return by_group.repeat_interleave(weight.group, -1)[..., : weight.depth]

    values = _elements(weight)
    if weight.zeros is not None:
        values = values - by_input(weight.zeros)
    elif weight.element in ("int8", "int4"):
        values = values - 2 ** (weight.bits - 1)
    scales = weight.scales.float()
    if weight.scales.dtype == torch.uint8:
        scales = torch.exp2(scales - 127)
    if weight.row_scales is not None:
        scales = scales * weight.row_scales[..., None]
    return (values * by_input(scales)).to(dtype)


def _elements(weight: Packed) -> Tensor:
    codes = weight.codes
    if weight.bits == 8:
        return (codes.view(torch.float8_e4m3fn) if weight.element == "fp8" else codes).float()
    codes = torch.stack([codes & 15, codes >> 4], -1).flatten(-2)[..., : weight.depth]
    if weight.element == "int4":
        return codes.float()
    # An e2m1 code's bits, moved to their places in an e4m3 byte, give a 64th of its value.
    return (((codes & 8) << 4) | ((codes & 7) << 2)).view(torch.float8_e4m3fn).float() * 64
