"""Chooses tokens from logits.

Sampling is counter-based: it takes the largest of score plus Gumbel noise, and the noise is a hash
of (seed, position, token id). A request therefore draws the same tokens on any worker and beside
any neighbours. Penalties follow from the sequence's tokens, so no state moves between workers.
"""

import math
from dataclasses import dataclass
from hashlib import blake2b
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kvrelay.core.wire import SamplingParams, Token
from kvrelay.workers.batch import to_device
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.sequence import Choice, Ending, Sequence

_GREEDY_BELOW = 1e-5  # Dividing by a smaller temperature could overflow.
_CPU_SCORES_AT_ONCE = 2**17  # A draw makes many passes, which should stay in the cache.
_BITS = np.array([1 << bit for bit in range(8)], np.uint8)
_UNIT_MASS = 2.0**42  # The best token's. A million such tokens still sum within an int64.
_DIGITS = [(20, 2048), (10, 1024), (0, 1024)]  # A float32's 31 bits below the sign: each digit's shift and range.


@dataclass(slots=True)
class Sampled:
    """Results that may still be on their way from the device."""

    params: list[SamplingParams]
    ids: Tensor  # -1 where the scores were not finite.
    logprobs: tuple[Tensor, ...]  # For the rows that asked: the chosen token's, the best ones', and their ids.
    endings: dict[int, Ending]  # By row, where a grammar allows no token.

    def tokens(self) -> list[Choice]:
        reports = zip(*(tensor.tolist() for tensor in self.logprobs), strict=True)
        tokens: list[Choice] = []
        for params, token_id in zip(self.params, self.ids.tolist(), strict=True):
            token = Token(token_id)
            if params.logprobs is not None:
                token.logprob, best, best_ids = next(reports)
                token.top_logprobs = tuple(zip(best_ids, best, strict=True))[: params.logprobs]
            tokens.append(token if token_id >= 0 else None)
        for row, ending in self.endings.items():
            tokens[row] = ending
        return tokens


def sample(logits: Tensor, sequences: list[Sequence], kernels: Kernels) -> Sampled:
    """`logits` has a row for each sequence. Nothing here waits for the device."""
    params = [sequence.request.params for sequence in sequences]
    scores, endings = _constrain(_adjust(logits, sequences), sequences)
    best, ids = scores.max(-1)
    drawing = [row for row, p in enumerate(params) if p.temperature >= _GREEDY_BELOW]
    at_once = max(1, _CPU_SCORES_AT_ONCE // logits.shape[1] if logits.is_cpu else len(drawing))
    for rows in (drawing[start : start + at_once] for start in range(0, len(drawing), at_once)):
        index = to_device(np.array(rows), logits.device)
        below_best = scores.index_select(0, index).float() - best.index_select(0, index)[:, None]
        ids.index_copy_(0, index, _draw(below_best, [sequences[row] for row in rows], kernels))

    logprobs: tuple[Tensor, ...] = ()
    if rows := [row for row, p in enumerate(params) if p.logprobs is not None]:
        # The model's own probabilities, before grammar, bias, penalties and temperature.
        index = to_device(np.array(rows), logits.device)
        table = logits.index_select(0, index).float().log_softmax(-1)
        count = min(max(params[row].logprobs or 0 for row in rows), table.shape[1])
        logprobs = table.gather(1, ids.index_select(0, index)[:, None])[:, 0], *table.topk(count)
    ids = ids.masked_fill(~best.isfinite(), -1)
    return Sampled(params, _to_host(ids), tuple(map(_to_host, logprobs)), endings)


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True)


def _adjust(logits: Tensor, sequences: list[Sequence]) -> Tensor:
    """Applies the repetition penalty, then the other penalties, `logit_bias` and `min_tokens`."""
    scaled: list[tuple[npt.NDArray[Any], npt.NDArray[Any]]] = []  # Flat indices, and a value for each.
    added: list[tuple[npt.NDArray[Any], npt.NDArray[Any]]] = []
    for row, sequence in enumerate(sequences):
        p, base = sequence.request.params, row * logits.shape[1]
        if p.repetition_penalty != 1:
            seen, _ = sequence.all_seen.read(sequence.tokens)
            scaled.append((base + seen, np.full(len(seen), p.repetition_penalty)))
        if (p.presence_penalty or p.frequency_penalty) and sequence.num_output:
            seen, counts = sequence.output_seen.read(sequence.tokens, len(sequence.request.prompt))
            added.append((base + seen, -p.presence_penalty - p.frequency_penalty * counts))
        if p.logit_bias:
            added.append((base + np.array(list(p.logit_bias)), np.array(list(p.logit_bias.values()))))
        if p.stop_token_ids and sequence.num_output < p.min_tokens:
            added.append((base + np.array(list(p.stop_token_ids)), np.full(len(p.stop_token_ids), -np.inf)))
    if not scaled and not added:
        return logits

    def joined(edits: list[tuple[npt.NDArray[Any], npt.NDArray[Any]]]) -> tuple[Tensor, Tensor]:
        indices, values = (np.concatenate(column) for column in zip(*edits, strict=True))
        return to_device(indices, logits.device), to_device(values.astype(np.float32), logits.device)

    flat = logits.to(torch.float32, copy=True).flatten()
    if scaled:
        index, penalty = joined(scaled)
        old = flat.index_select(0, index)
        flat.index_copy_(0, index, torch.where(old > 0, old / penalty, old * penalty))
    if added:
        flat.index_add_(0, *joined(added))
    return flat.view_as(logits)


