"""Loads entries from the host and the disk into the device's prefix cache, a batch at a time.

The disk reads one batch while the one before it goes on to the device.
"""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from math import inf
from typing import NamedTuple

from kvrelay.core.protocol.block_hashes import CacheKey
from kvrelay.workers.engine.cache.block_pool import BlockPool
from kvrelay.workers.engine.tiers.copies import Copies, File, FromDisk, ToDevice
from kvrelay.workers.engine.tiers.disk_tier import DiskTier
from kvrelay.workers.engine.tiers.host_tier import HostTier

STALL_S = 1.0  # A disk whose read takes longer counts as absent until that read ends.


@dataclass(slots=True, eq=False)
class Load:
    """Its owner holds the target blocks until it ends or is cancelled."""

    on_end: Callable[[], None]  # Called once each entry is in the prefix cache, or has turned out to be a miss.
    num_left: int
    is_cancelled: bool = False


class _Part(NamedTuple):
    load: Load
    key: CacheKey
    blocks: tuple[int, ...]
    slots: tuple[int, ...] = ()  # Where it is in host memory.
    is_from_disk: bool = False


class Loads:
    def __init__(
        self,
        pool: BlockPool,
        host: HostTier,
        disk: DiskTier,
        read_slots: range,
        batch_blocks: int,
        copies: Copies,
        clock: Callable[[], float],
    ) -> None:
        self.ended: deque[Load] = deque()  # Their owners have yet to be told.
        self._pool = pool
        self._host = host
        self._disk = disk
        self._free_slots = list(reversed(read_slots))
        self._read_blocks = len(read_slots) // 2
        self._batch_blocks = batch_blocks
        self._copies = copies
        self._clock = clock
        self._on_disk: deque[_Part] = deque()
        self._in_memory: deque[_Part] = deque()
        self._reading: list[_Part] = []  # Those of the open read that have not been given up.
        self._read_began_at = inf
        self._is_copying = False

    @property
    def is_disk_stalled(self) -> bool:
        return self._clock() - self._read_began_at > STALL_S

    def add(self, targets: Mapping[CacheKey, tuple[int, ...]], on_end: Callable[[], None]) -> Load:
        load, slots = Load(on_end, len(targets)), self._host.slots
        for key, blocks in targets.items():
            if (slot := slots.find(key)) is None:
                self._on_disk.append(_Part(load, key, blocks, is_from_disk=True))
            else:
                slots.retain((slot,))
                self._in_memory.append(_Part(load, key, blocks, slots.whole(slot)))
        return load

    def start_copies(self) -> None:
        if self._in_memory and not self._is_copying:
            self._copy()
        if self._on_disk and self._read_began_at == inf:
            self._read()

    def tick(self) -> None:
        if self.is_disk_stalled:
            for part in (*self._reading, *self._on_disk):
                self._count_off(part)
            self._reading = []
            self._on_disk.clear()

    def _read(self) -> None:
        batch, room = [], min(self._read_blocks, len(self._free_slots))
        while self._on_disk and (self._on_disk[0].load.is_cancelled or len(self._on_disk[0].blocks) <= room):
            if not (part := self._on_disk.popleft()).load.is_cancelled:
                batch.append(part._replace(slots=tuple(self._free_slots.pop() for _ in part.blocks)))
                room -= len(part.blocks)
        if batch:
            self._reading, self._read_began_at = batch, self._clock()
            files = [File.of(part.key, list(part.slots)) for part in batch]
            self._copies.start(FromDisk(self._copies.new_id(), files), partial(self._read_ended, batch))

    def _read_ended(self, batch: list[_Part], failed: set[int], seconds: float) -> None:
        is_wanted, self._reading, self._read_began_at = bool(self._reading), [], inf
        sizes = [len(part.slots) for index, part in enumerate(batch) if index not in failed]
        self._disk.traffic.add_load(sizes, len(failed), seconds)
        for index, part in enumerate(batch):
            if index in failed:
                self._disk.drop(part.key)
            if is_wanted and index not in failed:
                self._in_memory.append(part)
                continue
            self._free(part)
            if is_wanted:
                self._count_off(part)

    def _copy(self) -> None:
        batch, num_blocks = [], 0
        while self._in_memory and num_blocks < self._batch_blocks:
            if (part := self._in_memory.popleft()).load.is_cancelled:
                self._free(part)
            else:
                self._pool.retain(part.blocks[:1])  # A copy cannot be stopped, so it holds its targets.
                batch.append(part)
                num_blocks += len(part.blocks)
        if batch:
            self._is_copying = True
            slots, blocks = [it for part in batch for it in part.slots], [it for part in batch for it in part.blocks]
            self._copies.start(ToDevice(self._copies.new_id(), slots, blocks), partial(self._copy_ended, batch))

    def _copy_ended(self, batch: list[_Part], _: set[int], seconds: float) -> None:
        self._is_copying = False
        if sizes := [len(part.slots) for part in batch if not part.is_from_disk]:
            self._host.traffic.add_load(sizes, 0, seconds * sum(sizes) / sum(len(part.slots) for part in batch))
        for part in reversed(batch):
            if not part.load.is_cancelled:
                self._pool.cache_full_block(part.blocks[0], part.key)
            self._pool.release(part.blocks[:1])
            self._free(part)
            self._count_off(part)

    def _free(self, part: _Part) -> None:
        if part.is_from_disk:
            self._free_slots += reversed(part.slots)
        else:
            self._host.slots.release(part.slots[:1])

    def _count_off(self, part: _Part) -> None:
        part.load.num_left -= 1
        if not part.load.num_left:
            self.ended.append(part.load)
