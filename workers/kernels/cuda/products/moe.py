"""A mixture of experts (MoE) in Triton: the router's choice, and two matmuls for each chosen expert.

A pair is one token and one of its experts. The pairs are listed by expert, and each expert's run is divided into
tiles of rows. The host never learns how long the runs are: it launches enough programs for the worst case,
and each finds its own tile, or ends at once. A step of one token goes to `moe_gemv` instead.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.workers.kernels.cuda.card import Card, wait_for_inputs
from kvrelay.workers.kernels.cuda.products import moe_gemv
from kvrelay.workers.kernels.specs import Experts, Routing


class Tiles(NamedTuple):
    rows: int
    columns: int  # Of the weight, so the gated matmul writes half as many.
    depth_bytes: int
    warps: int
    stages: int
    band: int = 8  # Row tiles that go through the columns together.


# Chosen to fit each architecture with no spill. None has been timed.
_SHORT = Tiles(16, 64, 256, 4, 3)
_MEDIUM = Tiles(64, 128, 128, 4, 3)
_TALL = Tiles(128, 128, 128, 8, 3)
_TALL_ON_HOPPER = Tiles(128, 256, 128, 8, 4)
_FLOAT32 = Tiles(16, 64, 128, 4, 2)  # Exact float32 matmuls use no tensor cores, so their operands are in registers.
_GROUPED_AT_ONCE = 2048


def route(logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
    """Ties go to the lower number. A row with NaN gets NaN shares, and still distinct experts that exist."""
    assert logits.is_contiguous()
    (rows, count), per_token, normalised = logits.shape, routing.per_token, routing.normalised
    chosen, shares = (logits.new_empty((rows, per_token), dtype=dtype) for dtype in (torch.int64, torch.float32))
    tile = triton.next_power_of_2(count)
    route_kernel[(rows,)](logits, chosen, shares, count, tile, per_token, normalised, num_warps=1, **_card().overlap)
    return chosen, shares


def mix_experts(x: Tensor, experts: Experts, chosen: Tensor, shares: Tensor) -> Tensor:
    assert isinstance(experts.gate_up, Tensor) and isinstance(experts.down, Tensor)
    assert all(tensor.is_contiguous() for tensor in (x, experts.gate_up, experts.down, chosen, shares))
    (count, hidden, inner), num_pairs, per_token = experts.down.shape, chosen.numel(), chosen.shape[1]
    if (tiles := tiles_for(len(x), per_token, count, x.dtype)) is None:
        return moe_gemv.mix_experts(x, experts, chosen, shares, _card())
    pairs, counts = (chosen.new_empty(size, dtype=torch.int32) for size in (num_pairs, count))
    group_pairs_kernel[(count,)](chosen, pairs, counts, num_pairs, _GROUPED_AT_ONCE, num_warps=8)

    most_tiles = min(num_pairs, num_pairs // tiles.rows + count)  # Each expert's last tile may be nearly empty.
    depth = tiles.depth_bytes // x.itemsize
    active, results = x.new_empty(num_pairs, inner), x.new_empty(num_pairs, hidden)
    for source, weight, out, scale, pairs_per_row in (
        (x, experts.gate_up, active, None, per_token),
        (active, experts.down, results, shares, 1),
    ):
        programs = triton.cdiv(most_tiles, tiles.band) * tiles.band * triton.cdiv(weight.shape[1], tiles.columns)
        expert_matmul_kernel[(programs,)](
            source, weight, out, scale, pairs, counts, triton.cdiv(source.shape[1], depth), pairs_per_row,
            source.shape[1], out.shape[1], count, triton.next_power_of_2(count), tiles.rows, tiles.columns, depth,
            tiles.band, num_warps=tiles.warps, num_stages=tiles.stages,
            maxnreg=255,  # With no limit given, ptxas spills a few registers to reach a round number.
        )  # fmt: skip
    return results.view(-1, per_token, hidden).sum(1)


def tiles_for(rows: int, per_token: int, count: int, dtype: torch.dtype) -> Tiles | None:
    """The tier for a step of `rows` tokens among `count` experts. None is `moe_gemv`.

    Every tier but the last begins by 257 tokens, whatever the model. Start-up's graphs and its largest step therefore
    compile each tier that any step can use.
    """
    each = rows * per_token / count
    if rows == 1:
        return None
    if dtype == torch.float32:
        return _FLOAT32
    if each <= 16 and rows <= 256:
        return _SHORT
    if each <= 64:
        return _MEDIUM
    return _TALL_ON_HOPPER if _card().capability == (9, 0) else _TALL


def _card() -> Card:
    """The architecture that Triton compiles for. Nothing here depends on the number of multiprocessors."""
    if triton.knobs.runtime.interpret:
        return Card(1)
    return Card(1, divmod(triton.runtime.driver.active.get_current_target().arch, 10))


@triton.jit
def route_kernel(
    logits_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    NORMALISED: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    row, experts = tl.program_id(0), tl.arange(0, TILE)
    logits = tl.load(logits_ptr + row * EXPERTS + experts, mask=experts < EXPERTS, other=-float("inf")).to(tl.float32)
    # Integers in the logits' order. Unlike floats they always have a largest, and a warp finds it in one instruction.
    bits = logits.to(tl.int32, bitcast=True)
    TAKEN: tl.constexpr = -(2**31)
    keys = tl.where(experts < EXPERTS, tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), TAKEN + 1), TAKEN)
    places = tl.full((TILE,), -1, tl.int32)
    for place in tl.static_range(PER_TOKEN):
        next_best = experts == tl.min(tl.where(keys == tl.max(keys), experts, TILE))
        places, keys = tl.where(next_best, place, places), tl.where(next_best, TAKEN, keys)
    masses = tl.exp(logits - tl.max(logits))
    total = tl.sum(tl.where(places >= 0, masses, 0.0) if NORMALISED else masses)
    tl.store(chosen_ptr + row * PER_TOKEN + places, experts, mask=places >= 0)
    tl.store(shares_ptr + row * PER_TOKEN + places, masses / total, mask=places >= 0)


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


@triton.jit(do_not_specialize=["turns"])
def expert_matmul_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    turns: tl.tensor,
    PAIRS_PER_ROW: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    BAND: tl.constexpr,
) -> None:
    """Writes a row for each pair: x's row times its expert's weight, scaled by the pair's share.

    With no shares this is the first matmul. The weight is then the gate above the up projection, and the
    result is silu(gate) * up. It rounds where the reference does.
    """
    PARTS: tl.constexpr = 2 if shares_ptr is None else 1
    OUT_COLUMNS: tl.constexpr = TILE_COLUMNS // PARTS
    # A band of row tiles goes through all the columns before the next starts, so both operands stay in the L2 cache.
    PER_BAND: tl.constexpr = BAND * ((WIDTH + OUT_COLUMNS - 1) // OUT_COLUMNS)
    tile = tl.program_id(0) // PER_BAND * BAND + tl.program_id(0) % BAND
    first_column = tl.program_id(0) % PER_BAND // BAND * OUT_COLUMNS

    experts = tl.arange(0, TILE_EXPERTS)
    counts = tl.load(counts_ptr + experts, mask=experts < EXPERTS, other=0)
    tiles = (counts + TILE_ROWS - 1) // TILE_ROWS
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    if expert >= EXPERTS:
        return
    rows = (tile - tl.sum(tl.where(earlier, tiles, 0))) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    present = rows < tl.load(counts_ptr + expert)
    pairs = tl.load(pairs_ptr + tl.sum(tl.where(earlier, counts, 0)) + rows, mask=present, other=0).to(tl.int64)

    # Gate and up alternate, so one matmul makes both, and each pair of them ends in one thread's registers.
    lanes, depths = tl.arange(0, TILE_COLUMNS), tl.arange(0, TILE_DEPTH)
    weight_rows = lanes % PARTS * WIDTH + tl.minimum(first_column + lanes // PARTS, WIDTH - 1)
    weight_ptr += expert.to(tl.int64) * (PARTS * WIDTH * DEPTH)
    weight_ptrs = weight_ptr + (weight_rows * DEPTH)[None, :] + depths[:, None]
    x_ptrs = x_ptr + (pairs // PAIRS_PER_ROW * DEPTH)[:, None] + depths[None, :]
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for turn in range(turns):  # With a constant count the compiler unrolls it, and takes several times as long.
        start = turn * TILE_DEPTH
        in_depth = (start + depths < DEPTH) | (DEPTH % TILE_DEPTH == 0)
        x = tl.load(x_ptrs + start, mask=present[:, None] & in_depth[None, :], other=0.0)
        weight = tl.load(weight_ptrs + start, mask=in_depth[:, None], other=0.0)
        total = tl.dot(x, weight, total, input_precision="ieee")

    narrow = out_ptr.dtype.element_ty
    if PARTS == 2:
        gate, up = tl.split(total.reshape(TILE_ROWS, OUT_COLUMNS, 2))
        out = moe_gemv.activate(gate, up, narrow)
    else:
        out = (total.to(narrow).to(tl.float32) * tl.load(shares_ptr + pairs)[:, None]).to(narrow)
    columns = first_column + tl.arange(0, OUT_COLUMNS)
    inside = present[:, None] & (columns < WIDTH)[None, :]
    tl.store(out_ptr + (pairs * WIDTH)[:, None] + columns[None, :], out, mask=inside)
