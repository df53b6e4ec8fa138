"""The copies between a worker's tiers, which each of its ranks carries out for its own share of the blocks.

    device blocks ── ToHost ──▶ host slots ── ToDisk ──▶ files
                 ◀── ToDevice ──          ◀── FromDisk ──

The disk never touches the device, so one that hangs holds only slots. It has some of its own, after the host tier's.
"""

from collections.abc import Callable
from itertools import count
from typing import Protocol

import msgspec

from kvrelay.core.protocol.block_hashes import BlockHash, CacheKey, cache_key


class _Copy(msgspec.Struct, array_like=True, tag=True):
    id: int


class ToHost(_Copy):
    blocks: list[int]
    slots: list[int]


class ToDevice(_Copy):
    slots: list[int]
    blocks: list[int]


class File(msgspec.Struct, array_like=True):
    """One cache entry on disk."""

    block_hash: BlockHash
    group: int
    slots: list[int] = []  # That it is written from, or read into.

    @classmethod
    def of(cls, key: CacheKey, slots: list[int]) -> "File":
        return cls(key, 0, slots) if isinstance(key, bytes) else cls(*key, slots)

    @property
    def key(self) -> CacheKey:
        return cache_key(self.block_hash, self.group)


class ToDisk(_Copy):
    files: list[File]
    dropped: list[File]  # To be deleted first.
    touched: list[File]  # Used lately, oldest first. After a restart, the files' times give the order of eviction.


class FromDisk(_Copy):
    files: list[File]


Copy = ToHost | ToDevice | ToDisk | FromDisk
CopyEnded = Callable[[list[int]], None]  # Takes the indices of the files that could not be read or written.
Then = Callable[[set[int], float], None]  # Takes those, and the copy's seconds.


class Copier(Protocol):
    def copy(self, copy: Copy, ended: CopyEnded) -> None:
        """Returns at once. `ended` is called once, from any thread, when nothing more will be written."""


class Copies:
    """Those that are open."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self.unsent: list[Copy] = []
        self.new_id = count().__next__
        self._clock = clock
        self._open: dict[int, tuple[Then, float]] = {}

    def __len__(self) -> int:
        return len(self._open)

    def start(self, copy: Copy, then: Then) -> None:
        self._open[copy.id] = then, self._clock()
        self.unsent.append(copy)

    def ended(self, copy_id: int, failed: list[int]) -> None:
        then, began_at = self._open.pop(copy_id)
        then(set(failed), self._clock() - began_at)
