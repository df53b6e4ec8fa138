"""Admission and preemption: decides which sequences get KV blocks and a row in the batch.

The lowest `ServiceKey` is served first, and the highest is preempted first. A sequence that fits may pass one of its
class that does not, until that one has waited `patience_s`. From then on, blocks are kept free for it.
"""

from collections import deque
from collections.abc import Callable, Sized
from itertools import chain, count, filterfalse
from math import inf
from typing import Protocol

from msgspec.structs import replace

from kvrelay.core.protocol.block_hashes import BlockHasher
from kvrelay.workers.engine.cache.cache_manager import CacheManager
from kvrelay.workers.engine.cache.prefix_hits import Hit
from kvrelay.workers.engine.scheduling.adapter_slots import AdapterSlots
from kvrelay.workers.engine.scheduling.queues import Queues, by_key
from kvrelay.workers.engine.sequence import AGED, ISOLATED, MOST_FETCHES, NO_ROW, Sequence

# These bound a step's work on a long queue: how many sequences are skipped as too large, and how many fail to fit.
_MAX_PASSED = 256
_MAX_TRIED = 16
_LENT_SHARE = 1 / 16  # Of the pool: what may pass an overdue sequence that has to wait for better keys anyway.
_PASSING_LEAD = 4  # In sizes of a waiting sequence: how far ahead of its share another flow may get by passing it.
_HEADROOM_TOKENS = 128  # Kept free for each running sequence to grow by.
_HEADROOM_SHARE = 1 / 64  # Of the pool: the most headroom for all of them together.


class Fetcher(Protocol):
    """Brings blocks into the prefix cache from the host, the disk or a peer."""

    def begin(self, sequence: Sequence, first_block: int) -> bool:
        """If a hit of that depth can be lengthened, takes the sequence's blocks. End with `Admission.end_fetch`."""

    def cancel(self, sequence: Sequence) -> list[int]:
        """Returns its blocks that may still be written to."""

    def reclaim(self) -> bool:
        """Takes back the blocks of one prefix that a peer is pulling. False if there is none."""

    def frees_soon(self) -> bool:
        """Whether it keeps blocks for streams that were handed over, which their next workers are pulling."""


