"""Collects a prefix cache's changes into the numbered events that routers follow."""

from collections.abc import Iterable

from kvrelay.core.protocol.block_hashes import BlockHash
from kvrelay.core.protocol.wire import CacheEvents


class CacheChanges:
    def __init__(self) -> None:
        self.event_number = 0
        self._changes: dict[BlockHash, bool] = {}  # Since the last `take_events`. True: stored. False: removed.

    def record(self, block_hash: BlockHash, *, stored: bool) -> None:
        # A hash is stored and removed in turn, so a second change cancels the first.
        if self._changes.pop(block_hash, None) is None:
            self._changes[block_hash] = stored

    def take_events(self) -> CacheEvents | None:
        if not self._changes:
            return None
        changes, self._changes = self._changes, {}
        self.event_number += 1
        return CacheEvents(
            self.event_number,
            stored=[block_hash for block_hash, stored in changes.items() if stored],
            removed=[block_hash for block_hash, stored in changes.items() if not stored],
        )

    def snapshot(self, cached: Iterable[BlockHash]) -> CacheEvents:
        """What was cached at the last `take_events`, so that the next events apply on top of it."""
        return CacheEvents(self.event_number, stored=list(self._changes.keys() ^ cached), removed=[], snapshot=True)
