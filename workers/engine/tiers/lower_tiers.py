"""The host and the disk as one cache below the device's: what is written down to them, and what they can give back."""

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile

from kvrelay.core.protocol.block_hashes import BlockHash, CacheKey, cache_key
from kvrelay.core.protocol.wire import DEVICE, DISK, HOST, TierStatus
from kvrelay.workers.engine.cache.cache_manager import CacheManager
from kvrelay.workers.engine.cache.prefix_hits import Entry, find_hit, prefix_entries
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.tiers.copies import Copies, Copy
from kvrelay.workers.engine.tiers.disk_tier import DiskTier
from kvrelay.workers.engine.tiers.host_tier import HostTier
from kvrelay.workers.engine.tiers.loads import Loads
from kvrelay.workers.engine.tiers.tier import Traffic

_DISK_BATCH_BYTES = 16 * 2**20
_DISK_BATCHES_IN_A_COPY = 8  # Memory is about this much faster.


@dataclass(frozen=True, slots=True)
class TierSizes:
    """In the pool's blocks."""

    host_blocks: int = 0
    disk_blocks: int = 0
    batch_blocks: int = 1  # In one read or write of the disk.
    on_disk: Mapping[CacheKey, int] = field(default_factory=dict)  # The entries from earlier runs, oldest first.

    def __bool__(self) -> bool:
        return bool(self.host_blocks or self.disk_blocks)

    @property
    def num_slots(self) -> int:
        """Of host memory: the tier's, and then the disk's, for one write and two reads."""
        return self.host_blocks + (3 * self.batch_blocks if self.disk_blocks else 0)


