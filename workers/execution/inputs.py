"""Copies a step's inputs to the device: persistent block tables, and one buffer for the rest of the batch.

The last step's sampled ids lie at the start of that buffer, so the next step can use them without waiting for the host.
"""

from dataclasses import replace
from functools import lru_cache
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from kvrelay.workers.engine.step import Step, Tables
from kvrelay.workers.tensors.batch import NO_SLOT, Batch, Span, copy_to, to_device
from kvrelay.workers.tensors.kv_cache import KVPool

_ALIGNMENT = 4  # In int32s. Triton compiles a kernel again for a pointer that is not 16-byte aligned.


class Capacity(NamedTuple):
    """The most that a runner's steps may hold."""

    sequences: int
    tokens: int
    model_len: int


class Shape(NamedTuple):
    """A batch's sizes, padding included. They fix where its parts lie in the buffer."""

    tokens: int
    sequences: int
    logits: int
    decodes: int  # `Batch.num_decodes`.


class PackedStep(NamedTuple):
    """A step on the host, as every rank loads it."""

    shape: Shape
    data: npt.NDArray[np.int32]
    table_updates: npt.NDArray[np.int32]  # [2, entries]: places in the block tables, and their blocks.
    spans: list[Span]  # Empty if a graph is to run it.
    takes_sampled_ids: bool


class StepInputs:
    def __init__(self, capacity: Capacity, pool: KVPool) -> None:
        rows, tokens, model_len = capacity
        self._block_size, groups = pool.layout.block_size, pool.layout.groups
        self._num_attention = len(groups.windows)
        # By group: the entries that each row has, and where the first row's begin.
        self._widths = [-(-model_len // self._block_size)] * self._num_attention
        self._widths += [2 * groups.state_blocks] if groups.state_blocks else []
        *self._origins, entries = accumulate((_aligned(rows * width) for width in self._widths), initial=0)
        self._data_at = _aligned(rows)
        room = _sections(Shape(tokens, rows, tokens, 0), len(self._widths))[-1].stop
        self._buffer = torch.zeros(self._data_at + room, dtype=torch.int32, device=pool.device)
        self.sampled_ids = self._buffer[:rows]  # In the order of the last step's chunks that sample.
        self._tables = torch.zeros(entries, dtype=torch.int32, device=pool.device)
        self._group_tables = self._tables.tensor_split(self._origins[1:])
        # The host's view of each row: its blocks, a copy of its block tables, and its place in `sampled_ids`.
        self._blocks: list[Tables] = [((),) * len(self._widths)] * rows
        self._host_tables = np.zeros(entries, np.int32)
        self._sampled_at = np.zeros(rows, np.int32)

    def pack(self, step: Step, graph: Shape | None = None) -> PackedStep:
        """Lays a step out, padded to a graph's shape if there is one. Each result must be loaded, in order."""
        updates = self._update_tables(step)
        columns = [(chunk.row, chunk.start, chunk.end, chunk.samples, not chunk.tokens) for chunk in step]
        rows, starts, ends, samples, unknown = np.fromiter(chain.from_iterable(columns), np.int32).reshape(-1, 5).T
        counts, first_blocks = ends - starts, rows * self._widths[0]
        after = counts.cumsum()
        firsts, total = after - counts, int(counts.sum())
        wanted = after[samples > 0] - 1
        scored = [at + after[i] - chunk.end for i, chunk in enumerate(step) if chunk.scored for at in chunk.scored]
        if scored:
            wanted = np.sort(np.concatenate([wanted, scored]))
        shape = graph or Shape(total, len(step), len(wanted), int((counts == 1).sum()))

        sections = _sections(shape, len(self._widths))
        data = np.zeros(sections[-1].stop, np.int32)
        ids, sources, positions, logit_rows, seq_lens, row_starts, *by_group = (data[s] for s in sections)
        ids[:total] = list(chain.from_iterable([chunk.tokens or (0,) for chunk in step]))
        sources[:] = np.arange(self._data_at, self._data_at + shape.tokens)
        sources[firsts[unknown > 0]] = self._sampled_at[rows[unknown > 0]]
        self._sampled_at[rows[samples > 0]] = np.arange(samples.sum())
        positions[:total] = np.arange(total) + (starts - firsts).repeat(counts)
        block, offset = np.divmod(positions[:total], self._block_size)
        entries = first_blocks.repeat(counts) + block
        for group, (slots, block_starts) in enumerate(zip(by_group[::2], by_group[1::2], strict=True)):
            slots[:], block_starts[: len(step)] = NO_SLOT, rows * self._widths[group]
            if group < self._num_attention:
                slots[:total] = self._host_tables[self._origins[group] :][entries] * self._block_size + offset
        logit_rows[: len(wanted)] = wanted
        seq_lens[: len(step)] = ends
        row_starts[: len(step)] = firsts
        row_starts[len(step) :] = np.arange(total, shape.tokens + 1) if shape.decodes == shape.tokens else total
        spans = [] if graph else list(map(Span, *(part.tolist() for part in (firsts, counts, ends, first_blocks))))
        return PackedStep(shape, data, updates, spans, bool(unknown.any()))

    def load(self, packed: PackedStep) -> None:
        copy_to(self._buffer[self._data_at : self._data_at + len(packed.data)], packed.data)
        if packed.table_updates.size:
            places, blocks = to_device(packed.table_updates, self._tables.device)
            self._tables.index_put_((places,), blocks)

    def batch(self, shape: Shape, spans: list[Span]) -> Batch:
        """The batch of the last loaded step. A graph must capture this call, which gathers the token ids."""
        data = self._buffer[self._data_at :]
        _, sources, positions, logit_rows, seq_lens, row_starts, slots, block_starts, *later = (
            data[section] for section in _sections(shape, len(self._widths))
        )
        batch = Batch(
            self._buffer.index_select(0, sources), positions, slots, logit_rows, seq_lens, row_starts, block_starts,
            self._group_tables[0], spans, shape.decodes,
        )  # fmt: skip
        for group, (slots, block_starts) in enumerate(zip(later[::2], later[1::2], strict=True), 1):
            if (width := self._widths[group]) != self._widths[0]:
                spans = [span._replace(first_block=span.first_block // self._widths[0] * width) for span in spans]
            own = replace(batch, slots=slots, block_starts=block_starts, block_ids=self._group_tables[group])
            own.spans, own.kernel_metadata, own.later_groups = spans, {}, []
            batch.later_groups.append(own)
        return batch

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


@lru_cache(256)
def _sections(shape: Shape, groups: int) -> list[slice]:
    """The buffer's parts: the known ids, the index of each token's id, and `Batch`'s fields, with each group's last."""
    lengths = [*[shape.tokens] * 3, shape.logits, shape.sequences, shape.sequences + 1]
    lengths += [shape.tokens, shape.sequences] * groups
    starts = accumulate(map(_aligned, lengths), initial=0)
    return [slice(start, start + length) for start, length in zip(starts, lengths, strict=False)]


def _aligned(length: int) -> int:
    return -(-length // _ALIGNMENT) * _ALIGNMENT
