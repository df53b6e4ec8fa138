"""The sampler in two launches, which give the tokens of `kernels.sampling.sample`.

The first reads the scores once, and summarises each group of 128 tokens. The second has one program a row, and reads
again only the groups that the summaries cannot rule out.

Nothing is sorted. The winner of score plus noise among all tokens is also the winner among those that top-p keeps,
provided that it is one of them. If it is not, neither is any token at or below its score, and the draw is repeated
above it. Each repeat leaves a uniformly random share of the mass, so a row takes 1 + ln(1 / top-p) draws on average,
and at most about ln(vocab). Top-k is a bisection of at most 31 steps, each of which reads fewer than k groups.

A token's gap is the row's best score less its own. Gaps are never negative, so their bits rank them as integers.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvrelay.workers.kernels import sampling

_GREEDY_BELOW = tl.constexpr(sampling.GREEDY_BELOW)
_MIX_1, _MIX_2 = tl.constexpr(sampling.MIX_1), tl.constexpr(sampling.MIX_2)
_INF = tl.constexpr(math.inf)
_INF_BITS = tl.constexpr(0x7F800000)
_LOG2_E = tl.constexpr(math.log2(math.e))
_GROUP = tl.constexpr(128)

# Groups that a program holds at once, and its warps. Not yet timed.
_SUMMARISED, _SUMMARY_WARPS = 16, 4
_WEIGHED, _DRAWN, _CHOICE_WARPS = 128, 32, 16


class _Row(NamedTuple):
    scores_ptr: tl.tensor
    list_ptr: tl.tensor  # Room for the numbers of the groups that a pass reads.
    best: tl.tensor
    temperature: tl.tensor
    nearest: tl.tensor  # Each group's least gap.


def sample(scores: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
    """One pair of variants is compiled for each vocabulary and dtype, whatever the rows and their settings."""
    assert scores.stride(1) == 1 and settings.is_contiguous() and keys.is_contiguous()
    rows, vocab = scores.shape
    groups = triton.cdiv(vocab, _GROUP.value)
    padded = max(triton.next_power_of_2(groups), _SUMMARISED)
    summaries = scores.new_empty((rows, 3, padded), dtype=torch.float32)
    lists, ids = keys.new_empty(rows, padded), keys.new_empty(rows)
    shared = scores, settings, keys, summaries, scores.stride(0), vocab, padded
    summarise_kernel[rows, triton.cdiv(groups, _SUMMARISED)](*shared, _SUMMARISED, num_warps=_SUMMARY_WARPS)
    # Its threads branch on sums, and a fused multiply-add could leave them with different last bits.
    choose_kernel[(rows,)](*shared, lists, ids, _WEIGHED, _DRAWN, num_warps=_CHOICE_WARPS, enable_fp_fusion=False)
    return ids


@triton.jit(do_not_specialize_on_alignment=["settings_ptr", "keys_ptr"])
def summarise_kernel(
    scores_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    summaries_ptr: tl.tensor,
    row_stride: tl.tensor,
    VOCAB: tl.constexpr,
    PADDED: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Writes each group's best score, which is infinite if any is NaN.

    Unless the row is greedy it also writes the group's mass and a bound on exp(score + noise), both relative to that
    best score. The noise is -log(-log(1 - u)), which is below -log(u), so the bound needs no logarithm.
    """
    row = tl.program_id(0).to(tl.int64)
    groups = tl.program_id(1) * TILE + tl.arange(0, TILE)
    ids = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    scores = tl.load(scores_ptr + row * row_stride + ids, mask=ids < VOCAB, other=-_INF).to(tl.float32)
    temperature = tl.load(settings_ptr + row * 4)
    best = tl.max(tl.where(scores == scores, scores, _INF), 1)
    out_ptrs = summaries_ptr + row * 3 * PADDED + groups
    tl.store(out_ptrs, best)
    if temperature >= _GREEDY_BELOW:
        masses = tl.exp2((scores - tl.where(tl.abs(best) < _INF, best, 0.0)[:, None]) * (_LOG2_E / temperature))
        tl.store(out_ptrs + PADDED, tl.sum(masses, 1))
        tl.store(out_ptrs + 2 * PADDED, tl.max(masses / _uniform(ids, keys_ptr + row * 2), 1))


