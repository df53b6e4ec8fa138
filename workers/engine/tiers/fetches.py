"""Fetches a longer prefix for a sequence that is about to be admitted: from the host and the disk, then from a peer.

A fetch only fills the prefix cache. The sequence then queues again in its old place, and is admitted as any other is.
So a fetch that fails, in whole or in part, leaves just a shorter hit.
"""

import logging
from collections.abc import Callable
from copy import copy
from dataclasses import dataclass, field
from functools import partial
from math import inf

from msgspec.structs import replace

from kvrelay.core.protocol import wire
from kvrelay.core.protocol.block_hashes import CacheKey
from kvrelay.kvtransfer.handoff import NO_BLOCK
from kvrelay.kvtransfer.importer import Failed, FirstTokenArrived, Imported, Importer, Targets
from kvrelay.workers.engine.cache.prefix_hits import Entry, find_hit, prefix_entries
from kvrelay.workers.engine.held_blocks import HeldBlocks
from kvrelay.workers.engine.meter import Meter
from kvrelay.workers.engine.scheduling.scheduler import Scheduler
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.tiers.donor import Donor
from kvrelay.workers.engine.tiers.loads import Load
from kvrelay.workers.engine.tiers.lower_tiers import LowerTiers
from kvrelay.workers.engine.tiers.reservation import reserve

logger = logging.getLogger(__name__)

_PATIENCE_S = 2.0  # A fetch is given up once it has taken this long, and longer than computing would have.


@dataclass(slots=True)
class _Fetch:
    sequence: Sequence
    first_block: int  # The depth of its hit so far.
    depth: int  # What that should come to.
    began_at: float  # For a pull, this becomes the time of its offer.
    deadline: float = inf
    targets: dict[CacheKey, tuple[int, ...]] = field(default_factory=dict)
    load: Load | None = None  # None: it is a pull.
    on_disk: list[int] = field(default_factory=list)  # The blocks of tokens that a load takes from the disk.


