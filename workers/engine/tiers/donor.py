"""Serves peers' pulls from this worker's cache. What is on the host or the disk is loaded onto the device first."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from kvrelay.core.protocol import wire
from kvrelay.core.protocol.block_hashes import BlockHash, split_hashes
from kvrelay.core.protocol.wire import RequestKey
from kvrelay.kvtransfer.exporter import Exporter
from kvrelay.workers.engine.cache.cache_manager import CacheManager
from kvrelay.workers.engine.cache.prefix_hits import Entry, prefix_entries
from kvrelay.workers.engine.tiers.loads import Load
from kvrelay.workers.engine.tiers.lower_tiers import LowerTiers, depth_within
from kvrelay.workers.engine.tiers.reservation import Reservation, reserve


class _Awaited(NamedTuple):
    frontend: bytes
    expires_at: float
    blocks: list[int]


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
        self._awaited: dict[RequestKey, _Awaited] = {}

    def is_awaited(self) -> bool:
        return bool(self._awaited)

    def await_pull(self, frontend: bytes, key: RequestKey, hashes: list[BlockHash]) -> None:
        """Keeps the cached prefix of a request that is handed over."""
        if key not in self._awaited:
            depth = self._depth_on_device(hashes, 0)
            self._pool.retain(blocks := self._pool.match(entry.key for entry in self._entries(hashes, 0, depth)))
            self._awaited[key] = _Awaited(frontend, self._clock() + self._timeout_s, blocks)

    def stop_awaiting(self, key: RequestKey) -> None:
        if awaited := self._awaited.pop(key, None):
            self._pool.release(awaited.blocks)

    def forget(self, frontend: bytes) -> None:
        for key in [key for key, it in self._awaited.items() if it.frontend == frontend]:
            self.stop_awaiting(key)

    def tick(self) -> None:
        for key in [key for key, it in self._awaited.items() if self._clock() >= it.expires_at]:
            self.stop_awaiting(key)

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
        """Ends the newest pull that is no hand-over's, as this worker's own streams need blocks. False if none is."""
        handed_over = {request_id for request_id, _ in self._awaited}
        if (key := next((it for it in reversed(self._exporter.pulls()) if it[0] not in handed_over), None)) is None:
            return False
        self._exporter.revoke(key, "its holder needs the blocks for its own requests")
        self.cancel(key)
        return True

    def _depth_on_device(self, hashes: list[BlockHash], first_block: int) -> int:
        return depth_within(self._cache, hashes, first_block, len(hashes), self._pool.keys().__contains__)

    def _offer(self, key: RequestKey, hashes: list[BlockHash], first_block: int) -> None:
        pool, depth = self._pool, self._depth_on_device(hashes, first_block)
        if depth > first_block:
            firsts = pool.match(entry.key for entry in self._entries(hashes, first_block, depth))
            self._exporter.offer(key, [block for first in firsts for block in pool.whole(first)], depth=depth)
        else:
            self._exporter.revoke(key, "its holder has no more of the prefix")
        self.cancel(key)

    def _entries(self, hashes: list[BlockHash], first_block: int, depth: int) -> list[Entry]:
        return prefix_entries(self._cache.groups, self._cache.block_size, hashes, depth, first_block)
