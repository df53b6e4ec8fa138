"""What changes a row's scores before a token is drawn: penalties, `logit_bias`, `min_tokens` and token masks.

Each follows from the request and its tokens, so no state moves between workers.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kvrelay.workers.engine.step import Chunk, CountedIds, Finish, GrammarState
from kvrelay.workers.sampling.allowed_tokens import allowed_tokens
from kvrelay.workers.tensors.batch import to_device

_BITS = np.array([1 << bit for bit in range(8)], np.uint8)

_Edit = tuple[npt.NDArray[Any], npt.NDArray[Any]]  # Flat indices, and a value for each.


class RowHistory(NamedTuple):
    """A `History` for one row of logits, which may follow some drafts."""

    grammar: GrammarState | None = None
    seen: CountedIds | None = None
    generated: CountedIds | None = None


_NO_HISTORY = RowHistory()


def adjust(logits: Tensor, chunks: Sequence[Chunk], histories: Mapping[int, RowHistory]) -> Tensor:
    """Applies the repetition penalty, then the other penalties, `logit_bias` and `min_tokens`, to a copy."""
    scaled: list[_Edit] = []
    added: list[_Edit] = []
    vocab_size = logits.shape[1]
    for index, chunk in enumerate(chunks):
        p, base, history = chunk.request.params, index * vocab_size, histories.get(index, _NO_HISTORY)
        if history.seen:
            scaled.append((base + history.seen[0], np.full(len(history.seen[0]), p.repetition_penalty)))
        if history.generated:
            ids, counts = history.generated
            added.append((base + ids, -p.presence_penalty - p.frequency_penalty * counts))
        if p.logit_bias:
            added.append((base + np.array(list(p.logit_bias)), np.array(list(p.logit_bias.values()))))
        if p.min_tokens and p.stop_token_ids and chunk.num_output < p.min_tokens:
            added.append((base + np.array(list(p.stop_token_ids)), np.full(len(p.stop_token_ids), -np.inf)))
    if not scaled and not added:
        return logits

    def joined(edits: list[_Edit]) -> tuple[Tensor, Tensor]:
        indices, values = (np.concatenate(column) for column in zip(*edits, strict=True))
        return to_device(indices, logits.device), to_device(values.astype(np.float32), logits.device)

    flat = logits.to(torch.float32, copy=True).flatten()
    if scaled:
        places, penalty = joined(scaled)
        old = flat.index_select(0, places)
        flat.index_copy_(0, places, torch.where(old > 0, old / penalty, old * penalty))
    if added:
        flat.index_add_(0, *joined(added))
    return flat.view_as(logits)


def constrain(
    scores: Tensor, chunks: Sequence[Chunk], histories: Mapping[int, RowHistory]
) -> tuple[Tensor, dict[int, Finish]]:
    """Rules out what masks and grammars forbid, in a copy. Also returns the finish of each row that has no token.

    The host works out the masks while the device runs the forward pass.
    """
    masks: dict[int, npt.NDArray[np.uint8]] = {}
    finishes: dict[int, Finish] = {}
    for index, chunk in enumerate(chunks):
        p = chunk.request.params
        if not (histories or p.token_mask or p.first_token_mask):
            continue
        mask = allowed_tokens(p, chunk.num_output, histories.get(index, _NO_HISTORY).grammar)
        if isinstance(mask, Finish):
            finishes[index] = mask
        elif mask is not None:
            masks[index] = mask
    if not masks:
        return scores, finishes
    packed = np.full((len(chunks), -(-scores.shape[1] // 8)), 0xFF, np.uint8)
    packed[list(masks)] = list(masks.values())
    bits = to_device(packed, scores.device)[:, :, None] & to_device(_BITS, scores.device)  # [rows, bytes, 8]
    return scores.masked_fill(bits.flatten(1)[:, : scores.shape[1]] == 0, -math.inf), finishes
