"""A mixture of experts in Triton, as two grouped matrix products.

A pair is one token and one of its experts. The pairs are listed by expert, and each expert's run is cut into
tiles of rows. The host never learns how long the runs are: it launches enough programs for the worst case,
and each finds its own tile, or ends at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.workers.kernels.reference import Experts, Kernels

_MIN_DOT = 16  # The shortest side that `tl.dot` takes.


def route(logits: Tensor, per_token: int, normalised: bool) -> tuple[Tensor, Tensor]:
    return Kernels().route(logits, per_token, normalised)


def mix_experts(x: Tensor, experts: Experts, chosen: Tensor, shares: Tensor) -> Tensor:
    assert all(tensor.is_contiguous() for tensor in (x, experts.gate_up, experts.down, chosen, shares))
    (count, hidden, inner), num_pairs, per_token = experts.down.shape, chosen.numel(), chosen.shape[1]
    pairs, counts = (chosen.new_empty(size, dtype=torch.int32) for size in (num_pairs, count))
    group_pairs_kernel[(count,)](chosen, pairs, counts, num_pairs, 1024)

    tile_rows = _MIN_DOT if num_pairs <= _MIN_DOT * count else 64
    most_tiles = min(num_pairs, num_pairs // tile_rows + count)  # Each expert's last tile may be nearly empty.
    active, results = x.new_empty(num_pairs, inner), x.new_empty(num_pairs, hidden)
    for source, weight, out, scale, pairs_per_row, tile_columns in (
        (x, experts.gate_up, active, None, per_token, 64),
        (active, experts.down, results, shares, 1, 128),
    ):
        expert_product_kernel[most_tiles, triton.cdiv(out.shape[1], tile_columns)](
            source, weight, out, scale, pairs, counts, pairs_per_row, source.shape[1], out.shape[1], count,
            triton.next_power_of_2(count), tile_rows, tile_columns, 128 // x.itemsize, num_stages=3,
        )  # fmt: skip
    return results.view(-1, per_token, hidden).sum(1)


@triton.jit(do_not_specialize=["num_pairs"])
def group_pairs_kernel(
    chosen_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    num_pairs: tl.tensor,
    TILE: tl.constexpr,
) -> None:
    """One program an expert. It counts its pairs, and lists them after those of the experts before it."""
    expert = tl.program_id(0)
    first = tl.zeros((), tl.int32)
    for start in range(0, num_pairs, TILE):
        pairs = start + tl.arange(0, TILE)
        chosen = tl.load(chosen_ptr + pairs, mask=pairs < num_pairs, other=expert)
        first += tl.sum((chosen < expert).to(tl.int32))
    count = tl.zeros((), tl.int32)
    for start in range(0, num_pairs, TILE):
        pairs = start + tl.arange(0, TILE)
        ours = tl.load(chosen_ptr + pairs, mask=pairs < num_pairs, other=-1) == expert
        tl.store(pairs_ptr + first + count + tl.cumsum(ours.to(tl.int32), 0) - 1, pairs, mask=ours)
        count += tl.sum(ours.to(tl.int32))
    tl.store(counts_ptr + expert, count)


@triton.jit
def expert_product_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    pairs_ptr: tl.tensor,
    counts_ptr: tl.tensor,
    PAIRS_PER_ROW: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    TILE_EXPERTS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
) -> None:
    """Writes a row for each pair: x's row times its expert's weight, scaled by the pair's share.

    With no shares this is the first product. The weight is then the gate above the up projection, and the
    result is silu(gate) * up. It rounds where the reference does.
    """
    GATED: tl.constexpr = shares_ptr is None
    experts = tl.arange(0, TILE_EXPERTS)
    counts = tl.load(counts_ptr + experts, mask=experts < EXPERTS, other=0)
    tiles = (counts + TILE_ROWS - 1) // TILE_ROWS
    tile = tl.program_id(0)
    if tile >= tl.sum(tiles):
        return
    earlier = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(earlier.to(tl.int32))
    rows = (tile - tl.sum(tl.where(earlier, tiles, 0))) * TILE_ROWS + tl.arange(0, TILE_ROWS)
    present = rows < tl.load(counts_ptr + expert)
    pairs = tl.load(pairs_ptr + tl.sum(tl.where(earlier, counts, 0)) + rows, mask=present, other=0).to(tl.int64)

    columns = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    in_width = columns < WIDTH
    depths = tl.arange(0, TILE_DEPTH)
    x_ptrs = x_ptr + (pairs // PAIRS_PER_ROW * DEPTH)[:, None] + depths[None, :]
    weight_rows = expert.to(tl.int64) * (2 * WIDTH if GATED else WIDTH) + columns
    weight_ptrs = weight_ptr + (weight_rows * DEPTH)[None, :] + depths[:, None]
    total = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    up = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    for start in range(0, DEPTH, TILE_DEPTH):
        in_depth = start + depths < DEPTH
        x = tl.load(x_ptrs + start, mask=present[:, None] & in_depth[None, :], other=0.0)
        inside = in_depth[:, None] & in_width[None, :]
        total = tl.dot(x, tl.load(weight_ptrs + start, mask=inside, other=0.0), total, input_precision="ieee")
        if GATED:
            up_weight = tl.load(weight_ptrs + WIDTH * DEPTH + start, mask=inside, other=0.0)
            up = tl.dot(x, up_weight, up, input_precision="ieee")

    narrow = out_ptr.dtype.element_ty
    total = total.to(narrow).to(tl.float32)
    if GATED:
        total = (total * tl.sigmoid(total)).to(narrow).to(tl.float32) * up.to(narrow).to(tl.float32)
    else:
        total *= tl.load(shares_ptr + pairs, mask=present, other=0.0)[:, None]
    out_ptrs = out_ptr + (pairs * WIDTH)[:, None] + columns[None, :]
    tl.store(out_ptrs, total.to(narrow), mask=present[:, None] & in_width[None, :])
