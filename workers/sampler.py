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

_BITS = np.array([1 << bit for bit in range(8)], np.uint8)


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
    settings = [(p.temperature, p.top_k, p.top_p, math.log(p.min_p) if p.min_p else -math.inf) for p in params]
    keys = b"".join(_noise_keys(s.request.params.seed, len(s.tokens)) for s in sequences)
    arrays = np.array(settings, np.float32), np.frombuffer(keys, "<i4").reshape(-1, 2).copy()
    ids = kernels.sample(scores, *(to_device(array, logits.device) for array in arrays))

    logprobs: tuple[Tensor, ...] = ()
    if rows := [row for row, p in enumerate(params) if p.logprobs is not None]:
        # The model's own probabilities, before grammar, bias, penalties and temperature.
        index = to_device(np.array(rows), logits.device)
        table = logits.index_select(0, index).float().log_softmax(-1)
        count = min(max(params[row].logprobs or 0 for row in rows), table.shape[1])
        logprobs = table.gather(1, ids.index_select(0, index).clamp(min=0).long()[:, None])[:, 0], *table.topk(count)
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


def _noise_keys(seed: int, position: int) -> bytes:
    return blake2b(f"{seed},{position}".encode(), digest_size=8).digest()
