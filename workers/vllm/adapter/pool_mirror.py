"""Follows vLLM's KV pool by its events, and knows its cached blocks by our hashes, which are what routers look for."""

from collections.abc import Iterable
from itertools import takewhile

from kvrelay.core.protocol.block_hashes import BlockHash, BlockHasher, HashInputs
from kvrelay.core.protocol.wire import DEVICE, Adapter, CacheEvents, Image
from kvrelay.workers.engine.cache.changes import CacheChanges
from kvrelay.workers.vllm.messages import Cleared, KvEvent, Removed, Stored


class PoolMirror:
    def __init__(self, num_blocks: int, hasher: BlockHasher) -> None:
        self.num_blocks = self.num_free = num_blocks
        self.changes = CacheChanges()
        self._hasher = hasher
        self._ours: dict[bytes, tuple[BlockHash, int]] = {}  # By vLLM's hash: ours, and the position after the block.
        self._cached: set[BlockHash] = set()

    @property
    def num_pinned(self) -> int:
        return self.num_blocks - self.num_free

    @property
    def num_cached(self) -> int:
        """Of the free blocks. The events do not say which are pinned, so this is exact only while none is."""
        return max(0, len(self._cached) - self.num_pinned)

    def count_hits(self, hashes: Iterable[BlockHash]) -> int:
        return sum(1 for _ in takewhile(self._cached.__contains__, hashes))

    def snapshot(self) -> CacheEvents:
        return self.changes.snapshot(self._cached)

    def apply(self, event: KvEvent) -> None:
        match event:
            # A block whose parent is not known cannot be hashed, and no router could find it.
            case Stored(_, None):
                self._store(event, None, 0)
            case Stored(_, bytes(parent)) if parent in self._ours:
                self._store(event, *self._ours[parent])
            case Removed(theirs):
                for block_hash, _ in filter(None, (self._ours.pop(their_hash, None) for their_hash in theirs)):
                    self._cached.remove(block_hash)
                    self.changes.record(block_hash, DEVICE, stored=False)
            case Cleared():
                self.apply(Removed(list(self._ours)))

    def _store(self, event: Stored, parent: BlockHash | None, position: int) -> None:
        adapter = Adapter("", event.adapter_digest) if event.adapter_digest else None
        images = tuple(Image(it.digest, position + it.start, position + it.end) for it in event.images)
        ours = self._hasher.chain(parent, event.tokens, HashInputs(event.cache_salt, adapter, images), position)
        for their_hash, block_hash in zip(event.hashes, ours, strict=True):
            position += self._hasher.block_size
            if block_hash not in self._cached:
                self._ours[their_hash] = block_hash, position
                self._cached.add(block_hash)
                self.changes.record(block_hash, DEVICE, stored=True)
