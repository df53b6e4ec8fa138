"""Decides what each step computes.

There are no phases. A sequence has computed some of its tokens, and one budget a step closes the
gap. That covers chunked prefill, decoding, prefix hits, imported KV and recomputation.

A step may be planned while the one before it runs. It then counts on the tokens that the earlier one will sample.
"""

from bisect import insort
from collections import deque
from collections.abc import Callable
from itertools import chain, count
from operator import attrgetter
from typing import NamedTuple

from kvrelay.core.hashing import BlockHasher
from kvrelay.workers.block_pool import BlockPool
from kvrelay.workers.sequence import NO_ROW, Sequence
from kvrelay.workers.step import MAX_SCORED, Chunk, Step

_by_order = attrgetter("order")


class ScheduledStep(NamedTuple):
    step: Step
    sequences: list[Sequence]  # One for each chunk.


class Scheduler:
    def __init__(self, pool: BlockPool, hasher: BlockHasher, max_num_seqs: int, max_step_tokens: int) -> None:
        self.pool = pool
        self.block_size = hasher.block_size
        self.waiting: list[Sequence] = []  # Oldest first, as is `running`.
        self.running: list[Sequence] = []
        self.importing: list[Sequence] = []  # These hold blocks that another worker's KV will fill.
        self.in_flight: deque[ScheduledStep] = deque()  # Oldest first.
        # Given a step's sequences if they only decode: how many tokens beyond one the runner may give each.
        self.lookahead: Callable[[list[Sequence]], int] | None = None
        self.computed_tokens = 0
        self.preemptions = 0
        self._hasher = hasher
        self._max_step_tokens = max_step_tokens
        self.max_num_seqs = min(max_num_seqs, max_step_tokens)  # Each running sequence gets a token a step.
        self._orders = count()
        self._free_rows = list(reversed(range(self.max_num_seqs)))
        self._spare_scored = 0

    def add(self, sequence: Sequence) -> None:
        sequence.order = next(self._orders)
        request = sequence.request
        sequence.hashes = self._hasher.unpack(request.names, request.prompt, request.cache_salt)
        sequence.expected_hit = len(self._match(sequence)) * self.block_size
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Ends a sequence. If steps in flight use its blocks, they are freed when the last of those ends."""
        if sequence.row != NO_ROW:
            self._stop_running(sequence)
        elif sequence in self.importing:
            self.importing.remove(sequence)
        else:
            self.waiting.remove(sequence)
        if sequence.num_scheduled == sequence.num_computed:
            self._free(sequence)

    def schedule(self) -> Step:
        """Plans the next step, with at most one in flight. Unless it is empty, `update` must follow its end."""
        assert len(self.in_flight) <= 1
        preemptions = self.preemptions
        # After a step with lookahead, the positions depend on how many tokens it returns.
        if (self.in_flight and self.in_flight[0].step[0].lookahead) or not self._grow_running():
            return ()
        sequences = [sequence for sequence in self.running if sequence.num_scheduled < sequence.max_length - 1]
        spare, self._spare_scored = self._max_step_tokens - len(sequences), MAX_SCORED
        chunks = []
        for sequence in sequences:
            chunks.append(chunk := self._chunk(sequence, spare + 1))
            spare -= chunk.end - chunk.start - 1
        # Admitting right after a preemption would only preempt again.
        while spare and self.preemptions == preemptions and (admitted := self._admit(remote=False)):
            admitted.cached_tokens = min(admitted.cached_tokens, admitted.num_computed)
            self._start_running(admitted)
            sequences.append(admitted)
            chunks.append(chunk := self._chunk(admitted, spare))
            spare -= chunk.end - chunk.start
        if not chunks:
            return ()
        if self._max_step_tokens - spare > len(chunks):
            order = sorted(range(len(chunks)), key=lambda index: chunks[index].end - chunks[index].start > 1)
            chunks, sequences = [chunks[index] for index in order], [sequences[index] for index in order]
        elif self.lookahead and not self.in_flight and all(chunk.decodes for chunk in chunks):
            chunks = self._look_ahead(sequences, self.lookahead(sequences)) or chunks
        self.in_flight.append(ScheduledStep(tuple(chunks), sequences))
        return self.in_flight[-1].step

    def update(self) -> ScheduledStep:
        """Records that the oldest step in flight has run. A sequence that has no row is no longer wanted."""
        scheduled = self.in_flight.popleft()
        for chunk, sequence in zip(*scheduled, strict=True):
            self.computed_tokens += chunk.end - chunk.start
            if sequence.row != NO_ROW:
                self._advance(sequence, chunk.end)
            elif sequence.num_scheduled == chunk.end:
                self._free(sequence)
        return scheduled

    def settle_lookahead(self, sequence: Sequence) -> None:
        """It has taken the tokens of a chunk with lookahead. The room that they did not use is given back."""
        self.computed_tokens += len(sequence.tokens) - 1 - sequence.num_computed
        sequence.num_scheduled = len(sequence.tokens) - 1
        self._advance(sequence, sequence.num_scheduled)
        used = -(-sequence.num_computed // self.block_size)
        self.pool.release(sequence.blocks[used:])
        sequence.blocks = sequence.blocks[:used]

    def backlog(self) -> tuple[int, int]:
        """The prompt tokens that it has yet to compute, and the blocks that the waiting sequences need."""
        tokens = sum(len(sequence.tokens) - 1 - sequence.num_computed for sequence in self.running)
        tokens += sum(len(s.tokens) - s.expected_hit for s in self.waiting if not (s.source or s.leader))
        return tokens, sum(len(s.tokens) // self.block_size + 1 for s in self.waiting)

    def share_in_use(self) -> float:
        """Of its places or its blocks, by the running sequences. An import's wait is the prefill pool's doing."""
        blocks = self.pool.num_pinned - sum(len(s.blocks) - s.num_published for s in self.importing)
        return max(len(self.running) / self.max_num_seqs, blocks / self.pool.num_blocks)

    def reserve_import(self) -> Sequence | None:
        """Takes blocks for the oldest waiting sequence, if another worker is to compute its prompt."""
        if sequence := self._admit(remote=True):
            self.importing.append(sequence)
        return sequence

    def finish_import(self, sequence: Sequence) -> None:
        """The KV of all but its last token has arrived, and can be trusted."""
        self.importing.remove(sequence)
        sequence.source = None
        sequence.num_scheduled = len(sequence.tokens) - 1
        self._advance(sequence, sequence.num_scheduled)
        self._start_running(sequence)

    def abandon_import(self, sequence: Sequence) -> None:
        """Computes the prompt here instead, in other blocks, as a read may still land in the old ones."""
        self.importing.remove(sequence)
        sequence.source = None
        self._requeue(sequence)

    def _start_running(self, sequence: Sequence) -> None:
        sequence.row = self._free_rows.pop()
        insort(self.running, sequence, key=_by_order)

    def _stop_running(self, sequence: Sequence) -> None:
        """Its row is free at once, because a runner takes steps in order."""
        self.running.remove(sequence)
        self._free_rows.append(sequence.row)
        sequence.row = NO_ROW

    def _grow_running(self) -> bool:
        """Gives each running sequence room for its next position, at the expense of the newest sequences.

        False: that must wait for the step in flight, which uses the victims' blocks and may free others.
        """
        size = self.block_size
        for sequence in [s for s in self.running if len(s.blocks) * size <= s.num_scheduled < s.max_length - 1]:
            while sequence.row != NO_ROW:
                if blocks := self.pool.allocate(1):
                    sequence.blocks += (*blocks,)
                    break
                if self.in_flight:
                    return False
                self.preemptions += 1
                self._stop_running(victim := self.running[-1])
                self._requeue(victim)
        return True

    def _look_ahead(self, sequences: list[Sequence], wanted: int) -> list[Chunk] | None:
        """Their chunks again, with room for as many more tokens as the limits and the free blocks allow."""
        left = min(sequence.max_length - len(sequence.tokens) - 1 for sequence in sequences)
        if (ahead := min(wanted, left, self.pool.num_free // len(sequences) * self.block_size)) <= 0:
            return None
        for sequence in sequences:
            blocks = self.pool.allocate(-(-(len(sequence.tokens) + ahead) // self.block_size) - len(sequence.blocks))
            assert blocks is not None
            sequence.blocks += (*blocks,)
        return [s.chunk(s.num_computed, s.num_scheduled, True, lookahead=ahead) for s in sequences]

    def _admit(self, *, remote: bool) -> Sequence | None:
        """Takes the oldest waiting sequence if it is of that kind and the tokens that it has now fit.

        One that waits for a leader is passed over.
        """
        if len(self.running) + len(self.importing) >= self.max_num_seqs:
            return None
        for sequence in self.waiting:
            if sequence.leader and sequence.leader[0].blocks and sequence.leader[0].num_published <= sequence.leader[1]:
                continue
            if remote != (sequence.source is not None):
                return None
            prefix = self._match(sequence)
            if self._find_leader(sequence, len(prefix)):
                continue
            blocks = self.pool.allocate(-(-len(sequence.tokens) // self.block_size) - len(prefix), prefix)
            if blocks is None:
                return None
            sequence.blocks, sequence.leader = tuple(blocks), None
            sequence.num_published = len(prefix)
            sequence.num_computed = sequence.num_scheduled = len(prefix) * self.block_size
            self.waiting.remove(sequence)
            return sequence
        return None

    def _match(self, sequence: Sequence) -> list[int]:
        """The cached blocks that it can use. A position whose logits are wanted must be computed."""
        self._hasher.extend(sequence.hashes, sequence.tokens, sequence.request.cache_salt)
        first_needed = (
            sequence.unscored.start if sequence.unscored and not sequence.source else len(sequence.tokens) - 1
        )
        return self.pool.match(sequence.hashes[: first_needed // self.block_size])

    def _find_leader(self, sequence: Sequence, num_matched: int) -> bool:
        """Looks for a sequence that is about to cache half or more of the blocks that this one lacks.

        This is how the choices of one request, or a burst with one system prompt, share a prefill.
        """
        num_full = (len(sequence.tokens) - 1) // self.block_size
        if num_matched == num_full or sequence.unscored:
            return False
        middle = (num_matched + num_full) // 2
        # An import that ends with its first token caches nothing, so followers must not queue behind each in turn.
        for other in self.running if sequence.leader else chain(self.running, self.importing):
            if other.num_published <= middle < len(other.hashes) and other.hashes[middle] == sequence.hashes[middle]:
                sequence.leader = other, middle
                return True
        return False

    def _chunk(self, sequence: Sequence, budget: int) -> Chunk:
        start, length = sequence.num_scheduled, len(sequence.tokens)
        if start >= length - 1:  # Its last token, or the one that a step in flight will sample.
            sequence.num_scheduled = start + 1
            return sequence.chunk(start, start + 1, True)
        end, scored = min(length, start + budget), range(0)
        if (unscored := sequence.unscored) and start < unscored.stop:
            first = max(unscored.start, start)
            end = min(end, first + max(1, self._spare_scored))
            scored = range(first, min(end, unscored.stop))
            self._spare_scored -= len(scored)
        sequence.num_scheduled = end
        return sequence.chunk(start, end, end == length, scored)

    def _advance(self, sequence: Sequence, num_computed: int) -> None:
        sequence.num_computed = num_computed
        num_full = num_computed // self.block_size
        if num_full > sequence.num_published:
            self._hasher.extend(sequence.hashes, sequence.tokens, sequence.request.cache_salt)
            for index in range(sequence.num_published, num_full):
                self.pool.publish(sequence.blocks[index], sequence.hashes[index])
            sequence.num_published = num_full

    def _requeue(self, sequence: Sequence) -> None:
        self._free(sequence)
        insort(self.waiting, sequence, key=_by_order)

    def _free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks = ()
        sequence.num_computed = sequence.num_scheduled = 0
