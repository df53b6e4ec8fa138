"""The KV block allocator and the prefix cache: each block's reference count, and the cached blocks by hash."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence

from kvrelay.core.protocol.block_hashes import BlockHash
from kvrelay.core.protocol.wire import CacheEvents
from kvrelay.workers.engine.cache_changes import CacheChanges


class BlockPool:
    """A block is pinned (someone holds it), cached (nobody does, but it has a hash until it is evicted), or empty."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._holders = [0] * num_blocks
        # A stack, so that a lightly used CPU pool touches little memory.
        self._empty = list(reversed(range(num_blocks)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._hash_of: dict[int, BlockHash] = {}
        self._block_of: dict[BlockHash, int] = {}
        self.changes = CacheChanges()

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
        """How many of these blocks nobody holds. Pinning them lowers `num_free` by that many."""
        return sum(map(self._cached.__contains__, blocks))

    def match(self, hashes: Iterable[BlockHash]) -> list[int]:
        """The blocks of the longest cached prefix. Pins nothing."""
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
        """Adds a block whose KV is complete to the prefix cache. If another block has that hash, that one stays."""
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash
            self.changes.record(block_hash, stored=True)

    def snapshot(self) -> CacheEvents:
        return self.changes.snapshot(self._block_of)

    def check(self) -> None:
        """Asserts that the reference counts, the free lists and the hashes agree."""
        unheld = {block for block, holders in enumerate(self._holders) if holders == 0}
        assert len(unheld) == self.num_free and unheld == {*self._empty, *self._cached}
        assert self._cached.keys() == unheld & self._hash_of.keys()
        assert self._block_of == {block_hash: block for block, block_hash in self._hash_of.items()}

    def _evict(self) -> int:
        block, _ = self._cached.popitem(last=False)
        block_hash = self._hash_of.pop(block)
        del self._block_of[block_hash]
        self.changes.record(block_hash, stored=False)
        return block
