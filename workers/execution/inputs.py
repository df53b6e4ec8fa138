"""Copies a step's inputs to the device: persistent block tables, and one buffer for the rest of the batch.

The last step's sampled ids lie at the start of that buffer, so the next step can use them without waiting for the host.
So do its counts of rejected drafts, which move the next step's positions back, and a draft model's tokens.
"""

from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from kvrelay.workers.engine.step import Chunk, Step, Tables
from kvrelay.workers.execution.extra_inputs import ExtraInputs, Extras, ImageInput
from kvrelay.workers.tensors.batch import NO_SLOT, Batch, Span, copy_to, to_device
from kvrelay.workers.tensors.kv_cache import KVPool

_ALIGNMENT = 4  # In int32s. Triton compiles a kernel again for a pointer that is not 16-byte aligned.
_NO_SLACK = np.zeros((4, 0), np.int32)


class Capacity(NamedTuple):
    """The most that a runner's steps may hold."""

    sequences: int
    tokens: int
    model_len: int
    verified_rows: int = 0  # Of a step with drafts. 0: there is no such step.


class Shape(NamedTuple):
    """A batch's sizes, padding included. They fix where its parts lie in the buffer."""

    tokens: int
    sequences: int
    logits: int
    decodes: int  # `Batch.num_decodes`.
    verifies: bool = False


class PackedStep(NamedTuple):
    """A step on the host, as every rank loads it."""

    shape: Shape
    data: npt.NDArray[np.int32]
    table_updates: npt.NDArray[np.int32]  # [2, entries]: places in the block tables, and their blocks.
    spans: list[Span]  # Empty if a graph is to run it.
    takes_sampled_ids: bool
    takes_drafts: bool  # From the runner's drafter.
    # [4, tokens of the chunks with slack]: the token, its sequence, its place in `rejected`, and its row's first block.
    slack: npt.NDArray[np.int32]
    extras: Extras


class UnknownDrafts(NamedTuple):
    """A chunk whose drafts the runner is to propose."""

    chunk: Chunk
    cells: tuple[int, int, int, int]  # In `StepInputs.cells`: its token's id, position and slot, and its first draft.
    block_start: int


