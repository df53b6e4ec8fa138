"""The host tier's books: a second prefix cache, whose blocks are slots of host memory.

An entry is written while the tier has empty slots, or once the device's eviction draws near it. So a tier that is
smaller than the device's pool holds mostly what the device has lost, and not a second copy of what it has.
"""

from functools import partial

from kvrelay.core.protocol.block_hashes import CacheKey
from kvrelay.core.protocol.wire import HOST, TierStatus
from kvrelay.workers.engine.cache.block_pool import BlockPool
from kvrelay.workers.engine.cache.prefix_hits import Entry
from kvrelay.workers.engine.tiers.copies import Copies, ToHost
from kvrelay.workers.engine.tiers.tier import FEWEST_BLOCKS, Backlog, Source, Traffic

_LEAD_SHARE = 1 / 4  # Of the tier: this many of the device's next evictions are written already.


class HostTier:
    def __init__(self, pool: BlockPool, num_slots: int, batch_blocks: int, copies: Copies, traffic: Traffic) -> None:
        self.slots = BlockPool(num_slots, pool.changes, HOST)
        self.traffic = traffic
        self._pool = pool
        self._batch_blocks = batch_blocks
        self._copies = copies
        self._backlog = Backlog()  # In about the order in which the device will evict them.
        self._is_writing = False

    def keep(self, entries: list[Entry], *, is_pinned: bool) -> None:
        """`entries` run from a prefix's head on. Once it is released, its tail is to be evicted first here too."""
        for key, _, size in entries if is_pinned else reversed(entries):
            self._backlog.add(key, size, as_newest=True)
        self._backlog.is_urgent |= not is_pinned

    def write(self) -> None:
        backlog, slots = self._backlog, self.slots
        safe_blocks = max(0, self._pool.num_free - int(_LEAD_SHARE * slots.num_blocks))
        num_due = backlog.num_blocks - (0 if slots.num_empty else safe_blocks)
        if self._is_writing or num_due < (1 if backlog.is_urgent else FEWEST_BLOCKS):
            return
        batch, num_blocks = [], 0
        while backlog and (slots.num_empty or backlog.num_blocks > safe_blocks):
            if num_blocks >= min(self._batch_blocks, slots.num_blocks / 2):
                break
            key, size = backlog.pop()
            if (slot := slots.find(key)) is not None:
                slots.touch(slot)
            elif (source := Source.find(self._pool, key)) and (fresh := slots.allocate(size)):
                batch.append((key, source, slots.bundle(fresh) if size > 1 else (*fresh,)))
                num_blocks += size
        else:
            backlog.is_urgent = False
        if batch:
            self._is_writing = True
            blocks = [block for _, source, _ in batch for block in source.blocks]
            copy = ToHost(self._copies.new_id(), blocks, [slot for _, _, targets in batch for slot in targets])
            self._copies.start(copy, partial(self._written, batch))

    def status(self) -> TierStatus:
        return self.traffic.status(self.slots.num_blocks, self.slots.num_blocks - self.slots.num_empty)

    def _written(self, batch: list[tuple[CacheKey, Source, tuple[int, ...]]], _: set[int], seconds: float) -> None:
        self._is_writing, sizes = False, []
        for key, source, targets in batch:
            if source.is_intact(self._pool):
                self.slots.cache_full_block(targets[0], key)
                sizes.append(len(targets))
            self.slots.release(targets[:1])
        self.traffic.add_store(sizes, len(batch) - len(sizes), seconds)
