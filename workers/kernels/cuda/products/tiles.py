"""One tile of a matmul, for the dense kernel and the experts' alike, and the tiles' sizes."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from kvrelay.workers.kernels.cuda.card import Card
from kvrelay.workers.kernels.cuda.products.unpacking import Form, load_tile, row_factors, to_scales


@dataclass(frozen=True, slots=True)
class Tiles:
    rows: int
    columns: int  # Of the weight, so a gated matmul writes half as many.
    depth: int
    warps: int
    stages: int
    band: int = 8  # Row tiles that go through the columns together.

    @property
    def options(self) -> dict[str, int]:
        # With no limit given, ptxas spills a few registers to reach a round number.
        return {"num_warps": self.warps, "num_stages": self.stages, "maxnreg": 255}


SHORT, MEDIUM, TALL = 16, 64, 128  # The rows of a tile.


def tiles_for(rows: int, form: Form, dtype: torch.dtype, card: Card) -> Tiles:
    """For one of those heights, and inputs of `dtype`. They fit each architecture with no spill, and are not timed."""
    if form.element == "plain":
        if dtype == torch.float32:  # Exact float32 matmuls use no tensor cores, so their operands are in registers.
            return Tiles(SHORT, 64, 32, 4, 2)
        tall = Tiles(TALL, 256, 64, 8, 4) if card.capability == (9, 0) else Tiles(TALL, 128, 64, 8, 3)
        return {SHORT: Tiles(SHORT, 64, 128, 4, 3), MEDIUM: Tiles(MEDIUM, 128, 64, 4, 3), TALL: tall}[rows]
    if dtype == torch.float8_e4m3fn:
        is_large = card.capability in ((9, 0), (10, 0))  # Elsewhere the operands pass through registers.
        if form.groups == 1:
            return Tiles(rows, 128, 128 if is_large else 64, rows // 16, 4)
        # There are two sets of sums. Two programs fit a multiprocessor, so one scales while the other multiplies.
        return Tiles(MEDIUM, 128, min(form.group, 128 if is_large else 64), 4, 4)
    if dtype == torch.float32 or not form.is_regular:
        return Tiles(SHORT, 32, 32, 4, 2)
    if rows == SHORT:
        return Tiles(SHORT, 64, 256 if form.element in ("int4", "fp4") else 128, 4, 3)
    return Tiles(rows, 128, 64, rows // 16, 4)


@triton.jit
def multiply(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    x_rows: tl.tensor,
    present: tl.tensor,
    weight: tl.tuple,
    weight_rows: tl.tensor,
    first_turn: tl.tensor,
    end_turn: tl.tensor,
    FORM: tl.constexpr,
    TILES: tl.constexpr,
) -> tl.tensor:
    """The float32 sums [x_rows, weight_rows] over some turns of the depth. Both lists of rows are int64.

    With scales, x is FP8 as `round_inputs` makes it. Rows that are not `present` are not read.
    """
    DEPTH: tl.constexpr = TILES.depth
    depths = tl.arange(0, DEPTH)
    x_ptrs = x_ptr + (x_rows * FORM.depth)[:, None] + depths[None, :]
    IS_UNPACKED: tl.constexpr = FORM.element != "plain" and x_scales_ptr is None
    if IS_UNPACKED:
        # On sm_90 and sm_100 a tall tile's right operand must be in shared memory, so the weight is then the left one.
        IS_SWAPPED: tl.constexpr = TILES.rows > 16
        total = tl.zeros((x_rows.shape[0], weight_rows.shape[0]), tl.float32)
        if IS_SWAPPED:
            total = total.T
        for turn in tl.range(first_turn, end_turn, num_stages=TILES.stages):
            start = turn * DEPTH
            in_depth = (start + depths < FORM.depth) | (FORM.depth % DEPTH == 0)
            x = tl.load(x_ptrs + start, mask=present[:, None] & in_depth[None, :], other=0.0)
            values = load_tile(weight, weight_rows, start, FORM, DEPTH, x.dtype)
            total = tl.dot(values, x.T, total) if IS_SWAPPED else tl.dot(x, values.T, total, input_precision="ieee")
        if IS_SWAPPED:
            total = total.T
    else:
        values_ptr = weight[0].to(x_ptr.dtype)
        weight_ptrs = values_ptr + (weight_rows * FORM.depth)[None, :] + depths[:, None]
        total = tl.zeros((x_rows.shape[0], weight_rows.shape[0]), tl.float32)
        for turn in tl.range(first_turn, end_turn, num_stages=TILES.stages):
            start = turn * DEPTH
            in_depth = (start + depths < FORM.depth) | (FORM.depth % DEPTH == 0)
            x = tl.load(x_ptrs + start, mask=present[:, None] & in_depth[None, :], other=0.0)
            values = tl.load(weight_ptrs + start, mask=in_depth[:, None], other=0.0)
            if FORM.groups == 1:
                total = tl.dot(x, values, total, input_precision="ieee")
            else:
                group = start // FORM.group
                x_scales = tl.load(x_scales_ptr + x_rows * FORM.groups + group, mask=present, other=0.0)
                scales = to_scales(tl.load(weight[1] + weight_rows * FORM.groups + group), FORM)
                total += tl.dot(x, values) * x_scales[:, None] * scales[None, :]
        if x_scales_ptr is not None and FORM.groups == 1:
            total *= tl.load(x_scales_ptr + x_rows, mask=present, other=0.0)[:, None]
    if FORM.element != "plain":
        total *= row_factors(weight, weight_rows, FORM, IS_UNPACKED)[None, :]
    return total
