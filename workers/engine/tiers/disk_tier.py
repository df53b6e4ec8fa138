"""The disk tier's books: which entries have files, and which make room for the next.

An entry is written as soon as the disk has time, since the tier is to outlive the worker. A prefix is written from its
head on, so a disk that falls behind still keeps prefixes that can be used.
"""

from collections import OrderedDict, deque
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

from kvrelay.core.protocol.block_hashes import CacheKey
from kvrelay.core.protocol.wire import DISK, TierStatus
from kvrelay.workers.engine.cache.block_pool import BlockPool
from kvrelay.workers.engine.cache.prefix_hits import Entry
from kvrelay.workers.engine.tiers.copies import Copies, File, ToDisk, ToHost
from kvrelay.workers.engine.tiers.tier import FEWEST_BLOCKS, Backlog, Source, Traffic

_MOST_UNORDERED = 64
_EPOCH_SHARE = 1 / 4  # Of the tier. While so much is written, an entry that is used has its file's time set once.


class _Write(NamedTuple):
    file: File
    source: Source | None  # None: its slots are the host tier's, and are held.


class DiskTier:
    def __init__(
        self,
        pool: BlockPool,
        host: BlockPool,
        num_blocks: int,
        found: Mapping[CacheKey, int],
        write_slots: range,
        copies: Copies,
        traffic: Traffic,
    ) -> None:
        """`found` has the size of each entry that is on the disk already, oldest first."""
        self.sizes = OrderedDict(found)  # Least recently used first.
        self.traffic = traffic
        self._pool = pool
        self._host = host
        self._num_blocks = num_blocks
        self._num_used = sum(found.values())
        self._write_slots = write_slots
        self._copies = copies
        self._backlog = Backlog()
        # Prefixes that were released before all was written. They are touched again, or their heads would go first.
        self._unordered: deque[list[Entry]] = deque(maxlen=_MOST_UNORDERED)
        self._dropped: list[File] = []  # The next write deletes them.
        self._touched: dict[CacheKey, None] = {}  # And it sets these files' times.
        self._this_epoch: set[CacheKey] = set()  # Those that were written or touched in it.
        self._epoch_blocks = 0
        self._is_writing = False

    def keep(self, entries: list[Entry], *, is_pinned: bool) -> None:
        """`entries` run from a prefix's head on."""
        backlog = self._backlog
        self._touch(entries)
        # A prefix that is longer than the tier would push its own head out.
        for key, _, size in entries[: self._num_blocks]:
            if key not in self.sizes:
                backlog.add(key, size)
        while backlog.num_blocks > 2 * (self._pool.num_blocks + self._host.num_blocks):  # These have left memory.
            backlog.pop()
        backlog.is_urgent |= not is_pinned
        if backlog and not is_pinned:
            self._unordered.append(entries)

    def drop(self, key: CacheKey) -> None:
        if (size := self.sizes.pop(key, None)) is not None:
            self._num_used -= size
            self._dropped.append(File.of(key, []))
            self._pool.changes.record(key, DISK, stored=False)

    def write(self) -> None:
        backlog = self._backlog
        while self._unordered and not (self._is_writing or backlog.is_urgent):
            self._touch(self._unordered.popleft())
        if self._is_writing or not (self._touched or backlog.num_blocks >= (1 if backlog.is_urgent else FEWEST_BLOCKS)):
            return
        batch, room = list[_Write](), self._write_slots[: self._num_blocks]
        while backlog and (backlog.first()[1] <= len(room) or not batch):
            key, size = backlog.pop()
            if key in self.sizes or size > len(room):
                continue
            if (slot := self._host.find(key)) is not None and self._host.num_blocks > 2 * len(self._write_slots):
                self._host.retain((slot,))
                batch.append(_Write(File.of(key, list(self._host.whole(slot))), None))
            elif source := Source.find(self._pool, key):
                batch.append(_Write(File.of(key, list(room[:size])), source))
            else:
                continue
            room = room[size:]
        backlog.is_urgent &= bool(backlog)
        self._is_writing = bool(batch or self._touched)
        if blocks := [block for _, source in batch if source for block in source.blocks]:
            slots = [slot for file, source in batch if source for slot in file.slots]
            self._copies.start(ToHost(self._copies.new_id(), blocks, slots), partial(self._write_files, batch))
        elif self._is_writing:
            self._write_files(batch)

    def status(self) -> TierStatus:
        return self.traffic.status(self._num_blocks, self._num_used)

    def _touch(self, entries: list[Entry]) -> None:
        for key, _, _ in reversed(entries):
            if key in self.sizes:
                self.sizes.move_to_end(key)
                if key not in self._this_epoch:
                    self._this_epoch.add(key)
                    self._touched[key] = None

    def _write_files(self, batch: list[_Write], *_: object) -> None:
        intact = [write for write in batch if write.source is None or write.source.is_intact(self._pool)]
        self.traffic.add_store([], len(batch) - len(intact), 0.0)
        self._drop_oldest(self._num_used + sum(len(file.slots) for file, _ in intact) - self._num_blocks)
        touched = [File.of(key, []) for key in self._touched]
        copy = ToDisk(self._copies.new_id(), [file for file, _ in intact], self._dropped, touched)
        self._dropped, self._touched = [], {}
        self._copies.start(copy, partial(self._written, intact))

    def _written(self, batch: list[_Write], failed: set[int], seconds: float) -> None:
        self._is_writing, sizes = False, []
        # The file system may be full. Older entries then make room for later ones, as they do at the bound.
        self._drop_oldest(sum(len(batch[index].file.slots) for index in failed))
        for index, (file, source) in enumerate(batch):
            if source is None:
                self._host.release(file.slots[:1])
            if index in failed:
                self._dropped.append(File.of(file.key, []))  # Another rank may have written its share.
            else:
                self.sizes[file.key] = len(file.slots)
                self._pool.changes.record(file.key, DISK, stored=True)
                self._this_epoch.add(file.key)
                sizes.append(len(file.slots))
        self._num_used += sum(sizes)
        self._epoch_blocks += sum(sizes)
        if self._epoch_blocks > _EPOCH_SHARE * self._num_blocks:
            self._this_epoch, self._epoch_blocks = set(), 0
        self.traffic.add_store(sizes, len(failed), seconds)

    def _drop_oldest(self, num_blocks: int) -> None:
        goal = max(0, self._num_used - num_blocks)
        while self._num_used > goal:
            self.drop(next(iter(self.sizes)))
