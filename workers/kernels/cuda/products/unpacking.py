"""Reads a tile of a `Packed` weight, and unpacks it in registers."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.workers.kernels.cuda.products import elements
from kvrelay.workers.tensors.packed import Packed, Weight

Parts = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]  # Codes or plain values, scales, zeros, row scales.
_UNPACKED_AT_ONCE = 4, 1024  # Rows, and inputs.


@dataclass(frozen=True, slots=True)
class Form:
    """What a kernel knows of a weight when it is compiled."""

    element: str  # An `Element`, or "plain".
    depth: int
    group: int
    groups: int
    scale: str  # "e8m0", "e4m3" or "float". The first two are passed as bytes, as sm_80 has no such types.

    @property
    def is_regular(self) -> bool:
        """Its rows can be read in wide loads, and it has few scales."""
        return self.depth % 16 == 0 and (self.groups == 1 or self.group % 16 == 0)


def describe(weight: Weight) -> tuple[Parts, Form]:
    """A weight as a kernel's arguments. Experts' rows are numbered on from one expert to the next."""
    depth = weight.shape[-1]
    if isinstance(weight, Tensor):
        assert weight.is_contiguous()
        return (weight, None, None, None), Form("plain", depth, depth, 1, "float")
    codes, scales = weight.codes, weight.scales
    assert codes.shape[-1] == triton.cdiv(depth * weight.bits, 8)
    scale = {torch.uint8: "e8m0", torch.float8_e4m3fn: "e4m3"}.get(scales.dtype, "float")
    parts = codes, scales.view(torch.uint8) if scale == "e4m3" else scales, weight.zeros, weight.row_scales
    assert all(part is None or is_aligned(part) for part in parts)
    return parts, Form(weight.element, depth, min(weight.group, depth), scales.shape[-1], scale)


def is_aligned(part: Tensor) -> bool:
    """The loads here are wide. Triton would also compile a kernel anew for an address that is no multiple of 16."""
    return part.is_contiguous() and part.storage_offset() * part.itemsize % 16 == 0


def unpack_rows(weight: Packed, indices: Tensor, dtype: torch.dtype) -> Tensor:
    (parts, form), (rows, depth) = describe(weight), _UNPACKED_AT_ONCE
    out = torch.empty(len(indices), form.depth, dtype=dtype, device=weight.device)
    depth = depth if form.is_regular else depth // 8
    grid = triton.cdiv(len(indices), rows), triton.cdiv(form.depth, depth)
    unpack_kernel[grid](parts, indices.contiguous(), out, len(indices), form, rows, depth)
    return out


@triton.jit(do_not_specialize=["count"], do_not_specialize_on_alignment=["indices_ptr"])
def unpack_kernel(
    weight: tl.tuple,
    indices_ptr: tl.tensor,
    out_ptr: tl.tensor,
    count: tl.tensor,
    FORM: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    places = tl.program_id(0).to(tl.int64) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    rows = tl.load(indices_ptr + places, mask=places < count, other=0).to(tl.int64)
    start = tl.program_id(1) * TILE_DEPTH
    values = load_tile(weight, rows, start, FORM, TILE_DEPTH, tl.float32)
    values *= row_factors(weight, rows, FORM)[:, None]
    depths = start + tl.arange(0, TILE_DEPTH)[None, :]
    tl.store(out_ptr + places[:, None] * FORM.depth + depths, values, (places < count)[:, None] & (depths < FORM.depth))


@triton.jit
def load_tile(
    weight: tl.tuple, rows: tl.tensor, start: tl.tensor, FORM: tl.constexpr, DEPTH: tl.constexpr, dtype: tl.constexpr
) -> tl.tensor:
    """[rows, DEPTH] of the weight from input `start`, short of `row_factors`. What lies past a row's end is finite.

    `rows` is int64, and `start` is a multiple of DEPTH. In 16 bits a group's scale is rounded before it is applied.
    """
    codes_ptr, scales_ptr, zeros_ptr, _ = weight
    half: tl.constexpr = tl.bfloat16 if dtype == tl.bfloat16 else tl.float16
    codes = _load_pairs(codes_ptr, rows, start, FORM, DEPTH)
    zeros: tl.tensor = None
    if zeros_ptr is not None:
        zeros = _load_by_group(zeros_ptr, rows, start, FORM, DEPTH)
    if FORM.element == "int4":
        values = elements.int4(codes, zeros, half)
    elif FORM.element == "fp4":
        values = elements.fp4(codes, half)
    elif FORM.element == "int8":
        values = elements.int8(codes, half)
    else:
        values = elements.fp8(codes, half)
    values = values.to(dtype)
    if zeros_ptr is not None and FORM.element != "int4":
        offsets = (zeros.to(tl.float32) - (128 if FORM.element == "int8" else 0)) / _unit(FORM)
        values -= elements.by_input(offsets.to(dtype), DEPTH)
    if FORM.groups > 1:
        scales = to_scales(_load_by_group(scales_ptr, rows, start, FORM, DEPTH), FORM) * _unit(FORM)
        values *= elements.by_input(scales.to(dtype), DEPTH)
    return values


@triton.jit
def row_factors(weight: tl.tuple, rows: tl.tensor, FORM: tl.constexpr, UNPACKED: tl.constexpr = True) -> tl.tensor:
    """The scales that hold for a whole row, in float32: for `load_tile`'s values, or else for the codes themselves."""
    _, scales_ptr, _, row_scales_ptr = weight
    factors = tl.full(rows.shape, 1.0, tl.float32)
    if FORM.groups == 1:
        factors = to_scales(tl.load(scales_ptr + rows), FORM) * (_unit(FORM) if UNPACKED else 1.0)
    if row_scales_ptr is not None:
        factors *= tl.load(row_scales_ptr + rows)
    return factors