def batch_blocks(block_bytes: int, state_blocks: int) -> int:
    return max(1, state_blocks, _DISK_BATCH_BYTES // block_bytes)


class LowerTiers:
    """The cache manager's `CacheWatcher`. A tier that is off has no blocks."""

    def __init__(self, cache: CacheManager, sizes: TierSizes, block_bytes: int, clock: Callable[[], float]) -> None:
        pool, batch = cache.pool, sizes.batch_blocks
        slots, copy_blocks = range(sizes.host_blocks, sizes.num_slots), _DISK_BATCHES_IN_A_COPY * batch
        host_traffic, disk_traffic = (Traffic(cache.block_size, block_bytes, clock) for _ in range(2))
        self.copies = copies = Copies(clock)
        self.host = host = HostTier(pool, sizes.host_blocks, copy_blocks, copies, host_traffic)
        self.disk = DiskTier(pool, host.slots, sizes.disk_blocks, sizes.on_disk, slots[:batch], copies, disk_traffic)
        self.loads = Loads(pool, host, self.disk, slots[batch:], copy_blocks, copies, clock)
        self._cache = cache
        self._sizes = sizes
        self._in_use = [it for it, size in ((host, sizes.host_blocks), (self.disk, sizes.disk_blocks)) if size]
        # These are written as they become final, and the others only where a prefix can resume. Routers go by group 0.
        self._whole_groups = [group for group, it in enumerate(cache.groups.windows) if not (group and it.size)]
        cache.watcher = self

    def tier_of(self, key: CacheKey) -> int | None:
        """The fastest that has it."""
        if self._cache.pool.find(key) is not None:
            return DEVICE
        if self.host.slots.find(key) is not None:
            return HOST
        return DISK if key in self.disk.sizes else None

    def choose_depth(self, hashes: list[BlockHash], first_block: int, limit: int, token_s: float) -> int:
        """The hit that saves the most time beyond one of `first_block`, at the speeds that were measured."""
        cache, best, best_saving_s = self._cache, first_block, 0.0
        has_disk = self.disk.sizes and not self.loads.is_disk_stalled
        for slowest in (DEVICE, HOST, DISK) if has_disk else (DEVICE, HOST):
            depth = depth_within(cache, hashes, first_block, limit, self._within(slowest))
            if depth <= best:
                continue
            saving_s = (depth - first_block) * cache.block_size * token_s
            saving_s -= self._load_s(prefix_entries(cache.groups, cache.block_size, hashes, depth, first_block))
            if saving_s > best_saving_s or not token_s:
                best, best_saving_s = depth, saving_s
        return best

    def keep(self, entries: list[Entry], *, is_pinned: bool) -> None:
        for tier in self._in_use:
            tier.keep(entries, is_pinned=is_pinned)

    def advanced(self, sequence: Sequence, first_block: int) -> None:
        end = sequence.num_cached_blocks
        self.keep(self._whole(sequence.hashes[first_block:end]), is_pinned=True)
        for point in sequence.blocks.resume_points:
            if first_block < point <= end:
                self.keep(self._to_resume(sequence.hashes, point), is_pinned=False)

    def freeing(self, sequence: Sequence) -> None:
        cache, hashes, end = self._cache, sequence.hashes, sequence.num_cached_blocks
        entries = self._whole(hashes[:end])
        if not cache.is_plain:
            last = find_hit(cache.pool, cache.groups, cache.block_size, hashes, end).depth
            for point in sorted({last, *(point for point in sequence.blocks.resume_points if point <= end)}):
                entries += self._to_resume(hashes, point)
        self.keep(entries, is_pinned=False)

    def shared_depth(self, sequence: Sequence) -> int:
        return sum(1 for _ in takewhile(self._within(DISK), sequence.hashes[: self._cache.deepest_hit(sequence)]))

    def start_copies(self) -> list[Copy]:
        """Call it after any event. Loads come first, as requests wait for them."""
        self.loads.start_copies()
        for tier in self._in_use:
            tier.write()
        copies, self.copies.unsent = self.copies.unsent, []
        return copies

    def end_loads(self) -> None:
        while self.loads.ended:
            if not (load := self.loads.ended.popleft()).is_cancelled:
                load.on_end()

    def tick(self) -> None:
        self.loads.tick()
        self.end_loads()

    def keys(self) -> tuple[Collection[CacheKey], Collection[CacheKey]]:
        return self.host.slots.keys(), self.disk.sizes.keys()

    def status(self) -> tuple[TierStatus | None, TierStatus | None]:
        sizes = self._sizes
        return self.host.status() if sizes.host_blocks else None, self.disk.status() if sizes.disk_blocks else None

    def _within(self, slowest: int) -> Callable[[CacheKey], bool]:
        return lambda key: (tier := self.tier_of(key)) is not None and tier <= slowest

    def _load_s(self, entries: list[Entry]) -> float:
        blocks = dict.fromkeys((None, DEVICE, HOST, DISK), 0)
        for key, _, size in entries:
            blocks[self.tier_of(key)] += size
        return self.host.traffic.load_s(blocks[HOST]) + self.disk.traffic.load_s(blocks[DISK])

    def _whole(self, hashes: list[BlockHash]) -> list[Entry]:
        return [Entry(cache_key(it, group), group, 1) for it in hashes for group in self._whole_groups]

    def _to_resume(self, hashes: list[BlockHash], point: int) -> list[Entry]:
        entries = prefix_entries(self._cache.groups, self._cache.block_size, hashes, point)
        return [entry for entry in entries if entry.group not in self._whole_groups]


class _Presence:
    """A `Lookup` that knows only whether an entry is there."""

    def __init__(self, has: Callable[[CacheKey], bool], known: set[BlockHash]) -> None:
        self._has = has
        self._known = known

    def find(self, key: CacheKey) -> int | None:
        return 0 if (key if isinstance(key, bytes) else key[0]) in self._known or self._has(key) else None

    def match(self, keys: Iterable[CacheKey]) -> list[int]:
        return [0 for _ in takewhile(lambda key: self.find(key) is not None, keys)]


def depth_within(
    cache: CacheManager, hashes: list[BlockHash], first_block: int, limit: int, has: Callable[[CacheKey], bool]
) -> int:
    """The longest hit among the entries that `has` accepts, for a reader that can resume at `first_block` already."""
    if cache.is_plain:
        return first_block + sum(1 for _ in takewhile(has, hashes[first_block:limit]))
    lookup = _Presence(has, set(hashes[:first_block]))
    return find_hit(lookup, cache.groups, cache.block_size, hashes, limit).depth
