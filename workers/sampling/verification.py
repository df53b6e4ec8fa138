"""Verifies drafts. Each position is sampled as it would have been anyway, and a draft stands while it is the sample.

So a chunk with drafts becomes a row for each position, with the noise, penalties and mask of that position.
"""

from collections.abc import Sequence

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from kvrelay.workers.engine.step import Chunk, CountedIds, Histories, History, SamplerOutput
from kvrelay.workers.sampling.logits_processors import RowHistory
from kvrelay.workers.tensors.batch import to_device


class Verification:
    def __init__(self, chunks: Sequence[Chunk], histories: Histories) -> None:
        """A chunk that has a history must have its `drafts`."""
        self.rows: list[Chunk] = []  # Each stands for the chunk that would have sampled that position alone.
        self.histories: dict[int, RowHistory] = {}  # By index in `rows`.
        self._firsts: list[int] = []  # By chunk: its first row.
        self._checked: list[int] = []  # Its drafts that may be accepted, since the rows after them have their masks.
        self._lasts: list[int] = []
        for chunk in chunks:
            first, checked = len(self.rows), chunk.lookahead
            self.rows += [chunk, *(replace(chunk, end=chunk.end + 1 + index) for index in range(chunk.lookahead))]
            if history := histories.get(chunk.row):
                assert len(chunk.drafts) == chunk.lookahead
                along = _along(history, chunk.drafts)
                self.histories.update(enumerate(along, first))
                checked = len(along) - 1
            self._firsts.append(first)
            self._checked.append(checked)
            self._lasts.append(first + chunk.lookahead)

    def last_kept(self, ids: Tensor, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """By chunk, on the device: the row of its last token, and its rejected drafts. `inputs` are the rows' ids."""
        firsts, lasts, checked = np.array([self._firsts, self._lasts, self._checked], np.int32)
        steps = np.arange(max(self._checked), dtype=np.int32)[:, None]
        is_draft = steps < checked
        rows = np.where(is_draft, firsts + steps, 0)  # [step, chunk]: each samples what the next row was given.
        table = to_device(np.vstack([firsts, lasts, rows, is_draft], dtype=np.int32), ids.device)
        (first, last), rows_there, is_there = table.split([2, len(steps), len(steps)])
        is_right = (ids[:-1] == inputs[1 : len(ids)])[rows_there] * is_there
        kept = first + is_right.cumprod(0, dtype=torch.int32).sum(0, dtype=torch.int32)
        return kept, last - kept

    def join(self, by_row: list[SamplerOutput], last_kept: list[int]) -> list[SamplerOutput]:
        """Each chunk's tokens. They end early at a row that has none."""
        outcomes = []
        for first, last in zip(self._firsts, last_kept, strict=True):
            last = next((row for row in range(first, last) if by_row[row].finish), last)
            tokens = tuple(token for row in by_row[first : last + 1] for token in row.tokens)
            outcomes.append(SamplerOutput(tokens, by_row[last].finish))
        return outcomes


def _along(history: History, drafts: tuple[int, ...]) -> list[RowHistory]:
    """The history before the drafts, and after each as far as its grammar follows them."""
    rows = [RowHistory(history.matcher, history.seen, history.generated)]
    states = history.matcher.along(drafts) if history.matcher and drafts else [None] * len(drafts)
    for token, state in zip(drafts, states, strict=False):
        _, seen, generated = rows[-1]
        rows.append(RowHistory(state, seen and _with(seen, token), generated and _with(generated, token)))
    return rows


def _with(counted: CountedIds, token: int) -> CountedIds:
    ids, counts = counted
    is_it = ids == token
    return (ids, counts + is_it) if is_it.any() else (np.append(ids, token), np.append(counts, 1))
