"""Decides what each step computes.

There is no prefill phase and no decode phase. Each sequence has tokens that are not computed yet, and each step shares
one token budget among them. That covers chunked prefill, decoding, prefix hits, imported KV and recomputation.

A step may be scheduled while the one before it runs. Its inputs then include the tokens that the earlier one samples.
If that one verifies drafts, the later step is scheduled as if all were accepted, and moves back by the rest.
"""

from collections import deque
from collections.abc import Callable, Mapping
from itertools import chain
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from kvrelay.core.protocol.block_hashes import BlockHasher
from kvrelay.workers.engine.cache.block_pool import BlockPool
from kvrelay.workers.engine.cache.cache_manager import CacheManager
from kvrelay.workers.engine.cache.groups import ALL_FULL, LayerGroups
from kvrelay.workers.engine.cache.image_cache import ImageCache
from kvrelay.workers.engine.scheduling.adapter_slots import AdapterSlots
from kvrelay.workers.engine.scheduling.admission import Admission, Fetcher
from kvrelay.workers.engine.scheduling.aging import Aging
from kvrelay.workers.engine.scheduling.queues import Queues, by_key, num_ahead
from kvrelay.workers.engine.scheduling.shares import Shares
from kvrelay.workers.engine.sequence import ISOLATED, NO_ROW, Sequence
from kvrelay.workers.engine.step import MAX_SCORED, Chunk, Draft, Step

_FEWEST_SHORT_STEP_TOKENS = 512  # With fewer, a step's fixed cost would take much of a GPU's time.

# Given the sequences of a step that only decodes, returns their drafts. None: it is to wait for the step in flight.
Lookahead = Callable[[list[Sequence]], Mapping[Sequence, Draft] | None]


class ScheduledStep(NamedTuple):
    step: Step
    sequences: list[Sequence]  # One for each chunk.


