"""An MoE's router in Triton: one warp chooses a token's experts, and works out their shares."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.workers.kernels.cuda.card import Card, wait_for_inputs
from kvrelay.workers.kernels.specs import Routing

_TAKEN = tl.constexpr(-(2**31))  # Below every key.


def route(logits: Tensor, routing: Routing, card: Card) -> tuple[Tensor, Tensor]:
    """Ties go to the lower number. A row of NaN gets NaN shares, and still distinct experts that exist."""
    assert logits.is_contiguous()
    (rows, count), per_token = logits.shape, routing.per_token
    chosen, shares = (logits.new_empty((rows, per_token), dtype=dtype) for dtype in (torch.int64, torch.float32))
    groups, kept = (routing.groups, routing.kept_groups) if routing.kept_groups < routing.groups else (1, 1)
    route_kernel[(rows,)](
        logits, routing.bias, chosen, shares, count, per_token, routing.normalised, routing.sigmoid, routing.scale,
        groups, kept, triton.next_power_of_2(groups), triton.next_power_of_2(count // groups), num_warps=1,
        **card.overlap,
    )  # fmt: skip
    return chosen, shares


@triton.jit
def route_kernel(
    logits_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    EXPERTS: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    NORMALISED: tl.constexpr,
    SIGMOID: tl.constexpr,
    SCALE: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT_GROUPS: tl.constexpr,
    TILE_GROUPS: tl.constexpr,
    TILE_MEMBERS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_inputs(PDL)
    TILE: tl.constexpr = TILE_GROUPS * TILE_MEMBERS
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    if GROUPS == 1:
        experts, real = lanes, lanes < EXPERTS
    else:  # Each group is padded to a power of two.
        experts = lanes // TILE_MEMBERS * (EXPERTS // GROUPS) + lanes % TILE_MEMBERS
        real = (lanes % TILE_MEMBERS < EXPERTS // GROUPS) & (experts < EXPERTS)
    logits = tl.load(logits_ptr + row * EXPERTS + experts, mask=real, other=-float("inf")).to(tl.float32)
    scores = logits
    if bias_ptr is not None or GROUPS > 1:
        scores = tl.sigmoid(logits)
    if bias_ptr is not None:
        scores += tl.load(bias_ptr + experts, mask=real, other=0.0)
    keys = _keys(scores)
    if GROUPS > 1:
        grouped = tl.where(real, scores, -float("inf")).reshape(TILE_GROUPS, TILE_MEMBERS)
        is_kept = _best_groups(grouped, GROUPS, KEPT_GROUPS)[:, None].broadcast_to(TILE_GROUPS, TILE_MEMBERS)
        keys = tl.where(is_kept.reshape(TILE), keys, _TAKEN + 1)
    keys = tl.where(real, keys, _TAKEN)

    places = tl.full((TILE,), -1, tl.int32)
    for place in tl.static_range(PER_TOKEN):
        next_best = lanes == tl.min(tl.where(keys == tl.max(keys), lanes, TILE))
        places, keys = tl.where(next_best, place, places), tl.where(next_best, _TAKEN, keys)
    if SIGMOID:
        shares = tl.sigmoid(logits)
        if NORMALISED:
            shares /= tl.sum(tl.where(places >= 0, shares, 0.0)) + 1e-20
    else:
        masses = tl.exp(logits - tl.max(logits))
        shares = masses / tl.sum(tl.where(places >= 0, masses, 0.0) if NORMALISED else masses)
    tl.store(chosen_ptr + row * PER_TOKEN + places, experts, mask=places >= 0)
    tl.store(shares_ptr + row * PER_TOKEN + places, shares * SCALE, mask=places >= 0)


@triton.jit
def _keys(scores: tl.tensor) -> tl.tensor:
    """Integers in the scores' order. Unlike floats they always have a largest, and a warp finds it in one step."""
    bits = scores.to(tl.int32, bitcast=True)
    return tl.maximum(bits ^ ((bits >> 31) & 0x7FFFFFFF), _TAKEN + 1)


@triton.jit
def _best_groups(scores: tl.tensor, GROUPS: tl.constexpr, KEPT: tl.constexpr) -> tl.tensor:
    """Which rows of [groups, members] have the highest sums of their best two."""
    groups, members = tl.arange(0, scores.shape[0]), tl.arange(0, scores.shape[1])[None, :]
    best = tl.max(scores, 1)
    first = tl.min(tl.where(scores == best[:, None], members, scores.shape[1]), 1)
    second = tl.max(tl.where(members == first[:, None], -float("inf"), scores), 1)
    keys = tl.where(groups < GROUPS, _keys(best + second), _TAKEN)
    is_tie = (keys[None, :] == keys[:, None]) & (groups[None, :] < groups[:, None])
    return tl.sum(((keys[None, :] > keys[:, None]) | is_tie).to(tl.int32), 1) < KEPT