@triton.jit
def to_scales(stored: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    if FORM.scale == "e8m0":
        scales = (stored.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    elif FORM.scale == "e4m3":
        bits = stored.to(tl.uint16)  # The sum moves the sign up one place, over float16's wider exponent.
        scales = ((bits + (bits & 0x80)) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256
    else:
        scales = stored.to(tl.float32)
    return scales


@triton.constexpr_function
def _unit(form: Form) -> float:
    """FP8 elements are unpacked to a 256th of their value. That also keeps their scales within float16's range."""
    return 256.0 if form.element == "fp8" else 1.0


@triton.constexpr_function
def _span(form: Form, depth: int) -> int:
    """The longest runs into which a tile's rows divide with no run in two groups."""
    return depth if form.groups == 1 else min(form.group & -form.group, depth)


@triton.jit
def _load_pairs(
    ptr: tl.tensor, rows: tl.tensor, start: tl.tensor, FORM: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """[rows, DEPTH / 2] of uint32, each with the codes of two inputs.

    Triton keeps such a tile in shared memory as it is loaded, with no swizzle. Whole rows would all begin in one bank,
    so it is loaded in runs of 32 bytes, with those of four rows side by side.
    """
    ROWS: tl.constexpr = rows.shape[0]
    PAIRS: tl.constexpr = (FORM.depth + 1) // 2
    IS_NIBBLES: tl.constexpr = FORM.element == "int4" or FORM.element == "fp4"
    RUN: tl.constexpr = 32 if IS_NIBBLES and DEPTH >= 64 else 16
    RUNS: tl.constexpr = DEPTH // 2 // RUN
    rows = rows.reshape(ROWS // 4, 1, 4).broadcast_to(ROWS // 4, RUNS, 4).reshape(ROWS * RUNS)[:, None]
    places = (tl.arange(0, ROWS * RUNS) // 4 % RUNS * RUN)[:, None] + tl.arange(0, RUN)[None, :]
    places += tl.multiple_of(start // 2, DEPTH // 2)
    inside = (places < PAIRS) | (FORM.depth % DEPTH == 0)
    if IS_NIBBLES:
        pairs = tl.load(ptr + rows * PAIRS + places, mask=inside, other=0)
    elif FORM.depth % 2 == 0:
        pairs = tl.load(ptr.to(tl.pointer_type(tl.uint16)) + rows * PAIRS + places, mask=inside, other=0)
    else:
        ptrs = ptr + rows * FORM.depth + 2 * places
        odd = tl.load(ptrs + 1, mask=places < PAIRS - 1, other=0)
        pairs = tl.load(ptrs, mask=inside, other=0) | odd.to(tl.uint16) << 8
    return pairs.reshape(ROWS // 4, RUNS, 4, RUN).permute(0, 2, 1, 3).reshape(ROWS, DEPTH // 2).to(tl.uint32)


@triton.jit
def _load_by_group(
    ptr: tl.tensor, rows: tl.tensor, start: tl.tensor, FORM: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tensor:
    """[rows, runs] of the scales or the zeros."""
    SPAN: tl.constexpr = _span(FORM, DEPTH)
    RUNS: tl.constexpr = DEPTH // SPAN
    IS_WHOLE: tl.constexpr = _span(FORM, DEPTH) == FORM.group  # Each run is a group.
    BITS: tl.constexpr = ptr.dtype.element_ty.primitive_bitwidth
    if IS_WHOLE:
        groups = tl.multiple_of(start // SPAN, RUNS) + tl.arange(0, RUNS)[None, :]
    else:
        groups = (start + tl.arange(0, RUNS)[None, :] * SPAN) // FORM.group
    places, inside = rows[:, None] * FORM.groups + groups, groups < FORM.groups
    if BITS == 32 or (IS_WHOLE and RUNS * BITS % 64 == 0 and FORM.groups * BITS % 32 == 0):
        stored = tl.load(ptr + places, mask=inside, other=0)
    else:
        # Only loads of 4 aligned bytes or more are pipelined, so each value comes in the word that holds it.
        PER_WORD: tl.constexpr = 32 // BITS
        words = tl.load(ptr.to(tl.pointer_type(tl.int32)) + (places >> PER_WORD // 2), mask=inside, other=0)
        if IS_WHOLE and RUNS % PER_WORD == 0:  # The shifts are the same in every turn, and so can leave the loop.
            places = rows[:, None] * FORM.groups + tl.arange(0, RUNS)[None, :]
        shifts = (places.to(tl.int8) & PER_WORD - 1) * BITS
        # This load reads nothing, and gives `shifts`. If a matmul's operand depends on anything but loads and
        # constants, Triton unpacks it in another layout and passes it through shared memory.
        bits = words >> tl.load(ptr.to(tl.pointer_type(tl.int8)) + shifts, mask=rows[:, None] < 0, other=shifts)
        stored = bits.to(tl.uint8 if BITS == 8 else tl.uint16).to(ptr.dtype.element_ty, bitcast=True)
    return stored
