"""A small model that proposes drafts on the device, with the noise that the large one will sample with.

Its passes take their positions and blocks from the step that is loaded, and leave their tokens where that step reads
its inputs. So the host waits for nothing, and need not know where the step before has left a sequence.
"""

from dataclasses import replace
from functools import partial
from itertools import accumulate
from typing import Protocol

import numpy as np
import torch

from kvrelay.workers.engine.step import Step
from kvrelay.workers.execution.cuda_graphs import DECODE_SIZES, Recorder, SizedGraphs
from kvrelay.workers.execution.inputs import PackedStep, StepInputs, aligned
from kvrelay.workers.models.model import Model
from kvrelay.workers.sampling.sampler import noise_key, settings_of
from kvrelay.workers.tensors.batch import NO_SLOT, Batch, Span, copy_to
from kvrelay.workers.tensors.kv_cache import KVPool

_FIELDS = 7


class DeviceDrafter(Protocol):
    """A drafter that the runner runs: a model of its own, or a head such as EAGLE's. No call may wait for a GPU."""

    def propose(self, step: Step, packed: PackedStep) -> None:
        """Before the model's pass over the loaded step: fills `StepInputs.drafts` for the chunks that lack theirs."""

    def follow(self, batch: Batch) -> None:
        """After each of the model's passes, and in its graph: stores its own KV for all of the batch's tokens."""

    def capture_graphs(self, recorder: Recorder) -> None: ...


class DraftModel:
    """A `DeviceDrafter`. Its KV lies in the model's own blocks, so the first group's block tables serve both."""

    def __init__(self, model: Model, pool: KVPool, target_vocab_size: int, inputs: StepInputs) -> None:
        self._model = model
        self._pool = pool
        self._inputs = inputs
        self._last_id = min(model.vocab_size, target_vocab_size) - 1  # Checkpoints pad their vocabularies differently.
        self._most = most = aligned(inputs.capacity.sequences)
        self._graphs: SizedGraphs | None = None
        # One upload a step: what `_pass` reads of each sequence, their settings, and the keys of all their positions.
        self._buffer = inputs.cells.new_zeros((_FIELDS + 4) * most + 4 * len(inputs.drafts))
        self._counting = torch.arange(most + 1, dtype=torch.int32, device=pool.device)

    def propose(self, step: Step, packed: PackedStep) -> None:
        wanting = self._inputs.unknown_drafts(step, packed)
        wanting.sort(key=lambda it: -it.chunk.lookahead)  # So that each pass has a leading part of them.
        chunks = [it.chunk for it in wanting]
        keys = [
            [noise_key(it.request.params, end) for end in range(it.end - it.slack, it.end + it.lookahead)]
            for it in chunks
        ]
        data = torch.zeros(len(self._buffer), dtype=torch.int32)
        fields, settings, key_table = (part.numpy() for part in self._parts(data))
        for column, (it, key_at) in enumerate(zip(wanting, accumulate(map(len, keys), initial=0), strict=False)):
            lowest = it.chunk.start - it.chunk.slack
            fields[:, column] = *it.cells, it.chunk.lookahead, it.block_start, key_at - lowest
            settings[column] = settings_of(it.chunk.request.params)
        joined = np.frombuffer(b"".join(map(b"".join, keys)), "<i4").reshape(-1, 2)
        key_table[: len(joined)] = joined
        copy_to(self._buffer, data.numpy())
        for depth in range(chunks[0].lookahead):
            count = sum(chunk.lookahead > depth for chunk in chunks)
            if self._graphs and count <= DECODE_SIZES[-1]:
                self._graphs.replay(count)
            else:
                self._pass(count)

    def follow(self, batch: Batch) -> None:
        ids = batch.token_ids.clamp(max=self._last_id)
        own = replace(batch, token_ids=ids, logit_rows=batch.logit_rows[:0], kernel_metadata={}, later_groups=[])
        own.adapter_slots = own.images = own.rope_shifts = own.last_seen = None  # It reads every prompt as plain text.
        self._model.forward(own, self._pool)

    def capture_graphs(self, recorder: Recorder) -> None:
        self._buffer.zero_()
        self._graphs = SizedGraphs(recorder, self._inputs.capacity.sequences, partial(self._pass, is_padded=True))

    def _parts(self, buffer: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        fields, settings, keys = buffer.tensor_split([_FIELDS * self._most, (_FIELDS + 4) * self._most])
        return fields.view(_FIELDS, -1), settings.view(torch.float32).view(-1, 4), keys.view(-1, 2)

    def _pass(self, count: int, *, is_padded: bool = False) -> None:
        """One more draft for each of the first sequences. One that needs no more is padding, and writes nothing."""
        inputs, cells, counting = self._inputs, self._inputs.cells, self._counting
        fields, settings, keys = self._parts(self._buffer)
        id_at, _, _, draft_at, left, block_starts, key_at = fields[:, :count]
        is_live = left > 0
        ids, positions, slots = (cells.index_select(0, at) for at in fields[:3, :count] * is_live)
        positions, slots = positions * is_live, torch.where(is_live, slots, NO_SLOT)
        seq_lens, spans = (positions + 1) * is_live, list[Span]()
        if not (is_padded or cells.is_cuda):
            spans = list(map(Span, range(count), [1] * count, seq_lens.tolist(), block_starts.tolist()))
        batch = Batch(
            ids.clamp(max=self._last_id), positions, slots, counting[:count], seq_lens, counting[: count + 1],
            block_starts, inputs.first_tables, spans, count,
        )  # fmt: skip
        own_keys = keys.index_select(0, (key_at + positions) * is_live)
        drafts = self._model.kernels.sample(self._model.forward(batch, self._pool), settings[:count], own_keys)
        cells.index_put_((torch.where(is_live, draft_at, inputs.spare_cell),), drafts.clamp(0, self._last_id))
        id_at.copy_(draft_at)
        fields[1:4, :count] += 1
        left -= 1
