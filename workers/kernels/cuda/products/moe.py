"""A mixture of experts (MoE) in Triton: two matmuls for each chosen expert.

A pair is one token and one of its experts. The pairs are listed by expert, and each expert's run is divided into
tiles of rows. The host never learns how long the runs are: it launches enough programs for the worst case,
and each finds its own tile, or ends at once.

A step of one token needs no list. Plain weights then go to `moe_gemv`. With packed ones each pair is a tile, because
unpacking leaves a multiprocessor no time to multiply without its tensor cores.
"""

from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.workers.kernels.cuda.card import Card
from kvrelay.workers.kernels.cuda.products import moe_gemv
from kvrelay.workers.kernels.cuda.products.activation import activate
from kvrelay.workers.kernels.cuda.products.fp8_inputs import can_round, round_inputs
from kvrelay.workers.kernels.cuda.products.tiles import MEDIUM, SHORT, TALL, multiply, tiles_for
from kvrelay.workers.kernels.cuda.products.unpacking import describe
from kvrelay.workers.kernels.specs import Experts

_GROUPED_AT_ONCE = 2048


def mix_experts(x: Tensor, experts: Experts, chosen: Tensor, shares: Tensor, card: Card) -> Tensor:
    biases = experts.gate_up_bias, experts.down_bias
    assert all(tensor is None or tensor.is_contiguous() for tensor in (x, chosen, shares, *biases))
    (count, hidden, inner), num_pairs, per_token = experts.down.shape, chosen.numel(), chosen.shape[1]
    if len(x) == 1 and isinstance(experts.gate_up, Tensor) and isinstance(experts.down, Tensor):
        return moe_gemv.mix_experts(x, experts, chosen, shares, card)
    pairs, counts = chosen, None
    if len(x) > 1:
        pairs, counts = (chosen.new_empty(size, dtype=torch.int32) for size in (num_pairs, count))
        group_pairs_kernel[(count,)](chosen, pairs, counts, num_pairs, _GROUPED_AT_ONCE, num_warps=8)

    height = height_for(len(x), per_token, count)
    active, results = x.new_empty(num_pairs, inner), x.new_empty(num_pairs, hidden)
    for source, weight, bias, out, activation, scale, pairs_per_row in (
        (x, experts.gate_up, experts.gate_up_bias, active, experts.activation, None, per_token),
        (active, experts.down, experts.down_bias, results, None, shares, 1),
    ):
        parts, form = describe(weight)
        is_rounded = height > SHORT and can_round(weight, x.dtype, card)
        inputs, input_scales = round_inputs(source, form.group, card) if is_rounded else (source, None)
        tiles = tiles_for(height, form, inputs.dtype, card)
        tiles = replace(tiles, band=1) if counts is None else tiles
        most_tiles = min(num_pairs, num_pairs // tiles.rows + count)  # Each expert's last tile may be nearly empty.
        programs = triton.cdiv(most_tiles, tiles.band) * tiles.band * triton.cdiv(weight.shape[1], tiles.columns)
        expert_matmul_kernel[(programs,)](
            inputs, input_scales, parts, bias, out, scale, pairs, counts, triton.cdiv(form.depth, tiles.depth), form,
            activation, weight.shape[1] // out.shape[1], pairs_per_row, out.shape[1], count,
            triton.next_power_of_2(count), tiles, **tiles.options,
        )  # fmt: skip
    return results.view(-1, per_token, hidden).sum(1)


def height_for(rows: int, per_token: int, count: int) -> int:
    """The tier for a step of `rows` tokens among `count` experts.

    Every tier but the last begins by 257 tokens, whatever the model. Start-up's graphs and its largest step therefore
    compile each tier that any step can use.
    """
    each = rows * per_token / count
    if each <= 16 and rows <= 256:
        return SHORT
    return MEDIUM if each <= 64 else TALL


@triton.jit(do_not_specialize=["num_pairs"])
def group_pairs_kernel(
    chosen_ptr: tl.tensor, pairs_ptr: tl.tensor, counts_ptr: tl.tensor, num_pairs: tl.tensor, TILE: tl.constexpr
) -> None:
    """One program an expert. It counts its pairs, and lists them after those of the experts before it."""
    expert = tl.program_id(0)
    earlier = tl.zeros((TILE,), tl.int32)
    for start in range(0, num_pairs, TILE):
        pairs = start + tl.arange(0, TILE)
        earlier += (tl.load(chosen_ptr + pairs, mask=pairs < num_pairs, other=expert) < expert).to(tl.int32)
    first, count = tl.sum(earlier), tl.zeros((), tl.int32)
    for start in range(0, num_pairs, TILE):
        pairs = start + tl.arange(0, TILE)
        ours = tl.load(chosen_ptr + pairs, mask=pairs < num_pairs, other=-1) == expert
        tl.store(pairs_ptr + first + count + tl.cumsum(ours.to(tl.int32), 0) - 1, pairs, mask=ours)
        count += tl.sum(ours.to(tl.int32))
    tl.store(counts_ptr + expert, count)


@triton.jit(do_not_specialize=["turns"])  # With a constant count the loop is unrolled, and is slow to compile.
def expert_matmul_kernel(
    x_ptr: tl.tensor,
    x_scales_ptr: tl.tensor,
    weight: tl.tuple,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    turns: tl.tensor,
    FORM: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PARTS: tl.constexpr,
    PAIRS_PER_ROW: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    TILES: tl.constexpr,
) -> None:
    """Writes a row for each pair: x's row times its expert's weight, then activated, or scaled by the pair's share.

    A weight of two parts is the gate above the up projection. With no counts, `pairs_ptr` has each pair's expert.
    """
    OUT_COLUMNS: tl.constexpr = TILES.columns // PARTS
    # A band of row tiles goes through all the columns before the next starts, so both operands stay in the L2 cache.
    PER_BAND: tl.constexpr = TILES.band * ((WIDTH + OUT_COLUMNS - 1) // OUT_COLUMNS)
    tile = tl.program_id(0) // PER_BAND * TILES.band + tl.program_id(0) % TILES.band
    first_column = tl.program_id(0) % PER_BAND // TILES.band * OUT_COLUMNS

    if counts_ptr is None:
        expert = tl.load(pairs_ptr + tile)
        present = tl.arange(0, TILES.rows) == 0
        pairs = tl.zeros(present.shape, tl.int64) + tile
    else:
        experts = tl.arange(0, TILE_EXPERTS)
        counts = tl.load(counts_ptr + experts, mask=experts < EXPERTS, other=0)
        tiles = (counts + TILES.rows - 1) // TILES.rows
        earlier = tl.cumsum(tiles, 0) <= tile
        expert = tl.sum(earlier.to(tl.int32))
        if expert >= EXPERTS:
            return
        rows = (tile - tl.sum(tl.where(earlier, tiles, 0))) * TILES.rows + tl.arange(0, TILES.rows)
        present = rows < tl.load(counts_ptr + expert)
        pairs = tl.load(pairs_ptr + tl.sum(tl.where(earlier, counts, 0)) + rows, mask=present, other=0).to(tl.int64)

    # Gate and up alternate, so one matmul makes both, and each pair of them ends in one thread's registers.
    lanes = tl.arange(0, TILES.columns)
    weight_rows = lanes % PARTS * WIDTH + tl.minimum(first_column + lanes // PARTS, WIDTH - 1)
    weight_rows += expert.to(tl.int64) * (PARTS * WIDTH)
    x_rows = pairs // PAIRS_PER_ROW
    total = multiply(x_ptr, x_scales_ptr, x_rows, present, weight, weight_rows, 0, turns, FORM, TILES)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + weight_rows).to(tl.float32)[None, :]

    narrow = out_ptr.dtype.element_ty
    if PARTS == 2:
        gate, up = tl.split(total.reshape(TILES.rows, OUT_COLUMNS, 2))
        out = activate(gate, up, ACTIVATION, narrow)
    elif shares_ptr is None:
        out = activate(total, total, ACTIVATION, narrow)
    else:
        out = (total.to(narrow).to(tl.float32) * tl.load(shares_ptr + pairs)[:, None]).to(narrow)
    columns = first_column + tl.arange(0, OUT_COLUMNS)
    inside = present[:, None] & (columns < WIDTH)[None, :]
    tl.store(out_ptr + (pairs * WIDTH)[:, None] + columns[None, :], out, mask=inside)