class StepInputs:
    def __init__(
        self, capacity: Capacity, pool: KVPool, has_adapters: bool = False, images: ImageInput | None = None
    ) -> None:
        rows, tokens, model_len, verified = self.capacity = capacity
        self.extras = ExtraInputs(tokens, pool.device, has_adapters, images)
        self._block_size, groups = pool.layout.block_size, pool.layout.groups
        self._num_attention = len(groups.windows)
        # By group: the entries that each row has, and where the first row's begin.
        self._widths = [-(-model_len // self._block_size)] * self._num_attention
        self._widths += [2 * groups.state_blocks] if groups.state_blocks else []
        *self._origins, entries = accumulate((aligned(rows * width) for width in self._widths), initial=0)
        samples = aligned(max(rows, verified))
        self._drafts_at = samples + aligned(rows) * bool(verified)
        self._data_at = self._drafts_at + aligned(verified)
        self.spare_cell = self._data_at - 1  # Each draft follows a token, so they never come this far.
        room = _sections(Shape(tokens, rows, tokens, 0), len(self._widths))[-1].stop
        self.cells = torch.zeros(self._data_at + room, dtype=torch.int32, device=pool.device)
        self.carried = self.cells[: self._data_at]  # What only the driver rank's device knows.
        self.results = self.cells[: self._drafts_at]  # The last step's: the next two.
        self.sampled_ids = self.cells[:samples]  # In the order of its chunks that sample.
        self.rejected = self.cells[samples : self._drafts_at]
        self.drafts = self.cells[self._drafts_at : self._data_at]  # In the order of this step's chunks.
        self._tables = torch.zeros(entries, dtype=torch.int32, device=pool.device)
        self._group_tables = self._tables.tensor_split(self._origins[1:])
        self.first_tables = self._group_tables[0]
        # The host's view of each row: its blocks, a copy of its block tables, and its place in `sampled_ids`.
        self._blocks: list[Tables] = [((),) * len(self._widths)] * rows
        self._host_tables = np.zeros(entries, np.int32)
        self._sampled_at = np.zeros(rows, np.int32)

    def pack(self, step: Step, graph: Shape | None = None) -> PackedStep:
        """Lays a step out, padded to a graph's shape if there is one. Each result must be loaded, in order."""
        updates = self._update_tables(step)
        columns = [(it.row, it.start, it.end, it.lookahead, it.samples, not it.tokens, it.slack) for it in step]
        table = np.fromiter(chain.from_iterable(columns), np.int32).reshape(-1, 7).T
        rows, starts, ends, ahead, samples, unknown, slack = table
        if verifies := bool(ahead.any()):
            ends = ends + ahead
        counts, first_blocks = ends - starts, rows * self._widths[0]
        after = counts.cumsum()
        firsts, total = after - counts, int(counts.sum())
        wanted = np.arange(total) if verifies else after[samples > 0] - 1
        scored = [at + after[i] - chunk.end for i, chunk in enumerate(step) if chunk.scored for at in chunk.scored]
        if scored:
            wanted = np.sort(np.concatenate([wanted, scored]))
        shape = graph or Shape(total, len(step), len(wanted), int((counts == 1).sum()), verifies)

        sections = _sections(shape, len(self._widths))
        data = np.zeros(sections[-1].stop, np.int32)
        ids, sources, positions, logit_rows, seq_lens, row_starts, *by_group = (data[s] for s in sections)
        known = [chunk.tokens or (0,) for chunk in step]
        if verifies:
            known = [own + (it.drafts or (0,) * it.lookahead) for own, it in zip(known, step, strict=True)]
        ids[:total] = list(chain.from_iterable(known))
        sources[:] = np.arange(self._data_at, self._data_at + shape.tokens)
        sources[firsts[unknown > 0]] = self._sampled_at[rows[unknown > 0]]
        proposed = [at + 1 + n for at, it in _lacking_drafts(step) for n in range(it.lookahead)] if verifies else []
        if proposed:
            sources[proposed] = self._drafts_at + np.arange(len(proposed))
        moved = _NO_SLACK
        if slack.any():
            by_token = np.stack([np.arange(len(step)), self._sampled_at[rows], first_blocks]).repeat(counts, 1)
            moved = np.vstack([np.arange(total), by_token]).compress(slack.repeat(counts), 1).astype(np.int32)
        self._sampled_at[rows[samples > 0]] = np.arange(samples.sum())
        positions[:total] = np.arange(total) + (starts - firsts).repeat(counts)
        block, offset = np.divmod(positions[:total], self._block_size)
        entries = first_blocks.repeat(counts) + block
        for group, (slots, block_starts) in enumerate(zip(by_group[::2], by_group[1::2], strict=True)):
            slots[:], block_starts[: len(step)] = NO_SLOT, rows * self._widths[group]
            if group < self._num_attention:
                slots[:total] = self._host_tables[self._origins[group] :][entries] * self._block_size + offset
        if shape.verifies:  # Its padding too.
            logit_rows[:] = np.arange(shape.logits)
        else:
            logit_rows[: len(wanted)] = wanted
        seq_lens[: len(step)] = ends
        row_starts[: len(step)] = firsts
        row_starts[len(step) :] = np.arange(total, shape.tokens + 1) if shape.decodes == shape.tokens else total
        spans = [] if graph else list(map(Span, *(part.tolist() for part in (firsts, counts, ends, first_blocks))))
        extras = self.extras.pack(step, shape.tokens)
        return PackedStep(shape, data, updates, spans, bool(unknown.any()), bool(proposed), moved, extras)

    def load(self, packed: PackedStep) -> None:
        copy_to(self.cells[self._data_at : self._data_at + len(packed.data)], packed.data)
        if packed.table_updates.size:
            places, blocks = to_device(packed.table_updates, self._tables.device)
            self._tables.index_put_((places,), blocks)

    def take_up_slack(self, packed: PackedStep) -> list[Span]:
        """Moves the loaded step's chunks back by the drafts that the step before rejected. Returns its spans.

        On a GPU those keep their lengths, which are then upper bounds.
        """
        if not packed.slack.size:
            return packed.spans
        tokens, sequences, sampled_at, first_blocks = to_device(packed.slack, self.cells.device)
        _, _, positions, _, seq_lens, _, *by_group = self._parts(packed.shape)
        back = self.rejected[sampled_at]
        moved = positions[tokens] - back
        positions.index_put_((tokens,), moved)
        seq_lens.index_put_((sequences,), seq_lens[sequences] - back)
        entries, offsets = first_blocks + moved // self._block_size, moved % self._block_size
        for slots, tables in zip(by_group[::2], self._group_tables, strict=True):
            slots.index_put_((tokens,), tables[entries] * self._block_size + offsets)
        if self.cells.is_cuda:
            return packed.spans
        return [span._replace(seq_len=length) for span, length in zip(packed.spans, seq_lens.tolist(), strict=False)]

    def unknown_drafts(self, step: Step, packed: PackedStep) -> list[UnknownDrafts]:
        _, sources, positions, _, _, _, slots, *_ = _sections(packed.shape, len(self._widths))
        found = []
        for at, chunk in _lacking_drafts(step):
            own, first_draft = packed.data[sources][at : at + 2].tolist()
            cells = own, self._data_at + positions.start + at, self._data_at + slots.start + at, first_draft
            found.append(UnknownDrafts(chunk, cells, chunk.row * self._widths[0]))
        return found

    def token_ids(self, shape: Shape) -> torch.Tensor:
        """Of the loaded step, until it is sampled."""
        return self.cells.index_select(0, self.cells[self._data_at :][_sections(shape, len(self._widths))[1]])

    def batch(self, shape: Shape, spans: list[Span]) -> Batch:
        """The batch of the last loaded step. A graph must capture this call, which gathers the token ids."""
        _, sources, positions, logit_rows, seq_lens, row_starts, slots, block_starts, *later = self._parts(shape)
        batch = Batch(
            self.cells.index_select(0, sources), positions, slots, logit_rows, seq_lens, row_starts, block_starts,
            self.first_tables, spans, shape.decodes, verifies=shape.verifies,
        )  # fmt: skip
        for group, (slots, block_starts) in enumerate(zip(later[::2], later[1::2], strict=True), 1):
            if (width := self._widths[group]) != self._widths[0]:
                spans = [span._replace(first_block=span.first_block // self._widths[0] * width) for span in spans]
            own = replace(batch, slots=slots, block_starts=block_starts, block_ids=self._group_tables[group])
            own.spans, own.kernel_metadata, own.later_groups = spans, {}, []
            batch.later_groups.append(own)
        self.extras.add_to(batch)
        return batch

    def _parts(self, shape: Shape) -> list[torch.Tensor]:
        data = self.cells[self._data_at :]
        return [data[section] for section in _sections(shape, len(self._widths))]

    def _update_tables(self, step: Step) -> npt.NDArray[np.int32]:
        places: list[int] = []
        blocks: list[int] = []
        for chunk in step:
            if chunk.tables is self._blocks[chunk.row]:
                continue
            groups = zip(chunk.tables, self._blocks[chunk.row], self._origins, self._widths, strict=True)
            for new, old, origin, width in groups:
                if new is not old:
                    assert len(new) <= width
                    first = len(old) if new[: len(old)] == old else 0
                    places += range(origin + chunk.row * width + first, origin + chunk.row * width + len(new))
                    blocks += new[first:]
            self._blocks[chunk.row] = chunk.tables
        updates = np.array([places, blocks], np.int32)
        self._host_tables[updates[0]] = updates[1]
        return updates


def _lacking_drafts(step: Step) -> list[tuple[int, Chunk]]:
    """The chunks whose drafts the host does not know, each with its first token's place in the batch."""
    firsts = accumulate([chunk.num_rows for chunk in step], initial=0)
    return [(at, chunk) for at, chunk in zip(firsts, step, strict=False) if chunk.lacks_drafts]


@lru_cache(256)
def _sections(shape: Shape, groups: int) -> list[slice]:
    """The buffer's parts: the known ids, the index of each token's id, and `Batch`'s fields, with each group's last."""
    lengths = [*[shape.tokens] * 3, shape.logits, shape.sequences, shape.sequences + 1]
    lengths += [shape.tokens, shape.sequences] * groups
    starts = accumulate(map(aligned, lengths), initial=0)
    return [slice(start, start + length) for start, length in zip(starts, lengths, strict=False)]


def aligned(length: int) -> int:
    return -(-length // _ALIGNMENT) * _ALIGNMENT
