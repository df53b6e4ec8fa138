"""The KV block allocator and the prefix cache: each block's reference count, and the cached blocks by hash."""

from collections import OrderedDict
from collections.abc import Iterable, KeysView, Sequence

from kvrelay.core.protocol.block_hashes import CacheKey
from kvrelay.core.protocol.wire import DEVICE
from kvrelay.workers.engine.cache.changes import CacheChanges


class BlockPool:
    """A block is pinned (someone holds it), cached (nobody does, but it has a hash until it is evicted), or empty.

    A recurrent state takes hundreds of blocks, so they form a bundle: the first holds the others, and stands for them.
    """

    def __init__(self, num_blocks: int, changes: CacheChanges | None = None, tier: int = DEVICE) -> None:
        self.num_blocks = num_blocks
        self.changes = changes or CacheChanges()
        # By block, how often it has left the cache. While this stays the same, a cached block's contents do too.
        self.versions = [0] * num_blocks
        self._tier = tier
        self._holders = [0] * num_blocks
        # A stack, so that a lightly used CPU pool touches little memory.
        self._empty = list(reversed(range(num_blocks)))
        self._cached: OrderedDict[int, None] = OrderedDict()  # Least recently used first.
        self._hash_of: dict[int, CacheKey] = {}
        self._block_of: dict[CacheKey, int] = {}
        self._bundles: dict[int, tuple[int, ...]] = {}  # By their first block.
        self._num_bundled = 0  # The blocks that cached first blocks hold.

    @property
    def num_free(self) -> int:
        return len(self._empty) + len(self._cached) + self._num_bundled

    @property
    def num_empty(self) -> int:
        return len(self._empty)

    @property
    def num_pinned(self) -> int:
        return self.num_blocks - self.num_free

    @property
    def num_cached(self) -> int:
        return len(self._cached) + self._num_bundled

    def keys(self) -> KeysView[CacheKey]:
        return self._block_of.keys()

    def holders(self, block: int) -> int:
        return self._holders[block]

    def num_unpinned(self, blocks: Iterable[int]) -> int:
        """How many of these blocks nobody holds. Pinning them lowers `num_free` by that many."""
        if self._bundles:
            return sum(len(self.whole(block)) for block in blocks if block in self._cached)
        return sum(map(self._cached.__contains__, blocks))

    def find(self, key: CacheKey) -> int | None:
        return self._block_of.get(key)

    def match(self, keys: Iterable[CacheKey]) -> list[int]:
        """The blocks of the leading keys that are cached. Pins nothing."""
        blocks = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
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

    def bundle(self, blocks: Iterable[int]) -> tuple[int, ...]:
        """Takes newly allocated blocks. From now on their owner retains, releases and caches only the first."""
        bundle = tuple(blocks)
        self._bundles[bundle[0]] = bundle
        return bundle

    def whole(self, block: int) -> tuple[int, ...]:
        """The block and all that it stands for."""
        return self._bundles.get(block) or (block,)

    def retain(self, blocks: Iterable[int]) -> None:
        for block in blocks:
            if self._holders[block] == 0:
                del self._cached[block]
                if block in self._bundles:
                    self._num_bundled -= len(self._bundles[block]) - 1
            self._holders[block] += 1

    def release(self, blocks: Sequence[int], *, evict_first: bool = False) -> None:
        # Last block first: a tail is useless without its head, so it should be evicted earlier.
        for block in reversed(blocks):
            assert self._holders[block] > 0, f"block {block} was released twice"
            self._holders[block] -= 1
            if self._holders[block] > 0:
                continue
            if block in self._hash_of:
                self._cached[block] = None
                if evict_first:
                    self._cached.move_to_end(block, last=False)
                if block in self._bundles:
                    self._num_bundled += len(self._bundles[block]) - 1
            else:
                if block in self._bundles:
                    self.release(self._bundles.pop(block)[1:])
                self._empty.append(block)

    def cache_full_block(self, block: int, key: CacheKey) -> None:
        """Adds a held block whose contents are final to the prefix cache.

        Another block with that key stays only if it is held. Otherwise it would be evicted before the blocks that
        follow this one, which are useless without it.
        """
        if (older := self._block_of.get(key)) is None:
            self.changes.record(key, self._tier, stored=True)
        elif self._holders[older]:
            return
        else:
            self.retain((older,))
            del self._hash_of[older]
            self.versions[older] += 1
            self.release((older,))
        self._block_of[key], self._hash_of[block] = block, key

    def touch(self, block: int) -> None:
        """Makes a block of the cache the last to be evicted."""
        if block in self._cached:
            self._cached.move_to_end(block)

    def evict_first(self, key: CacheKey) -> None:
        """Makes that entry the next to be evicted, if there is one and nobody holds it."""
        if (block := self._block_of.get(key)) is not None and not self._holders[block]:
            self._cached.move_to_end(block, last=False)

    def reuse(self, key: CacheKey) -> tuple[int, ...]:
        """Takes an entry that nobody holds out of the cache, and pins its blocks. Empty if there is no such entry."""
        if (block := self._block_of.get(key)) is None or self._holders[block]:
            return ()
        self._take_out(block)
        return self.whole(block)

    def check(self) -> None:
        """Asserts that the reference counts, the free lists, the bundles and the hashes agree."""
        unheld = {block for block, holders in enumerate(self._holders) if holders == 0}
        bundled = [block for first in self._cached for block in self.whole(first)[1:]]
        assert len(unheld) + len(bundled) == self.num_free and unheld == {*self._empty, *self._cached}
        assert all(self._holders[block] == 1 for block in bundled) and self._bundles.keys().isdisjoint(self._empty)
        assert self._cached.keys() == unheld & self._hash_of.keys()
        assert self._block_of == {key: block for block, key in self._hash_of.items()}

    def _evict(self) -> int:
        self._take_out(block := next(iter(self._cached)))
        if block in self._bundles:
            self.release(self._bundles.pop(block)[1:])
        return block

    def _take_out(self, block: int) -> None:
        self.retain((block,))
        del self._block_of[key := self._hash_of.pop(block)]
        self.versions[block] += 1
        self.changes.record(key, self._tier, stored=False)