def _constrain(scores: Tensor, sequences: list[Sequence]) -> tuple[Tensor, dict[int, Ending]]:
    """Rules out what the grammars forbid. The host works out the masks while the device runs the forward pass."""
    masks: dict[int, npt.NDArray[np.uint8]] = {}
    endings: dict[int, Ending] = {}
    for row, sequence in enumerate(sequences):
        if sequence.guide is None:
            continue
        if isinstance(mask := sequence.guide.mask(), Ending):
            endings[row] = mask
        else:
            masks[row] = mask
    if not masks:
        return scores, endings
    packed = np.full((len(sequences), -(-scores.shape[1] // 8)), 0xFF, np.uint8)
    packed[list(masks)] = list(masks.values())
    bits = to_device(packed, scores.device)[:, :, None] & to_device(_BITS, scores.device)  # [rows, bytes, 8]
    return scores.masked_fill(bits.flatten(1)[:, : scores.shape[1]] == 0, -math.inf), endings


def _draw(scores: Tensor, sequences: list[Sequence], kernels: Kernels) -> Tensor:
    """Applies temperature, top-k, top-p and min-p, in that order, and draws. Each row's best score is 0."""
    params = [sequence.request.params for sequence in sequences]
    columns = [(p.temperature, math.log(p.min_p) if p.min_p else -math.inf) for p in params]
    temperature, floor = to_device(np.array(columns, np.float32), scores.device).split(1, dim=1)
    scores = scores / temperature
    with_k = [row for row, p in enumerate(params) if 0 < p.top_k < scores.shape[1]]
    with_p_only = [row for row, p in enumerate(params) if p.top_p < 1 and not 0 < p.top_k < scores.shape[1]]
    for rows, lowest_kept in [(with_k, _lowest_in_top_k), (with_p_only, _lowest_in_top_p)]:
        if rows:
            index = to_device(np.array(rows), scores.device)
            lowest = lowest_kept(scores.index_select(0, index), [params[row] for row in rows])
            floor = torch.maximum(floor, torch.full_like(floor, -math.inf).index_copy_(0, index, lowest))
    if with_k or with_p_only or any(p.min_p for p in params):
        scores = scores.masked_fill(scores < floor, -math.inf)
    keys = b"".join(_noise_keys(s.request.params.seed, len(s.tokens)) for s in sequences)
    on_device = to_device(np.frombuffer(keys, "<i4").reshape(-1, 2).copy(), scores.device)
    return kernels.add_noise(scores, on_device).argmax(-1)


def _lowest_in_top_k(scores: Tensor, params: list[SamplingParams]) -> Tensor:
    """[rows, 1]: the lowest score that top-k and top-p keep. Its ties stay too, so sort order cannot matter."""
    limits = [(p.top_k, p.top_p if p.top_p < 1 else math.inf) for p in params]
    top_k, top_p = to_device(np.array(limits, np.float32), scores.device).split(1, dim=1)
    ranked = scores.topk(max(k for k, _ in limits)).values
    within_k = torch.arange(ranked.shape[1], device=scores.device) < top_k
    probs = ranked.masked_fill(~within_k, -math.inf).softmax(-1)
    kept = within_k & (probs.cumsum(-1) - probs < top_p)
    return ranked.gather(1, (kept.sum(-1, keepdim=True) - 1).clamp(min=0))


def _lowest_in_top_p(scores: Tensor, params: list[SamplingParams]) -> Tensor:
    """The same with no top-k, by a radix selection in place of a sort.

    No score is above 0, so the bits of their magnitudes rank them. Each pass sums the probability by one digit of
    those bits, and keeps the digit in which the running sum reaches top-p. The sums are of integers, so the order
    in which a GPU adds them cannot change the result.
    """
    keys = scores.abs().view(torch.int32).long()
    mass = scores.exp().nan_to_num_(0).mul_(_UNIT_MASS).long()
    top_p = to_device(np.array([[p.top_p] for p in params]), scores.device)
    wanted = (mass.sum(-1, keepdim=True) * top_p).ceil().long().clamp(min=1)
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


def _noise_keys(seed: int, position: int) -> bytes:
    return blake2b(f"{seed},{position}".encode(), digest_size=8).digest()
