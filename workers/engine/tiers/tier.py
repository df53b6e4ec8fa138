"""What the host's books and the disk's have in common."""

from collections import OrderedDict
from collections.abc import Callable
from copy import copy
from typing import NamedTuple

from kvrelay.core.protocol import wire
from kvrelay.core.protocol.block_hashes import CacheKey
from kvrelay.workers.engine.cache.block_pool import BlockPool
from kvrelay.workers.engine.meter import Meter

FEWEST_BLOCKS = 16  # Each copy wakes threads, so a running request's blocks are written this many at a time.


class Backlog:
    """The entries that a tier has yet to write, oldest first. It holds no block, so some may be gone by their turn."""

    def __init__(self) -> None:
        self.num_blocks = 0
        self.is_urgent = False  # Some are no longer pinned.
        self._sizes: OrderedDict[CacheKey, int] = OrderedDict()

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def add(self, key: CacheKey, size: int, *, as_newest: bool = False) -> None:
        if key not in self._sizes:
            self._sizes[key] = size
            self.num_blocks += size
        elif as_newest:
            self._sizes.move_to_end(key)

    def first(self) -> tuple[CacheKey, int]:
        return next(iter(self._sizes.items()))

    def pop(self) -> tuple[CacheKey, int]:
        key, size = self._sizes.popitem(last=False)
        self.num_blocks -= size
        return key, size


class Source(NamedTuple):
    """A cached entry that is being copied off the device. It is not held, so that an eviction never waits."""

    blocks: tuple[int, ...]
    version: int

    @classmethod
    def find(cls, pool: BlockPool, key: CacheKey) -> "Source | None":
        return None if (block := pool.find(key)) is None else cls(pool.whole(block), pool.versions[block])

    def is_intact(self, pool: BlockPool) -> bool:
        """False if it was evicted since, so that the copy may have another request's KV."""
        return pool.versions[self.blocks[0]] == self.version


class Traffic:
    """Counts a tier's copies, and measures how fast it loads."""

    def __init__(self, block_size: int, block_bytes: int, clock: Callable[[], float]) -> None:
        self._block_size = block_size
        self._block_bytes = block_bytes
        self._speed = Meter(clock)
        self._loads = wire.Transfers()
        self._stores = wire.Transfers()

    def load_s(self, num_blocks: int) -> float:
        return num_blocks * self._block_size * self._speed.sample().per_token

    def add_load(self, sizes: list[int], num_failed: int, seconds: float) -> None:
        """`sizes` are those of the entries that arrived."""
        self._speed.add(sum(sizes) * self._block_size, seconds)
        self._count(self._loads, sizes, num_failed, seconds)

    def add_store(self, sizes: list[int], num_failed: int, seconds: float) -> None:
        self._count(self._stores, sizes, num_failed, seconds)

    def status(self, total_blocks: int, used_blocks: int) -> wire.TierStatus:
        return wire.TierStatus(total_blocks, used_blocks, self._speed.sample(), copy(self._loads), copy(self._stores))

    def _count(self, transfers: wire.Transfers, sizes: list[int], num_failed: int, seconds: float) -> None:
        transfers.done += len(sizes)
        transfers.failed += num_failed
        transfers.bytes += sum(sizes) * self._block_bytes
        transfers.seconds += seconds