@triton.jit(do_not_specialize_on_alignment=["settings_ptr", "keys_ptr"])
def choose_kernel(
    scores_ptr: tl.tensor,
    settings_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    summaries_ptr: tl.tensor,
    row_stride: tl.tensor,
    VOCAB: tl.constexpr,
    PADDED: tl.constexpr,
    lists_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    WEIGHED: tl.constexpr,
    DRAWN: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    scores_ptr += row * row_stride
    settings_ptr += row * 4
    groups = tl.arange(0, PADDED)
    real = groups * _GROUP < VOCAB
    summary_ptrs = summaries_ptr + row * 3 * PADDED + groups
    bests = tl.load(summary_ptrs, mask=real, other=-_INF)
    temperature = tl.load(settings_ptr)
    best = tl.max(bests)
    if tl.abs(best) == _INF:
        token = tl.full((), -1, tl.int32)
    elif temperature >= _GREEDY_BELOW:
        top_k, top_p, floor = tl.load(settings_ptr + 1), tl.load(settings_ptr + 2), tl.load(settings_ptr + 3)
        nearest = tl.abs(best - bests)
        levels = tl.div_rn(-nearest, temperature)
        total = tl.sum(tl.load(summary_ptrs + PADDED, mask=real, other=0.0) * tl.exp(levels))
        # The margin covers the summary's approximate arithmetic.
        bounds = levels + tl.log(tl.load(summary_ptrs + 2 * PADDED, mask=real, other=1.0)) + 1e-3
        bounds = tl.where(levels >= floor, bounds, -_INF)
        source = _Row(scores_ptr, lists_ptr + row * PADDED, best, temperature, nearest)

        limit = tl.full((), _INF_BITS, tl.int32)  # The bits of the widest gap that may still be kept.
        if (top_k > 0) & (top_k < VOCAB):
            limit, total = _top_k(source, top_k.to(tl.int32), VOCAB, DRAWN)
        token = tl.full((), -1, tl.int32)
        while limit >= 0:
            token, gap = _draw(source, keys_ptr + row * 2, bounds, limit, floor, VOCAB, DRAWN)
            limit = tl.full((), -1, tl.int32)
            if (top_p < 1) & (gap > 0):
                above = _mass_within(source, gap - 1, VOCAB, WEIGHED)
                limit = tl.where(above < top_p * total, -1, gap - 1)
    else:
        ids = tl.min(tl.where(bests == best, groups, PADDED)) * _GROUP + tl.arange(0, _GROUP)
        scores = tl.load(scores_ptr + ids, mask=ids < VOCAB, other=-_INF).to(tl.float32)
        token = tl.min(tl.where(scores == best, ids, VOCAB))
    tl.store(ids_ptr + row, token)


@triton.jit
def _top_k(row: _Row, k: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The bits of the k-th least gap, and the mass of exactly k tokens, however many tie with the last."""
    low, high = tl.zeros((), tl.int32), tl.full((), _INF_BITS, tl.int32)
    count_below, mass_below = tl.zeros((), tl.int32), tl.zeros((), tl.float32)  # Of the gaps below `low`.
    while low < high:
        middle = low + (high - low) // 2
        live = _bits(row.nearest) <= middle
        if tl.sum(live.to(tl.int32)) >= k:
            high = tl.max(tl.where(live, _bits(row.nearest), 0))
        else:
            # Both ends move on to gaps that exist, so ties and 16-bit scores take fewer steps.
            inner, outer = tl.zeros((), tl.int32), tl.min(tl.where(live, _INF_BITS, _bits(row.nearest)))
            count, mass = tl.zeros((), tl.int32), tl.zeros((), tl.float32)
            listed = _list_groups(row, live)
            for start in range(0, listed, TILE):
                gaps = _read_gaps(row, start, listed, VOCAB, TILE)[1]
                within = _bits(gaps) <= middle
                count += tl.sum(within.to(tl.int32))
                mass += tl.sum(tl.where(within, _mass(gaps, row.temperature), 0.0))
                inner = tl.maximum(inner, tl.max(tl.where(within, _bits(gaps), 0)))
                outer = tl.minimum(outer, tl.min(tl.where(within, _INF_BITS, _bits(gaps))))
            if count >= k:
                high = inner
            else:
                low, count_below, mass_below = outer, count, mass
    return low, mass_below + (k - count_below) * _mass(low.to(tl.float32, bitcast=True), row.temperature)


@triton.jit
def _draw(
    row: _Row,
    keys_ptr: tl.tensor,
    bounds: tl.tensor,
    limit: tl.tensor,
    floor: tl.tensor,
    VOCAB: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The winner among the tokens that `limit` and min-p's `floor` keep, and its gap's bits."""
    bounds = tl.where(_bits(row.nearest) <= limit, bounds, -_INF)
    top, token, gap = tl.full((), -_INF, tl.float32), tl.full((), -1, tl.int32), tl.zeros((), tl.int32)
    highest = tl.max(bounds)
    while highest > top:
        live = bounds >= highest - 2.5  # About a dozen groups at first, and a dozen times more in each further round.
        listed = _list_groups(row, live)
        for start in range(0, listed, TILE):
            ids, gaps = _read_gaps(row, start, listed, VOCAB, TILE)
            levels = tl.div_rn(-gaps, row.temperature)
            noisy = tl.where((_bits(gaps) <= limit) & (levels >= floor), levels + _noise(ids, keys_ptr), -_INF)
            most = tl.max(noisy)
            if most > top:
                top, token = most, tl.min(tl.where(noisy == most, ids, VOCAB))
                gap = tl.max(tl.where(ids == token, _bits(gaps), 0))
        bounds = tl.where(live, -_INF, bounds)
        highest = tl.max(bounds)
    return token, gap


@triton.jit
def _mass_within(row: _Row, limit: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    listed = _list_groups(row, _bits(row.nearest) <= limit)
    masses = tl.zeros((TILE,), tl.float32)
    for start in range(0, listed, TILE):
        gaps = _read_gaps(row, start, listed, VOCAB, TILE)[1]
        masses += tl.sum(tl.where(_bits(gaps) <= limit, _mass(gaps, row.temperature), 0.0), 1)
    return tl.sum(masses)


@triton.jit
def _list_groups(row: _Row, live: tl.tensor) -> tl.tensor:
    """Writes the numbers of the live groups for `_read_gaps`, and returns their count."""
    tl.debug_barrier()  # Other warps may still be reading the last list.
    tl.store(row.list_ptr + tl.cumsum(live.to(tl.int32), 0) - 1, tl.arange(0, live.shape[0]), mask=live)
    tl.debug_barrier()
    return tl.sum(live.to(tl.int32))


@triton.jit
def _read_gaps(
    row: _Row, start: tl.tensor, listed: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The ids and gaps, [TILE, group], of the listed groups from `start` on. Gaps past either end are infinite."""
    places = start + tl.arange(0, TILE)
    groups = tl.load(row.list_ptr + places, mask=places < listed, other=VOCAB // _GROUP + 1)
    ids = groups[:, None] * _GROUP + tl.arange(0, _GROUP)[None, :]
    return ids, tl.abs(row.best - tl.load(row.scores_ptr + ids, mask=ids < VOCAB, other=-_INF).to(tl.float32))


@triton.jit
def _bits(gaps: tl.tensor) -> tl.tensor:
    return gaps.to(tl.int32, bitcast=True)


@triton.jit
def _mass(gaps: tl.tensor, temperature: tl.tensor) -> tl.tensor:
    return tl.exp2(gaps * (-_LOG2_E / temperature))


@triton.jit
def _noise(ids: tl.tensor, keys_ptr: tl.tensor) -> tl.tensor:
    u = tl.minimum(_uniform(ids, keys_ptr), 1 - 2.0**-24)
    # -log1p(-u), by its series where 1 - u would lose u's digits.
    return -tl.log(tl.where(u < 0.03, u * (1 + u * (1 / 2 + u * (1 / 3 + u / 4))), -tl.log(1 - u)))


@triton.jit
def _uniform(ids: tl.tensor, keys_ptr: tl.tensor) -> tl.tensor:
    first_key = tl.load(keys_ptr).to(tl.uint32, bitcast=True)
    second_key = tl.load(keys_ptr + 1).to(tl.uint32, bitcast=True)
    bits = _mix(_mix(ids.to(tl.uint32) ^ first_key) + second_key) & 0x7FFFFFFF
    return (bits.to(tl.float32) + 0.5) * 2.0**-31


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    # Unsigned, because signed overflow is undefined for the compiler.
    bits = (bits ^ (bits >> 16)) * tl.full((), _MIX_1, tl.int32).to(tl.uint32, bitcast=True)
    bits = (bits ^ (bits >> 13)) * tl.full((), _MIX_2, tl.int32).to(tl.uint32, bitcast=True)
    return bits ^ (bits >> 16)
