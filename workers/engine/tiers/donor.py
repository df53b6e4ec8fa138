"""Serves peers' pulls from this worker's cache. What is on the host or the disk is loaded onto the device first."""

from collections.abc import Callable
from functools import partial

from kvrelay.core.protocol import wire
from kvrelay.core.protocol.block_hashes import BlockHash, split_hashes
from kvrelay.core.protocol.wire import RequestKey
from kvrelay.kvtransfer.exporter import Exporter
from kvrelay.workers.engine.cache.cache_manager import CacheManager
from kvrelay.workers.engine.cache.prefix_hits import Entry, prefix_entries
from kvrelay.workers.engine.tiers.loads import Load
from kvrelay.workers.engine.tiers.lower_tiers import LowerTiers, depth_within
from kvrelay.workers.engine.tiers.reservation import Reservation, reserve


class Donor:
    def __init__(
        self,
        cache: CacheManager,
        tiers: LowerTiers | None,
        exporter: Exporter,
        timeout_s: float,
        clock: Callable[[], float],
    ) -> None:
        self._cache = cache
        self._pool = cache.pool
        self._tiers = tiers
        self._exporter = exporter
        self._timeout_s = timeout_s
        self._clock = clock
        self._loading: dict[RequestKey, tuple[Load, Reservation]] = {}
        self._awaited: dict[RequestKey, tuple[bytes, float]] = {}  # Streams that were handed over: by whom, and when.

    @property
    def is_awaited(self) -> bool:
        return bool(self._awaited)

    def await_pull(self, frontend: bytes, key: RequestKey) -> None:
        self._awaited[key] = frontend, self._clock()

    def stop_awaiting(self, key: RequestKey) -> None:
        self._awaited.pop(key, None)

    def forget(self, frontend: bytes) -> None:
        self._awaited = {key: it for key, it in self._awaited.items() if it[0] != frontend}

    def tick(self) -> None:
        earliest = self._clock() - self._timeout_s
        self._awaited = {key: it for key, it in self._awaited.items() if it[1] > earliest}

    def serve(self, reader: bytes, pull: wire.Pull) -> None:
        key, first_block, tiers = pull.key, pull.first_block, self._tiers
        if not self._exporter.open(reader, key, first_block, is_pull=True):
            return
        hashes = split_hashes(pull.block_hashes)
        limit, offer = len(hashes), partial(self._offer, key, hashes, first_block)
        while tiers and (depth := tiers.choose_depth(hashes, first_block, limit, pull.token_s)) > first_block:
            if (reservation := reserve(self._pool, self._entries(hashes, first_block, depth))) is None:
                limit = first_block + (depth - first_block) * 3 // 4  # The device has no room for so much.
            elif reservation.targets:
                self._loading[key] = tiers.loads.add(reservation.targets, offer), reservation
                return
            else:
                self._pool.release(reservation.held)
                break
        offer()

    def cancel(self, key: RequestKey) -> None:
        """Call it when that lease has ended."""
        if loading := self._loading.pop(key, None):
            load, reservation = loading
            load.is_cancelled = True
            self._pool.release(reservation.held)

    def reclaim(self) -> bool:
        """Ends every pull, as this worker's own streams need the blocks. False if there is none."""
        for key in (keys := self._exporter.pulls()):
            self._exporter.revoke(key, "its holder needs the blocks for its own requests")
            self.cancel(key)
        return bool(keys)

    def _offer(self, key: RequestKey, hashes: list[BlockHash], first_block: int) -> None:
        pool = self._pool
        depth = depth_within(self._cache, hashes, first_block, len(hashes), pool.keys().__contains__)
        if depth > first_block:
            firsts = pool.match(entry.key for entry in self._entries(hashes, first_block, depth))
            self._exporter.offer(key, [block for first in firsts for block in pool.whole(first)], depth=depth)
        else:
            self._exporter.revoke(key, "its holder has no more of the prefix")
        self.cancel(key)

    def _entries(self, hashes: list[BlockHash], first_block: int, depth: int) -> list[Entry]:
        return prefix_entries(self._cache.groups, self._cache.block_size, hashes, depth, first_block)
