"""The choice of a token from a row of scores, in torch's operators.

Sampling is counter-based: it takes the largest of score plus Gumbel noise, and the noise is a hash of the row's keys
and the token id. A request therefore draws the same tokens on any worker and in any batch.
"""

import math

import torch
from torch import Tensor

GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature could overflow.
# MurmurHash3's finaliser constants, as signed 32-bit integers.
MIX_1, MIX_2 = 0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32

_SCORES_AT_ONCE = 2**17  # A draw makes many passes, which should stay in the cache.
_UNIT_MASS = 2.0**42  # The best token's. A million such tokens still sum within an int64.
_DIGITS = [(20, 2048), (10, 1024), (0, 1024)]  # A float32's 31 bits below the sign: each digit's shift and range.

# What another order of float32 operations may change, with a margin of about five times.
_MASS_ROUNDING = 2e-5  # Of a sum of probabilities.
_SCORE_ROUNDING = 1e-6  # Of a score divided by the temperature.
_NOISE_ROUNDING = 2e-5  # In score plus noise, which is within 25 of zero for any token that can win.


def sample(scores: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
    """Returns int32 [rows]: each row's token, or -1 where its best score is not finite or any is NaN.

    `scores` is [rows, vocab], and is left as it is. `keys` is int32 [rows, 2]. `settings` is float32 [rows, 4]:
    temperature, top-k, top-p and the logarithm of min-p, which apply in that order.
    """
    best, ids = scores.max(-1)
    drawing = (settings[:, 0] >= GREEDY_BELOW).nonzero()[:, 0]
    for rows in drawing.split(max(1, _SCORES_AT_ONCE // scores.shape[1])) if len(drawing) else ():
        ids[rows] = _draw(scores[rows].float() - best[rows, None], settings[rows], keys[rows])
    return ids.masked_fill(~best.isfinite(), -1).int()


def fault_in(ids: Tensor, scores: Tensor, settings: Tensor, keys: Tensor) -> str | None:
    """Why `ids` cannot be what `sample` gives, if so. A drawn token may differ only where rounding decides."""
    expected = sample(scores, settings, keys)
    if ids.shape != expected.shape or ids.dtype != expected.dtype:
        return f"the ids are {ids.dtype} {list(ids.shape)}"
    for row in (ids != expected).nonzero()[:, 0].tolist():
        token, wanted, one = int(ids[row]), int(expected[row]), slice(row, row + 1)
        drawn = settings[row, 0] >= GREEDY_BELOW and wanted >= 0 and 0 <= token < scores.shape[1]
        if not (drawn and _nearly_wins(token, scores[one].float(), settings[one], keys[one])):
            return f"row {row} of {len(ids)} has token {token} in place of {wanted}"
    return None


def _nearly_wins(token: int, scores: Tensor, settings: Tensor, keys: Tensor) -> bool:
    """For one row: whether some cutoff within rounding error keeps the token, and none that clearly beats it."""
    scores = scores - scores.max()
    scaled = scores / settings[:, :1]
    cutoffs = []
    for sign in (1, -1):
        moved = settings.clone()
        moved[:, 2] *= 1 + sign * _MASS_ROUNDING * (settings[:, 2] < 1)
        moved[:, 3] *= 1 + sign * _SCORE_ROUNDING
        cutoffs.append(_lowest_kept(scaled, moved))
    loose, strict = cutoffs
    # The division can make a tie of scores that differ. At the cutoff, only the best of those is sure to stay.
    at_cutoff = scores.masked_fill(scaled != strict, -math.inf).max()
    rivals = ((scaled >= strict) & (scores >= at_cutoff)) | (scores >= scores[0, token])
    noisy = _add_noise(scaled, keys)
    return bool(scaled[0, token] >= loose and noisy[0, token] >= noisy[rivals].max() - _NOISE_ROUNDING)


def _draw(scores: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
    """Each row's best score is 0."""
    scores = scores / settings[:, :1]
    if (lowest := _lowest_kept(scores, settings)).isfinite().any():
        scores = scores.masked_fill(scores < lowest, -math.inf)
    return _add_noise(scores, keys).argmax(-1)


def _lowest_kept(scores: Tensor, settings: Tensor) -> Tensor:
    """[rows, 1]: the filters' cutoff, for scores that are already divided by the temperature."""
    _, top_k, top_p, floor = settings.split(1, dim=1)
    lowest = torch.full_like(floor, -math.inf)
    with_k = ((top_k > 0) & (top_k < scores.shape[1]))[:, 0]
    if with_k.any():
        lowest[with_k] = _lowest_in_top_k(scores[with_k], top_k[with_k], top_p[with_k])
    if (with_p := (top_p[:, 0] < 1) & ~with_k).any():
        lowest[with_p] = _lowest_in_top_p(scores[with_p], top_p[with_p])
    return torch.maximum(floor, lowest)


def _lowest_in_top_k(scores: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    """[rows, 1]: the lowest score that top-k and top-p keep. Its ties stay too, so sort order cannot matter."""
    ranked = scores.topk(int(top_k.max())).values
    within_k = torch.arange(ranked.shape[1], device=scores.device) < top_k
    probs = ranked.masked_fill(~within_k, -math.inf).softmax(-1)
    kept = within_k & ((probs.cumsum(-1) - probs < top_p) | (top_p >= 1))
    return ranked.gather(1, (kept.sum(-1, keepdim=True) - 1).clamp(min=0))


def _lowest_in_top_p(scores: Tensor, top_p: Tensor) -> Tensor:
    """The same with no top-k, by a radix selection in place of a sort.

    No score is above 0, so the bits of their magnitudes rank them. Each pass sums the probability by one digit of
    those bits, and keeps the digit in which the running sum reaches top-p. The sums are of integers, so the order
    in which a GPU adds them cannot change the result.
    """
    keys = scores.abs().view(torch.int32).long()
    mass = scores.exp().nan_to_num_(0).mul_(_UNIT_MASS).long()
    wanted = (mass.sum(-1, keepdim=True) * top_p.double()).ceil().long().clamp(min=1)
    found = torch.zeros_like(wanted)
    for shift, digits in _DIGITS:
        digit = (keys >> shift).bitwise_and_(digits - 1)
        sums = mass.new_zeros(len(mass), digits).scatter_add_(1, digit, mass)
        short = sums.cumsum(-1) < wanted
        chosen = short.sum(-1, keepdim=True)
        wanted -= (sums * short).sum(-1, keepdim=True)
        found += chosen << shift
        if shift:
            mass *= digit == chosen
    return -found.int().view(torch.float32)


def _add_noise(scores: Tensor, keys: Tensor) -> Tensor:
    """Adds Gumbel noise that depends only on a row's two int32 keys and on the token id."""
    ids = torch.arange(scores.shape[1], dtype=torch.int32, device=scores.device)
    bits = _mix(_mix(ids ^ keys[:, :1]) + keys[:, 1:]) & 0x7FFFFFFF
    # The draws that win are the smallest, where float32 is finest. Rounding must not reach 1.
    uniform: Tensor = ((bits.float() + 0.5) * 2.0**-31).clamp(max=1 - 2.0**-24)
    return scores - torch.log(-torch.log1p(-uniform))


def _mix(bits: Tensor) -> Tensor:
    # The masks turn int32's arithmetic shifts into logical ones.
    bits = (bits ^ ((bits >> 16) & 0xFFFF)) * MIX_1
    bits = (bits ^ ((bits >> 13) & 0x7FFFF)) * MIX_2
    return bits ^ ((bits >> 16) & 0xFFFF)