class Scheduler:
    def __init__(
        self,
        pool: BlockPool,
        hasher: BlockHasher,
        max_num_seqs: int,
        max_step_tokens: int,
        groups: LayerGroups = ALL_FULL,
        adapter_slots: int = 0,
        images: ImageCache | None = None,
    ) -> None:
        self.pool = pool
        self.cache = CacheManager(pool, hasher, groups, max_step_tokens)
        self.block_size = hasher.block_size
        self.max_num_seqs = min(max_num_seqs, max_step_tokens)  # Each running sequence gets a token a step.
        self.queues = queues = Queues(self.max_num_seqs, self.cache.most_blocks)
        self.running, self.importing, self.waiting = queues.running, queues.importing, queues.waiting
        self.shares = Shares(queues)
        self._aging = Aging(queues, self.cache, max_step_tokens)
        self.in_flight: deque[ScheduledStep] = deque()  # Oldest first.
        self.lookahead: Lookahead | None = None
        self.computed_tokens = 0
        self.adapters = AdapterSlots(adapter_slots, queues, self.in_flight)
        self.images = images
        self._dependent: set[Sequence] = set()  # Those that have an adapter or images.
        self._admission = Admission(self.cache, hasher, queues, self.in_flight, self.adapters)
        self.preempted = self._admission.preempted
        self.end_fetch = self._admission.end_fetch
        self.note_released = self._admission.note_released
        self._max_step_tokens = max_step_tokens
        self._short_step_tokens = max(
            _FEWEST_SHORT_STEP_TOKENS, max_step_tokens // 4, images.whole_tokens if images else 0
        )
        self._spare_scored = 0

    @property
    def preemptions(self) -> int:
        return self._admission.preemptions

    @property
    def num_waiting(self) -> int:
        """All the sequences that have no row."""
        return sum(map(len, (self.waiting, self.queues.waiting_imports, self.importing, self.queues.suspended)))

    def use_fetcher(self, fetcher: Fetcher) -> None:
        self._admission.fetcher = fetcher

    def add(self, sequence: Sequence) -> None:
        self._admission.add(sequence)
        self.shares.add(sequence)
        if sequence.request.adapter or sequence.request.images:
            self._dependent.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence. If steps in flight use its blocks, they are freed when the last of those ends."""
        self.queues.remove(sequence)
        self.shares.remove(sequence)
        self._dependent.discard(sequence)
        if sequence.request.images and self.images:
            self.images.keep_for(self._dependent)
        sequence.discards = True
        if sequence.num_scheduled == sequence.num_computed:
            self.cache.free(sequence)

    def hold(self, sequence: Sequence) -> None:
        """It is not scheduled until its `limit` is raised. What the steps in flight compute for it is dropped."""
        sequence.limit = 0
        sequence.discards = sequence.num_scheduled > sequence.num_computed

    def retry_without_drafts(self, sequence: Sequence) -> None:
        """Its chunks in flight are dropped. When they have ended, it goes on from before them, and never has drafts."""
        sequence.discards, sequence.takes_drafts = True, False

    def isolate(self, sequence: Sequence | None) -> None:
        """From now on only this sequence is scheduled, and it may preempt any other. None ends the isolation."""
        if earlier := self._admission.isolated:
            self.queues.rekey(earlier, priority=earlier.flow.priority)
        if sequence:
            self.queues.rekey(sequence, priority=ISOLATED)
        self._admission.isolated = sequence

    def reserve_imports(self, now: float) -> list[Sequence]:
        """Takes blocks for the waiting sequences whose prompts other workers are to compute."""
        admission, waiting = self._admission, self.queues.waiting_imports
        admission.awaits_steps = False
        if not waiting:
            return []
        self._update_keys(now)
        return admission.admit(waiting, now, lambda _: True)

    def schedule(self, now: float) -> Step:
        """Schedules the next step. At most one may be in flight. Unless it is empty, call `update` when it has run."""
        assert len(self.in_flight) <= 1
        sequences = self._choose(now)
        drafts: Mapping[Sequence, Draft] | None = {}
        if self.lookahead and sequences and all(it.num_scheduled >= len(it.tokens) - 1 for it in sequences):
            drafts = self.lookahead(sequences)
        if drafts is None or not sequences:
            return ()
        spare, self._spare_scored = self._max_step_tokens - len(sequences), MAX_SCORED
        chunks, has_prompts = [], False
        yielding = self._first_to_yield(sequences) if self.shares.is_shared else None
        for sequence in sequences:
            if sequence is yielding:
                spare = min(spare, self._short_step_tokens)
            draft = drafts and sequence.takes_drafts and drafts.get(sequence)
            chunks.append(chunk := self._with_draft(sequence, draft) if draft else self._chunk(sequence, spare + 1))
            if further := chunk.end - chunk.start - 1:
                spare, has_prompts = spare - further, True
        if has_prompts or drafts:  # A chunk is empty if the budget leaves no room for an image that cannot be cut.
            order = sorted((at for at, it in enumerate(chunks) if it.num_rows), key=lambda at: chunks[at].num_rows > 1)
            chunks, sequences = [chunks[index] for index in order], [sequences[index] for index in order]
        if not chunks:
            return ()
        self.in_flight.append(ScheduledStep(tuple(chunks), sequences))
        return self.in_flight[-1].step

    def update(self) -> ScheduledStep:
        """Records that the oldest step in flight has run. A sequence that discards it does not advance."""
        scheduled = self.in_flight.popleft()
        for chunk, sequence in zip(*scheduled, strict=True):
            self.computed_tokens += chunk.end - chunk.start
            if not sequence.discards:
                self.cache.advance(sequence, chunk.end)
            elif sequence.num_scheduled == chunk.end + chunk.lookahead:
                if sequence.queue is None:
                    self.cache.free(sequence)
                    continue
                sequence.num_scheduled, sequence.discards = sequence.num_computed, False
                if not self.cache.can_rewind:  # It goes on from its last saved state.
                    self._admission.preempt(sequence)
        return scheduled

    def settle_lookahead(self, sequence: Sequence, chunk: Chunk, accepted: int) -> None:
        """Call it after `update`, once the sequence has the chunk's tokens. Rejected drafts are never cached."""
        rejected = chunk.lookahead - accepted
        self.computed_tokens += accepted
        sequence.num_scheduled -= rejected
        self.cache.advance(sequence, chunk.end + accepted)
        if sequence.num_scheduled > sequence.num_computed:
            step, sequences = self.in_flight[0]
            later = step[index := sequences.index(sequence)]
            moved = replace(later, start=later.start - rejected, end=later.end - rejected, slack=0)
            self.in_flight[0] = ScheduledStep((*step[:index], moved, *step[index + 1 :]), sequences)

    def backlog(self) -> tuple[int, int]:
        """The prompt tokens that are still to be computed, and the blocks that the waiting sequences need."""
        queues = self.queues
        left = [len(it.tokens) - 1 - it.num_computed for it in chain(self.running, queues.suspended)]
        return sum(left) + left.count(-1) + queues.waiting_tokens, queues.waiting_blocks  # -1: it awaits its grammar.

    def share_in_use(self) -> float:
        """The share of the rows or of the blocks that is in use, whichever is larger."""
        # Blocks reserved for imports are left out, so that a slow prefill pool does not make this worker look full.
        blocks = self.pool.num_pinned - sum(it.blocks.count - it.blocks.num_hit for it in self.importing)
        return max(len(self.running) / self.max_num_seqs, blocks / self.pool.num_blocks)

    def finish_import(self, sequence: Sequence) -> None:
        """Call it when the KV of all but its last token has arrived, and the prefill worker has confirmed it."""
        sequence.source = None
        sequence.num_scheduled = len(sequence.tokens) - 1
        self.cache.advance(sequence, sequence.num_scheduled)
        self.queues.move(sequence, self.running if self.queues.free_rows else self.queues.suspended)

    def abandon_import(self, sequence: Sequence) -> None:
        """Computes the prompt here instead, in other blocks, as a read may still land in the old ones."""
        self._admission.requeue(sequence)

    def _update_keys(self, now: float) -> None:
        self.queues.renumber_choices(now)
        if self.shares.update():
            self._aging.update(list(self.shares.accounts.values()), now)

    def _choose(self, now: float) -> list[Sequence]:
        """The sequences of the next step, best first. Each has a block for its next position."""
        admission = self._admission
        admission.awaits_steps &= bool(self.in_flight)
        self._update_keys(now)
        admission.resume()
        short = [it for it in self._runnable() if it.blocks.room <= it.num_scheduled < it.limit]
        if self._dependent:
            self._prepare_inputs(now)
            short += [it for it in self._runnable() if it.num_scheduled < it.blocks.room < it.whole_until]
            short.sort(key=by_key)
        admission.grow(short)
        if self.waiting and self.queues.has_place(self.waiting[0]):
            admission.admit(self.waiting, now, self._budget())
            if self._dependent:
                self._prepare_inputs(now)
        if admission.awaits_steps:
            return []
        sequences = [it for it in self._runnable() if it.num_scheduled < it.limit and not it.discards]
        if self._dependent:
            sequences = [it for it in sequences if it.num_scheduled < it.ready_until]
        if admission.awaits_blocks:
            return [it for it in sequences if it.num_scheduled < it.blocks.room]
        return sequences

    def _prepare_inputs(self, now: float) -> None:
        """Finds how far each running sequence can go with the adapters and the images that are on the device."""
        sequences = [it for it in self._runnable() if it in self._dependent]
        for sequence in sequences:
            sequence.ready_until = 0 if sequence.request.adapter and not self.adapters.is_loaded(sequence) else inf
        if self.images:
            self.images.prepare([it for it in sequences if it.request.images], now)

    def _first_to_yield(self, sequences: list[Sequence]) -> Sequence | None:
        """From this one on, prompts get only a short step's tokens, since a step ends for all its rows at once.

        They yield to a better class, and to another flow's short prompt.
        """
        hurried = None
        for sequence in sequences:
            flow, left = sequence.flow, len(sequence.tokens) - sequence.num_scheduled
            if left <= 1:
                continue
            if sequence.key.priority > sequences[0].key.priority or hurried not in (None, flow):
                return sequence
            if len(sequence.tokens) - sequence.cached_tokens <= _FEWEST_SHORT_STEP_TOKENS:
                hurried = flow
        return None

    def _runnable(self) -> list[Sequence]:
        if (isolated := self._admission.isolated) is None:
            return self.running
        return [] if isolated.row == NO_ROW else [isolated]

    def _budget(self) -> Callable[[Sequence], bool]:
        """A test of whether the better keys leave a waiting sequence a token of the step. Call it in queue order."""
        running, seen, taken = self.running, 0, 0

        def has_budget(sequence: Sequence) -> bool:
            nonlocal seen, taken
            ahead = num_ahead(running, sequence)
            for it in running[seen:ahead]:
                if (further := int(min(len(it.tokens), it.ready_until)) - it.num_scheduled - 1) > 0 and it.limit:
                    taken += min(further, MAX_SCORED) if it.unscored else further
            seen = ahead
            return taken + min(len(running), self.max_num_seqs - 1) < self._max_step_tokens

        return has_budget

    def _with_draft(self, sequence: Sequence, draft: Draft) -> Chunk:
        """A draft is cut to `max_tokens` and to the free blocks. It preempts nobody."""
        assert self.cache.can_rewind
        start = sequence.num_scheduled
        end = min(start + 1 + draft.length, sequence.limit)
        if end > sequence.blocks.room and not self.cache.grow(sequence, end):
            end = sequence.blocks.room
        sequence.num_scheduled, length = end, end - start - 1
        return sequence.decode_chunk(start, Draft(length, draft.tokens[:length], draft.source if length else ""))

    def _chunk(self, sequence: Sequence, budget: int) -> Chunk:
        cache, start, length = self.cache, sequence.num_scheduled, len(sequence.tokens)
        if start >= length - 1:  # Its last token, or the one that a step in flight will sample.
            sequence.num_scheduled = start + 1 if cache.is_plain else cache.prepare_chunk(sequence, start, start + 1)
            return sequence.decode_chunk(start)
        end, unscored = min(length, start + budget), sequence.unscored
        first_scored = max(unscored.start, start)
        if first_scored < unscored.stop:
            end = min(end, first_scored + max(1, self._spare_scored))
        images = self.images if sequence.request.images else None
        end = images.chunk_end(sequence, start, end) if images else end
        if not cache.is_plain and end > start:
            end = cache.prepare_chunk(sequence, start, end)
            end = images.chunk_end(sequence, start, end) if images else end  # A window may have had too few blocks.
        sequence.num_scheduled, scored = end, range(first_scored, min(end, unscored.stop))
        self._spare_scored -= len(scored)
        encoded = images.take(sequence, start, end) if images and end > start else ()
        return sequence.chunk(start, end, end == length, scored, encoded)
