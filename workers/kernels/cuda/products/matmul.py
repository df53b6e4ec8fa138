"""A linear layer with a packed weight. How it multiplies depends on the number of rows.

up to 64    Bound by memory. The weight is unpacked in registers, and its depth is split until the card is full.
more, FP8   The inputs are rounded to FP8, if the checkpoint and the card allow: in torch's kernel, or in ours.
up to 512   As for a few rows, in taller tiles.
more        The weight is unpacked once, a slab at a time, for cuBLAS.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from kvrelay.workers.kernels.cases.matmul import exact_in_fp8
from kvrelay.workers.kernels.checked import compare
from kvrelay.workers.kernels.cuda.card import Card, wait_for_inputs
from kvrelay.workers.kernels.cuda.products.fp8_inputs import can_round, round_inputs
from kvrelay.workers.kernels.cuda.products.tiles import MEDIUM, SHORT, TALL, Tiles, multiply, tiles_for
from kvrelay.workers.kernels.cuda.products.unpacking import describe, is_aligned, unpack_rows
from kvrelay.workers.kernels.reference import FP8
from kvrelay.workers.tensors import torch_internals
from kvrelay.workers.tensors.packed import Packed, unpack

_MOST_FUSED_ROWS = 512  # Writing a weight out and reading it back costs an H100 as much as about 300 rows do.
_SLAB = 2**27  # Values.
_MOST_SPLITS, _FEWEST_TURNS = 8, 2
_PROGRAMS_EACH = {SHORT: 4, MEDIUM: 2, TALL: 1}  # That a multiprocessor should have, by the tile's rows.
_ADDED_AT_ONCE = 512
_CHECKED_OUTPUTS = 256


class PackedMatmul:
    """An `OwnMatmul` that shares the weight's tensors.

    The first call, which is the warm-up's, tells the inputs' dtype. It then compiles and checks each way to multiply,
    unless `checked` shows that a matmul of the same shape and format has done so.
    """

    def __init__(self, weight: Packed, bias: Tensor | None, card: Card, checked: set[object]) -> None:
        self._weight = weight = weight.map(_aligned)
        self._bias = None if bias is None else _aligned(bias)
        self._card = card
        self._parts, self._form = describe(weight)
        self._width = weight.shape[0]
        self._checked = checked
        dtypes = (None if part is None else part.dtype for part in (*self._parts, bias))
        self._kind = repr((self._form, self._width, weight.fp8_inputs, *dtypes))
        self._torch_scales = weight.scales.float().view(1, -1) if _suits_torch(weight, card) else None

    def __call__(self, x: Tensor) -> Tensor:
        if (key := (self._kind, x.dtype)) not in self._checked:
            self._check(x)
            self._checked.add(key)
        return self._multiply(x.contiguous())

    def rows(self, indices: Tensor, like: Tensor) -> Tensor:
        return unpack_rows(self._weight, indices, like.dtype)

    def _multiply(self, x: Tensor) -> Tensor:
        if len(x) > MEDIUM and can_round(self._weight, x.dtype, self._card):
            rounded, scales = round_inputs(x, self._form.group, self._card)
            if self._torch_scales is None or x.dtype != torch.bfloat16:
                return self._fused(rounded, scales, x.dtype)
            codes = self._weight.codes.view(FP8)
            return torch_internals.fp8_matmul(rounded, scales, codes, self._torch_scales, self._bias)
        return self._fused(x, None, x.dtype) if len(x) <= _MOST_FUSED_ROWS else self._in_slabs(x)

    def _fused(self, x: Tensor, x_scales: Tensor | None, dtype: torch.dtype) -> Tensor:
        rows, width, overlap = len(x), self._width, self._card.overlap
        height = SHORT if rows <= SHORT else MEDIUM if rows <= MEDIUM else TALL
        tiles = tiles_for(height, self._form, x.dtype, self._card)
        programs = triton.cdiv(rows, tiles.rows) * triton.cdiv(width, tiles.columns)
        splits, turns = split_depth(programs, self._form.depth, tiles, self._card)
        out = x.new_empty(rows, width, dtype=dtype)
        partials = x.new_empty((splits, rows, width) if splits > 1 else 1, dtype=torch.float32)
        packed_matmul_kernel[programs, splits](
            x, x_scales, self._parts, self._bias, out, partials, rows, turns, self._form, width, tiles,
            **tiles.options, **overlap,
        )  # fmt: skip
        if splits > 1:
            add_partials_kernel[triton.cdiv(width, _ADDED_AT_ONCE), rows](
                partials, self._bias, out, splits, width, _MOST_SPLITS, _ADDED_AT_ONCE, **overlap
            )
        return out

    def _in_slabs(self, x: Tensor) -> Tensor:
        out, indices = x.new_empty(len(x), self._width), torch.arange(self._width, device=x.device)
        step = max(1, _SLAB // self._form.depth // 256) * 256
        for start in range(0, self._width, step):
            part = slice(start, start + step)
            if self._bias is None:
                torch.mm(x, self.rows(indices[part], x).T, out=out[:, part])
            else:
                torch.addmm(self._bias[part], x, self.rows(indices[part], x).T, out=out[:, part])
        return out

    def _check(self, like: Tensor) -> None:
        """Each tier at its fewest rows, where it splits the most. Outputs from first to last are compared."""
        name = f"the {self._form.element} matmul of {self._width} by {self._form.depth}"
        count = min(self._width, _CHECKED_OUTPUTS)
        outputs = torch.arange(count, device=like.device) * (self._width - 1) // max(1, count - 1)
        sample, bias = unpack(self._weight[outputs], like.dtype), None if self._bias is None else self._bias[outputs]
        compare(f"a row of {name}", self.rows(outputs, like), sample)
        x = exact_in_fp8((MEDIUM + 1, self._form.depth), torch.Generator().manual_seed(0)).to(like.device, like.dtype)
        expected, tiers = functional.linear(x, sample, bias), (1, SHORT + 1, MEDIUM + 1)
        actual = torch.cat([self._multiply(x[:rows])[:, outputs] for rows in tiers])
        # As one row, since a layer may have so few outputs that all of a row's are near zero.
        compare(name, actual.view(1, -1), torch.cat([expected[:rows] for rows in tiers]).view(1, -1))


def split_depth(programs: int, depth: int, tiles: Tiles, card: Card) -> tuple[int, int]:
    """Among how many programs a tile's depth is split, and the turns that each takes."""
    turns, wanted = triton.cdiv(depth, tiles.depth), _PROGRAMS_EACH[tiles.rows] * card.multiprocessors
    each = triton.cdiv(turns, max(1, min(wanted // max(1, programs), turns // _FEWEST_TURNS, _MOST_SPLITS)))
    return triton.cdiv(turns, each), each


def _aligned(part: Tensor) -> Tensor:
    return part if is_aligned(part) else part.clone(memory_format=torch.contiguous_format)


def _suits_torch(weight: Packed, card: Card) -> bool:
    """torch's kernel takes a scale a row. It is tuned for sm_90, and some builds refuse it on later cards."""
    is_by_row = weight.group >= weight.depth and weight.row_scales is None and weight.scales.itemsize > 1
    return card.capability == (9, 0) and weight.fp8_inputs and is_by_row and weight.shape[0] % 16 == 0


@triton.jit(do_not_specialize=["num_rows", "turns"])
def packed_matmul_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    weight: tl.tuple,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    num_rows: tl.tensor,
    turns: tl.tensor,
    FORM: tl.constexpr,
    WIDTH: tl.constexpr,
    TILES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for a tile, and for `turns` of its depth. If there are several, each writes its own partial sums."""
    # A band of row tiles goes through all the columns before the next starts, so both operands stay in the L2 cache.
    PER_BAND: tl.constexpr = TILES.band * ((WIDTH + TILES.columns - 1) // TILES.columns)
    first_tile, place = tl.program_id(0) // PER_BAND * TILES.band, tl.program_id(0) % PER_BAND
    band = tl.minimum(tl.cdiv(num_rows, TILES.rows) - first_tile, TILES.band)
    rows = ((first_tile + place % band) * TILES.rows + tl.arange(0, TILES.rows)).to(tl.int64)
    columns = place // band * TILES.columns + tl.arange(0, TILES.columns)
    weight_rows = tl.minimum(columns, WIDTH - 1).to(tl.int64)
    split = tl.program_id(1)
    end_turn = tl.minimum((split + 1) * turns, (FORM.depth + TILES.depth - 1) // TILES.depth)
    wait_for_inputs(PDL)
    total = multiply(
        x_ptr, x_scales_ptr, rows, rows < num_rows, weight, weight_rows, split * turns, end_turn, FORM, TILES
    )
    inside = (rows < num_rows)[:, None] & (columns < WIDTH)[None, :]
    if tl.num_programs(1) > 1:
        tl.store(partials_ptr + (split * num_rows + rows)[:, None] * WIDTH + columns[None, :], total, mask=inside)
    else:
        if bias_ptr is not None:
            total += tl.load(bias_ptr + weight_rows).to(tl.float32)[None, :]
        tl.store(out_ptr + rows[:, None] * WIDTH + columns[None, :], total, mask=inside)


@triton.jit(do_not_specialize=["splits"])
def add_partials_kernel(
    partials_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    splits: tl.tensor,
    WIDTH: tl.constexpr,
    MOST_SPLITS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Adds in a fixed order, so that equal inputs give equal bits."""
    row, columns = tl.program_id(1).to(tl.int64), tl.program_id(0) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    total = tl.zeros((TILE,), tl.float32)
    wait_for_inputs(PDL)
    for split in tl.static_range(MOST_SPLITS):
        ptrs = partials_ptr + (split * tl.num_programs(1) + row) * WIDTH + columns
        total += tl.load(ptrs, mask=inside & (split < splits), other=0.0)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + columns, mask=inside, other=0.0).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + columns, total, mask=inside)
