"""Rounds a matmul's inputs to FP8, so that tensor cores can multiply them by an FP8 weight as it is stored."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.workers.kernels.cuda.card import Card, wait_for_inputs
from kvrelay.workers.kernels.reference import FP8
from kvrelay.workers.tensors.packed import Packed, Weight

_AT_ONCE = 4096


def can_round(weight: Weight, dtype: torch.dtype, card: Card) -> bool:
    """With groups under 64, scaling each group's sums would cost what FP8 saves."""
    if not isinstance(weight, Packed) or not weight.fp8_inputs or card.capability < (8, 9) or dtype.itemsize != 2:
        return False
    has_wide_groups = weight.group >= weight.depth or weight.group == 64 or weight.group % 128 == 0
    return weight.element == "fp8" and weight.zeros is None and weight.depth % 16 == 0 and has_wide_groups


def round_inputs(x: Tensor, group: int, card: Card) -> tuple[Tensor, Tensor]:
    """Returns x in FP8, and float32 scales [rows, groups] that bring each group's largest value to FP8's."""
    (rows, depth), groups = x.shape, triton.cdiv(x.shape[1], group)
    rounded, scales = x.new_empty(rows, depth, dtype=FP8), x.new_empty(rows, groups, dtype=torch.float32)
    tile_depth = min(triton.next_power_of_2(group), _AT_ONCE)
    tile_groups = min(triton.next_power_of_2(groups), _AT_ONCE // tile_depth)
    round_inputs_kernel[rows, triton.cdiv(groups, tile_groups)](
        x, rounded, scales, depth, group, tile_groups, tile_depth, num_warps=8, **card.overlap
    )
    return rounded, scales


@triton.jit
def round_inputs_kernel(
    x_ptr: tl.tensor,
    out_ptr: tl.tensor,
    scales_ptr: tl.tensor,
    DEPTH: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for a few groups of a row. It reads them twice, the second time from the cache."""
    GROUPS: tl.constexpr = (DEPTH + GROUP - 1) // GROUP
    row, groups = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE_GROUPS + tl.arange(0, TILE_GROUPS)
    places = tl.arange(0, TILE_DEPTH)[None, :]
    depths = groups[:, None] * GROUP + places
    wait_for_inputs(PDL)
    largest = tl.full((TILE_GROUPS, TILE_DEPTH), 1e-12, tl.float32)
    for start in tl.static_range(0, GROUP, TILE_DEPTH):
        inside = (start + places < GROUP) & (start + depths < DEPTH)
        x = tl.load(x_ptr + row * DEPTH + start + depths, mask=inside, other=0.0)
        largest = tl.maximum(largest, tl.abs(x.to(tl.float32)))
    scales = tl.max(largest, 1) / 448
    tl.store(scales_ptr + row * GROUPS + groups, scales, mask=groups < GROUPS)
    for start in tl.static_range(0, GROUP, TILE_DEPTH):
        inside = (start + places < GROUP) & (start + depths < DEPTH)
        x = tl.load(x_ptr + row * DEPTH + start + depths, mask=inside, other=0.0)
        rounded = (x.to(tl.float32) * (1 / scales)[:, None]).to(tl.float8e4nv)
        tl.store(out_ptr + row * DEPTH + start + depths, rounded, mask=inside)
