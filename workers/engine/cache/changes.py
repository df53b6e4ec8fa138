"""Collects the changes to a worker's cache, in all its tiers, into the numbered events that routers follow."""

from collections.abc import Iterable
from itertools import chain, repeat

from kvrelay.core.protocol.block_hashes import BlockHash, CacheKey
from kvrelay.core.protocol.wire import TIERS, CacheEvents


class CacheChanges:
    """Routers hear only of the first group of layers, whose keys are plain hashes."""

    def __init__(self) -> None:
        self.event_number = 0
        # By tier, since the last `take_events`. True: stored. False: removed.
        self._changes: list[dict[BlockHash, bool]] = [{} for _ in TIERS]

    def record(self, key: CacheKey, tier: int, *, stored: bool) -> None:
        # A hash is stored and removed in turn, so a second change cancels the first.
        if isinstance(key, bytes) and self._changes[tier].pop(key, None) is None:
            self._changes[tier][key] = stored

    def take_events(self) -> CacheEvents | None:
        if not any(self._changes):
            return None
        tiers, self._changes = self._changes, [{} for _ in TIERS]
        self.event_number += 1
        return self._events([([key for key in it if it[key]], [key for key in it if not it[key]]) for it in tiers])

    def snapshot(self, *cached: Iterable[CacheKey]) -> CacheEvents:
        """Given each tier's keys, what was cached at the last `take_events`, so that the next events apply on top."""
        tiers = []
        for changed, keys in zip(self._changes, chain(cached, repeat(())), strict=False):
            kept = [key for key in keys if isinstance(key, bytes) and key not in changed]
            tiers.append((kept + [key for key, is_stored in changed.items() if not is_stored], list[bytes]()))
        return self._events(tiers, snapshot=True)

    def _events(self, tiers: list[tuple[list[bytes], list[bytes]]], *, snapshot: bool = False) -> CacheEvents:
        device, *lower = tiers
        return CacheEvents(self.event_number, *device, snapshot, lower if any(map(any, lower)) else [])
