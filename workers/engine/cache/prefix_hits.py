"""Finds the longest cached prefix from which every group of layers can resume, and lists what a prefix needs."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import NamedTuple, Protocol

from kvrelay.core.protocol.block_hashes import BlockHash, CacheKey, cache_key
from kvrelay.workers.engine.cache.groups import LayerGroups


class Lookup(Protocol):
    """A `BlockPool`, or a view of several tiers."""

    def find(self, key: CacheKey) -> int | None: ...

    def match(self, keys: Iterable[CacheKey]) -> list[int]: ...


class Entry(NamedTuple):
    """What the cache keeps under one key."""

    key: CacheKey
    group: int
    size: int  # In blocks: one, or those of a recurrent state.


class Hit(NamedTuple):
    depth: int  # In blocks of tokens.
    shared_depth: int  # How far another sequence had the same tokens. More than `depth`: prefixes branch here.
    tables: list[list[int]]  # By attention group, its blocks that end at `depth`.
    state: int | None  # The first block of the recurrent state at `depth`.

    @property
    def blocks(self) -> list[int]:
        if len(self.tables) == 1 and self.state is None:
            return self.tables[0]
        return [*(block for table in self.tables for block in table), *(() if self.state is None else [self.state])]


def find_hit(pool: Lookup, groups: LayerGroups, block_size: int, hashes: Sequence[BlockHash], limit: int) -> Hit:
    """`limit` is the most blocks that the hit may have."""
    windows, shared = groups.windows, pool.match(islice(hashes, limit))
    if groups.resumes_anywhere:
        return Hit(len(shared), len(shared), [shared], None)
    depth = limit if windows[0].size else len(shared)
    while depth:
        state = pool.find(cache_key(hashes[depth - 1], len(windows)))
        if groups.state_blocks and state is None:
            depth -= 1
            continue
        tables = []
        for group, window in enumerate(windows):
            first = window.first_seen(depth * block_size) // block_size
            if group or window.size:
                table = pool.match(cache_key(hashes[at], group) for at in reversed(range(first, depth)))[::-1]
            else:
                table = shared[:depth]
            if len(table) < depth - first:
                depth -= len(table) + 1  # No prefix that has the missing block can resume.
                break
            tables.append(table)
        else:
            return Hit(depth, max(depth, len(shared)), tables, state)
    return Hit(0, len(shared), [[] for _ in windows], None)


def prefix_entries(
    groups: LayerGroups, block_size: int, hashes: Sequence[BlockHash], depth: int, first_block: int = 0
) -> list[Entry]:
    """What a hit of `depth` blocks needs beyond one of `first_block`, from its head on. Every worker lists the same."""
    if groups.resumes_anywhere:
        return [Entry(block_hash, 0, 1) for block_hash in hashes[first_block:depth]]
    firsts = [window.first_seen(depth * block_size) // block_size for window in groups.windows]
    places = ((at, group) for at in range(first_block, depth) for group, first in enumerate(firsts) if at >= first)
    entries = [Entry(cache_key(hashes[at], group), group, 1) for at, group in places]
    if groups.state_blocks and depth > first_block:
        entries.append(Entry(cache_key(hashes[depth - 1], len(firsts)), len(firsts), groups.state_blocks))
    return entries