class Fetches:
    """The scheduler's `Fetcher`."""

    def __init__(
        self,
        scheduler: Scheduler,
        tiers: LowerTiers | None,
        importer: Importer,
        donor: Donor,
        block_bytes: int,
        clock: Callable[[], float],
    ) -> None:
        self.reclaim, self.frees_soon = donor.reclaim, donor.is_awaited
        self._scheduler = scheduler
        self._cache = scheduler.cache
        self._pool = scheduler.pool
        self._tiers = tiers
        self._importer = importer
        self._block_bytes = block_bytes
        self._clock = clock
        self._open: dict[wire.RequestKey, _Fetch] = {}
        self._pulls = wire.Transfers()
        self._near, self._far = Meter(clock), Meter(clock)  # Of pulled tokens.
        self._pulled_until = 0.0
        scheduler.use_fetcher(self)

    def begin(self, sequence: Sequence, first_block: int) -> bool:
        key, token_s = sequence.request.key, sequence.plan.token_s
        if not ((self._tiers or sequence.plan.donor) and sequence.fetches_left) or key in self._open:
            return False
        if (fetch := self._begin_load(sequence, first_block) or self._begin_pull(sequence, first_block)) is None:
            return False
        sequence.fetches_left -= 1
        sequence.num_cached_blocks, self._open[key] = first_block, fetch
        # Those that are open share the same links, and would share the device if they were computed.
        tokens = sum(it.depth - it.first_block for it in self._open.values()) * self._cache.block_size
        fetch.deadline = fetch.began_at + (max(_PATIENCE_S, tokens * token_s) if token_s else inf)
        return True

    def cancel(self, sequence: Sequence) -> list[int]:
        fetch = self._open.pop(sequence.request.key)
        if fetch.load:
            fetch.load.is_cancelled = True
        else:
            self._importer.cancel(sequence.request.key)
        return [block for key, blocks in fetch.targets.items() if self._pool.find(key) != blocks[0] for block in blocks]

    def follow_pull(self, event: FirstTokenArrived | Imported | Failed) -> bool:
        """False if the event is a hand-off's."""
        if (fetch := self._open.get(event.key)) is None or fetch.load:
            return False
        if isinstance(event, Imported):
            for key, blocks in fetch.targets.items():
                if event.unfilled.isdisjoint(blocks):
                    self._pool.cache_full_block(blocks[0], key)
            self._pulls.done += 1
            self._pulls.bytes += event.num_read * self._block_bytes
            self._pulls.seconds += self._measure_pull(fetch, event.num_read * self._cache.block_size)
        else:
            reason = event.reason if isinstance(event, Failed) else "its holder sent a token"
            logger.info("A pull failed, so its prefix is computed: %s", reason, extra={"request_id": event.key[0]})
            self._pulls.failed += 1
        self._end(fetch)
        return True

    def tick(self) -> None:
        if self._tiers:
            self._tiers.tick()
        for fetch in [fetch for fetch in self._open.values() if self._clock() > fetch.deadline]:
            self._pulls.failed += not fetch.load
            if fetch.targets and not fetch.load:  # It had its offer, so the link is slow.
                num_arrived = self._importer.num_arrived(fetch.sequence.request.key)
                self._measure_pull(fetch, num_arrived * self._cache.block_size)
            self._end(fetch)

    def status(self) -> wire.PullStatus:
        return wire.PullStatus(copy(self._pulls), self._near.sample(), self._far.sample())

    def _begin_load(self, sequence: Sequence, first_block: int) -> _Fetch | None:
        tiers, hashes, limit = self._tiers, sequence.hashes, self._cache.deepest_hit(sequence)
        if tiers is None or not sequence.may_load or first_block == limit:
            return None
        depth = tiers.choose_depth(hashes, first_block, limit, sequence.plan.token_s)
        fetch = _Fetch(sequence, first_block, depth, self._clock())
        if depth == first_block or not self._hold(fetch, depth):
            return None
        # Where the device has the first group's block, the other groups' entries are what makes it a hit.
        needs_disk = any(tiers.tier_of(key) == wire.DISK for key in fetch.targets)
        from_disk = (wire.DISK, wire.DEVICE, None) if needs_disk and not self._cache.is_plain else (wire.DISK,)
        fetch.on_disk = [at for at in range(first_block, depth) if tiers.tier_of(hashes[at]) in from_disk]
        fetch.load = tiers.loads.add(fetch.targets, partial(self._end, fetch))
        return fetch

    def _begin_pull(self, sequence: Sequence, first_block: int) -> _Fetch | None:
        plan, limit = sequence.plan, self._cache.deepest_hit(sequence)
        fetch = _Fetch(sequence, first_block, min(limit, plan.tokens // self._cache.block_size), self._clock())
        if plan.donor is None or fetch.depth <= first_block or not self._hold(fetch, first_block):
            return None
        order = wire.Pull(sequence.request.key, b"".join(sequence.hashes[:limit]), first_block, plan.token_s)
        self._importer.pull(plan.donor, order, partial(self._take_offer, fetch))
        return fetch

    def _take_offer(self, fetch: _Fetch, depth: int) -> Targets | None:
        sequence = fetch.sequence
        if not fetch.first_block < depth <= self._cache.deepest_hit(sequence):
            return None
        self._pool.release(sequence.blocks.reserved)
        if not self._hold(fetch, depth):
            has_old_blocks = self._hold(fetch, fetch.first_block)
            assert has_old_blocks
            return None
        fetch.depth, fetch.began_at = depth, self._clock()
        blocks, groups = list[int](), list[int]()
        for key, group, size in self._entries(sequence, depth, fetch.first_block):
            blocks += fetch.targets.get(key) or [NO_BLOCK] * size
            groups += [group] * size
        return blocks, groups

    def _hold(self, fetch: _Fetch, depth: int) -> bool:
        """Gives the sequence the entries of a hit of that depth, with new blocks for those that the device lacks.

        It also gets the other blocks that it will need, so that no other sequence takes its room meanwhile.
        """
        reservation = reserve(self._pool, self._entries(fetch.sequence, depth), fetch.sequence.num_lacking)
        if reservation is None or not reservation.held:
            return False
        fetch.targets = reservation.targets
        fetch.sequence.blocks = HeldBlocks(count=reservation.count, num_hit=reservation.num_hit)
        fetch.sequence.blocks.reserved = reservation.held
        return True

    def _end(self, fetch: _Fetch) -> None:
        sequence, size = fetch.sequence, self._cache.block_size
        self.cancel(sequence)
        depth = max(fetch.first_block, min(fetch.depth, self._hit(sequence)))
        tokens, from_disk = (depth - fetch.first_block) * size, sum(at < depth for at in fetch.on_disk) * size
        if sequence.started_at is None:  # Later, it only gets back what a preemption took.
            gained = wire.Fetched(tokens - from_disk, from_disk) if fetch.load else wire.Fetched(peer=tokens)
            sequence.fetched = sequence.fetched.within(fetch.first_block * size) + gained
        if not fetch.load:
            sequence.plan = replace(sequence.plan, donor=None)
        elif depth < fetch.depth:
            sequence.may_load = False
        if not sequence.plan.donor:
            sequence.expected_hit = depth * size
        if self._tiers and not fetch.load:
            self._tiers.keep(self._entries(sequence, depth, fetch.first_block), is_pinned=True)
        self._scheduler.end_fetch(sequence)

    def _measure_pull(self, fetch: _Fetch, tokens: int) -> float:
        """Returns its seconds. Pulls that overlap share the link, so each is charged the time since the last ended."""
        now = self._clock()
        seconds, self._pulled_until = now - max(fetch.began_at, self._pulled_until), now
        (self._near if fetch.sequence.plan.is_near else self._far).add(tokens, seconds)
        return seconds

    def _hit(self, sequence: Sequence) -> int:
        cache = self._cache
        return find_hit(self._pool, cache.groups, cache.block_size, sequence.hashes, cache.deepest_hit(sequence)).depth

    def _entries(self, sequence: Sequence, depth: int, first_block: int = 0) -> list[Entry]:
        return prefix_entries(self._cache.groups, self._cache.block_size, sequence.hashes, depth, first_block)