class Admission:
    def __init__(
        self, cache: CacheManager, hasher: BlockHasher, queues: Queues, in_flight: Sized, adapters: AdapterSlots
    ) -> None:
        self.preemptions = 0
        self.preempted: deque[Sequence] = deque()  # For the engine, which ends their hand-offs.
        self.awaits_steps = False  # A preemption is due, and must wait until no step is in flight.
        self.awaits_blocks = False  # Some sequence has no room for its next token, and skips the step.
        self.isolated: Sequence | None = None  # If set, no other sequence is admitted.
        self.releasing: list[int] = []  # Blocks of preempted imports and fetches, which are still written to.
        self.fetcher: Fetcher | None = None
        self._cache = cache
        self._pool = cache.pool
        self._hasher = hasher
        self._block_size = hasher.block_size
        self._queues = queues
        self._in_flight = in_flight
        self._adapters = adapters
        self._serials = count()

    def add(self, sequence: Sequence) -> None:
        sequence.queued_at = next(self._serials)
        sequence.key = sequence.key._replace(serial=sequence.queued_at)
        sequence.hashes = self._hasher.unpack(sequence.request)
        depth = min(sequence.plan.tokens // self._block_size, self._cache.deepest_hit(sequence))
        sequence.expected_hit = max(depth, self._cache.match(sequence).depth) * self._block_size
        self._queues.add(sequence)

    def note_released(self) -> None:
        """Drops the `releasing` blocks that are free by now. Call it when a read or a copy has ended."""
        if self.releasing:
            self.releasing = [block for block in self.releasing if self._pool.holders(block)]

    def resume(self) -> None:
        """Gives rows to the suspended sequences with the best keys."""
        queues, index = self._queues, 0
        while index < len(queues.suspended):
            sequence = queues.suspended[index]
            if not queues.free_rows and queues.running[-1].key < sequence.key:
                return
            if sequence.num_scheduled > sequence.num_computed:  # Its next token will be sampled into its old row.
                index += 1
            else:
                self._run(sequence)

    def grow(self, sequences: list[Sequence]) -> None:
        """Gives each room for a chunk, preempting if need be. One that gets none skips the step, or was the victim."""
        promised, self.awaits_blocks = 0, False
        for sequence in sequences:
            end = max(sequence.num_scheduled + 1, sequence.whole_until)
            while sequence.row != NO_ROW:
                if self._cache.grow(sequence, end):
                    break
                if self.fetcher and self.fetcher.reclaim():
                    continue
                if self.fetcher and self.fetcher.frees_soon():
                    self.awaits_blocks = True
                    break
                if self._in_flight:  # No preemption yet: that step uses the victim's blocks, and may free others.
                    self.awaits_steps = True
                    return
                needed = self._cache.num_needed(sequence, end)
                if promised + needed <= self._pool.num_free + len(self.releasing):
                    promised, self.awaits_blocks = promised + needed, True
                    break
                self.preempt(self._queues.worst_holder())

    def admit(self, queue: list[Sequence], now: float, has_budget: Callable[[Sequence], bool]) -> list[Sequence]:
        """Admits sequences from `waiting` or `waiting_imports`, with blocks for the tokens that they have now.

        One that can fetch a longer prefix does that first, and is not among those returned.
        """
        queues, admitted = self._queues, list[Sequence]()
        other = queues.waiting_imports if queue is queues.waiting else queues.waiting
        first_other = next(filterfalse(self._is_held, other), None)
        first_misfit, too_many = None, inf  # A later sequence that lacks `too_many` blocks cannot fit either.
        index = passed = tried = 0
        while index < len(queue) and passed < _MAX_PASSED and tried < _MAX_TRIED and not self.awaits_steps:
            sequence, index = queue[index], index + 1
            if sequence.num_lacking >= too_many:
                passed += 1
                continue
            if self._is_held(sequence):
                continue
            if self.isolated not in (None, sequence) or not (queues.has_place(sequence) and has_budget(sequence)):
                break
            if sequence.request.adapter and not self._free_slot(sequence, now):
                continue
            hit = self._cache.match(sequence)
            if self._find_prefix_owner(sequence, hit.depth):
                continue
            needed = sequence.num_lacking + self._pool.num_unpinned(hit.blocks)
            ahead = [it for it in (first_other, first_misfit) if it and it.key < sequence.key]
            left = min((self._left_by(it, sequence, now) for it in ahead), default=inf)
            # An import, or one that passes another, would be preempted next. So it leaves the others room to grow.
            headroom = self._headroom(sequence) if sequence.source or ahead else 0
            if needed <= left and self._allocate(sequence, hit, needed + headroom, now):
                if not sequence.is_fetching:
                    admitted.append(sequence)
                index -= 1
            else:
                first_misfit, too_many, tried = first_misfit or sequence, min(too_many, needed, left + 1), tried + 1
        return admitted

    def preempt(self, victim: Sequence) -> None:
        self.preemptions += 1
        if self.fetcher and victim.is_fetching:
            unread = self.fetcher.cancel(victim)
            self.end_fetch(victim)
        else:
            unread = self._cache.import_targets(victim) if victim.source else []
            self.preempted.append(victim)
            self.requeue(victim)
        self.releasing += filter(self._pool.holders, unread)

    def requeue(self, sequence: Sequence) -> None:
        """Frees its blocks and makes it wait again. Its tokens will then be computed on this worker."""
        self._cache.free(sequence)
        sequence.source, sequence.queued_at, sequence.num_lacking = None, next(self._serials), 0
        sequence.fetches_left, sequence.may_load, sequence.plan = MOST_FETCHES, True, replace(sequence.plan, donor=None)
        self._queues.move(sequence, self._queues.waiting)

    def end_fetch(self, sequence: Sequence) -> None:
        """It waits again in its old place. What has arrived is now its hit, and the last to be evicted."""
        self._cache.free(sequence)
        sequence.num_lacking = 0
        self._queues.move(sequence, self._queues.waiting_imports if sequence.source else self._queues.waiting)

    def _run(self, sequence: Sequence) -> None:
        queues = self._queues
        if not queues.free_rows:
            queues.move(queues.running[-1], queues.suspended)
        queues.move(sequence, queues.running)

    def _free_slot(self, sequence: Sequence, now: float) -> bool:
        """Whether its adapter can have a slot. The sequences that are in its way are preempted."""
        if (victims := self._adapters.request(sequence, now)) is None:
            return False
        if victims and self._in_flight:
            self.awaits_steps = True
            return False
        for victim in victims:
            self.preempt(victim)
        return True

    def _headroom(self, sequence: Sequence) -> int:
        size, total = self._block_size, self._pool.num_blocks
        wanted = len(self._queues.running) * -(-_HEADROOM_TOKENS // size)
        return min(wanted, int(_HEADROOM_SHARE * total), total - self._cache.most_blocks(len(sequence.tokens)))

    def _left_by(self, first: Sequence, later: Sequence, now: float) -> float:
        """The most blocks that `later` may take while `first` still waits."""
        pool, prefix = self._pool, self._cache.match(first).blocks
        needed = first.num_lacking + pool.num_unpinned(prefix) + (self._headroom(first) if first.source else 0)
        if (spare := pool.num_free - needed) >= 0:
            return spare
        if (flow := first.flow) != later.flow:
            is_close = later.key.share <= first.key.share + _PASSING_LEAD * len(first.tokens) / flow.weight
            if first.key.priority < later.key.priority or not is_close:
                return 0
        if not first.num_output and now - first.key.arrival < self._queues.patience_s:
            return inf
        behind = list(self._queues.holders_behind(first))
        if spare + sum(it.blocks.count for it in behind) >= 0:
            return 0
        return _LENT_SHARE * pool.num_blocks - sum(it.blocks.count for it in behind if it.admitted_at > first.queued_at)

    def _allocate(self, sequence: Sequence, hit: Hit, needed: int, now: float) -> bool:
        if (short := needed - self._pool.num_free - len(self.releasing)) > 0:
            if not (victims := self._choose_victims(sequence, set(hit.blocks), short, now)):
                return False
            if self._in_flight:
                self.awaits_steps = True
                return False
            for victim in victims:
                self.preempt(victim)
        fetcher = None if sequence is self.isolated else self.fetcher
        fetches = fetcher is not None and fetcher.begin(sequence, hit.depth)
        if not (fetches or self._cache.allocate(sequence, hit)):
            return False
        if sequence.request.adapter:
            self._adapters.take(sequence, now)
        sequence.admitted_at, sequence.stalled_at = next(self._serials), inf
        sequence.prefix_owner, sequence.has_waited = None, False
        if fetches or sequence.source:
            self._queues.move(sequence, self._queues.importing)
        else:
            sequence.cached_tokens = min(sequence.cached_tokens, sequence.num_computed)
            self._run(sequence)
        return True

    def _choose_victims(self, sequence: Sequence, prefix: set[int], short: int, now: float) -> list[Sequence]:
        """The sequences with worse keys to preempt so that it fits. Empty if they hold too few blocks."""
        behind = sorted(self._queues.holders_behind(sequence), key=by_key, reverse=True)
        at_once = [
            it for it in behind if it.admitted_at < sequence.queued_at or it.key.priority > sequence.key.priority
        ]
        # One that waiting has raised takes the room that comes free first, as those that it passes are more urgent.
        if sequence.key.share != AGED and (victims := self._enough(at_once, prefix, short)):
            return victims
        if sequence is self.isolated:  # No other sequence runs, so none would ever leave.
            return behind
        # Those that passed it get some time to finish. Otherwise a full worker would compute most of them twice.
        victims = self._enough(behind, prefix, short)
        sequence.stalled_at = min(sequence.stalled_at, now) if victims else inf
        return victims if now - sequence.stalled_at >= self._queues.patience_s else []

    def _enough(self, candidates: list[Sequence], prefix: set[int], short: int) -> list[Sequence]:
        if sum(it.blocks.count for it in candidates) < short:
            return []
        for index, victim in enumerate(candidates):
            if (short := short - self._cache.num_freed_by(victim, prefix)) <= 0:
                return candidates[: index + 1]
        return []

    def _is_held(self, sequence: Sequence) -> bool:
        """Whether it waits for its grammar matcher, or for its prefix owner to cache their shared blocks."""
        if sequence.prefix_owner is None:
            return not sequence.limit
        prefix_owner, block = sequence.prefix_owner
        return prefix_owner.num_cached_blocks <= block and (
            prefix_owner.row != NO_ROW or prefix_owner.queue is self._queues.importing
        )

    def _find_prefix_owner(self, sequence: Sequence, num_matched: int) -> bool:
        """Looks for a sequence that is about to cache half or more of the blocks that this one lacks.

        This is how the choices of one request, or a burst with one system prompt, share a prefill.
        """
        queues, num_full = self._queues, (len(sequence.tokens) - 1) // self._block_size
        if num_matched == num_full or sequence.unscored or sequence.key.priority == ISOLATED:
            return False
        middle = (num_matched + num_full) // 2
        # An import that ends at its first token caches nothing. So a sequence that has waited once skips the imports.
        for other in queues.running if sequence.has_waited else chain(queues.running, queues.importing):
            if middle >= len(other.hashes) or other.hashes[middle] != sequence.hashes[middle]:
                continue
            # A later choice, a lower class or a tenant that has had more may be served last, so do not wait for it.
            is_later = other.key.choice > sequence.key.choice or other.key.priority > sequence.key.priority
            is_later |= other.key > sequence.key and other.flow.tenant != sequence.flow.tenant
            if not is_later and (depth := self._cache.wait_for(other, sequence, middle + 1)):
                sequence.prefix_owner, sequence.num_lacking = (other, depth - 1), 0
                sequence.has_waited |= not other.is_fetching
                queues.recount(sequence)
                return True
        return False
