"""The books of the KV pool: who holds each block, and which blocks can be found by name."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from kvrelay.core.protocol.block_hashes import BlockHash
from kvrelay.core.protocol.wire import CacheEvents


class BlockPool:
    """A block is pinned (someone holds it), cached (named, and evictable), or empty."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders = [0] * num_blocks
        # A stack, so that a lightly used CPU pool touches little memory.
        self._empty = list(reversed(range(num_blocks)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._hash_of: dict[int, BlockHash] = {}
        self._block_of: dict[BlockHash, int] = {}
        self._changes: dict[BlockHash, bool] = {}  # True: stored. False: removed.
        self.event_number = 0

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._cached)

    @property
    def num_pinned(self) -> int:
        return self.num_blocks - self.num_free

    @property
    def num_cached(self) -> int:
        return len(self._cached)

    def holders(self, block: int) -> int:
        return self._holders[block]

    def num_unpinned(self, blocks: Iterable[int]) -> int:
        """Of cached blocks: how many count as free until they are pinned."""
        return sum(map(self._cached.__contains__, blocks))

    def match(self, hashes: Iterable[BlockHash]) -> list[int]:
        """The blocks of the longest known prefix. Pins nothing."""
        blocks = []
        for block_hash in hashes:
            if (block := self._block_of.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def allocate(self, count: int, prefix: Sequence[int] = ()) -> list[int] | None:
        """Pins `prefix` and `count` more blocks and returns them all, or does nothing if they do not fit."""
        if count + self.num_unpinned(prefix) > self.num_free:
            return None
        self.retain(prefix)
        fresh = [self._empty.pop() if self._empty else self._evict() for _ in range(count)]
        for block in fresh:
            self._holders[block] = 1
        return [*prefix, *fresh]

    def retain(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if self._holders[block] == 0:
                del self._cached[block]
            self._holders[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        # Last block first: a tail is useless without its head, so it should be evicted earlier.
        for block in reversed(blocks):
            assert self._holders[block] > 0, f"block {block} was released twice"
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            if block in self._hash_of:
                self._cached[block] = None
            else:
                self._empty.append(block)

    def cache_full_block(self, block: int, block_hash: BlockHash) -> None:
        """Makes a full, trusted block findable. Where two requests computed the same one, the first stays."""
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash
            self._record(block_hash, stored=True)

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

    def snapshot(self) -> CacheEvents:
        """Every name as of the last `take_events`, so that the next events apply on top of it."""
        block_hashes = self._block_of.keys() ^ self._changes.keys()
        return CacheEvents(self.event_number, stored=list(block_hashes), removed=[], snapshot=True)

    def check(self) -> None:
        """Asserts that the books balance."""
        unheld = {block for block, holders in enumerate(self._holders) if holders == 0}
        assert len(unheld) == self.num_free and unheld == {*self._empty, *self._cached}
        assert self._cached.keys() == unheld & self._hash_of.keys()
        assert self._block_of == {block_hash: block for block, block_hash in self._hash_of.items()}

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        block_hash = self._hash_of.pop(block)
        del self._block_of[block_hash]
        self._record(block_hash, stored=False)
        return block

    def _record(self, block_hash: BlockHash, *, stored: bool) -> None:
        # A name's changes alternate, so a second one cancels the first.
        if self._changes.pop(block_hash, None) is None:
            self._changes[block_hash] = stored
