"""Lists the blocks of a hand-off. Both workers work out the same list from the request, so an offer needs no labels.

First come the attention groups' blocks that the next token needs, in the order in which they become final. Then comes
the recurrent state. Last come the *extras*, with which the decode worker's cache can resume at the request's marks too.
Either side may do without any of those.
"""

from collections.abc import Collection

from kvrelay.core.protocol.block_hashes import CacheKey, cache_key
from kvrelay.kvtransfer.handoff import NO_BLOCK
from kvrelay.workers.engine.cache.cache_manager import CacheManager, marked_points
from kvrelay.workers.engine.sequence import Sequence

_KEPT_FREE = 1 / 16  # Of the pool. Extras never take this, so that they cause no preemption.


def finished_blocks(cache: CacheManager, sequence: Sequence, first_block: int) -> list[int]:
    """The prefill side's list, as far as its blocks will not be written again."""
    is_done, tables = sequence.num_computed == len(sequence.tokens), sequence.blocks.tables
    end = -(-len(sequence.tokens) // cache.block_size) if is_done else sequence.num_computed // cache.block_size
    if cache.is_plain:
        return list(tables[0][first_block:end])
    blocks = [tables[group][index] for index, group in _entries(cache, sequence, first_block, end)]
    if is_done:
        blocks += cache.state_after(sequence, sequence.num_computed)
        for key, _, count in _extras(cache, sequence, first_block):
            blocks += [NO_BLOCK] * count if (block := cache.pool.find(key)) is None else cache.pool.whole(block)
    return blocks


def reserve_targets(cache: CacheManager, sequence: Sequence) -> tuple[list[int], list[int]]:
    """The decode side's list, and each entry's group. Takes blocks for the extras that there is room for."""
    pool, held, first_block = cache.pool, sequence.blocks, sequence.num_cached_blocks
    if cache.is_plain:
        return list(targets := held.tables[0][first_block:]), [0] * len(targets)
    entries = _entries(cache, sequence, first_block, -(-len(sequence.tokens) // cache.block_size))
    blocks = [*(held.tables[group][index] for index, group in entries), *held.state]
    groups = [*(group for _, group in entries), *[len(held.firsts)] * len(held.state)]
    for key, group, count in _extras(cache, sequence, first_block):
        is_wanted = pool.find(key) is None and pool.num_free - count >= _KEPT_FREE * pool.num_blocks
        if is_wanted and (fresh := pool.allocate(count)):
            held.extras[key] = pool.bundle(fresh) if count > 1 else (*fresh,)
            held.count += count
        blocks += held.extras.get(key) or [NO_BLOCK] * count
        groups += [group] * count
    return blocks, groups


def cache_extras(cache: CacheManager, sequence: Sequence, unfilled: Collection[int]) -> None:
    """Call it once the import is confirmed. `unfilled` are its blocks that the prefill worker had nothing for."""
    held = sequence.blocks
    for key, blocks in held.extras.items():
        if blocks[0] not in unfilled:
            cache.pool.cache_full_block(blocks[0], key)
        cache.pool.release(blocks[:1])
        held.count -= len(blocks)
    held.extras.clear()


def _entries(cache: CacheManager, sequence: Sequence, first_block: int, end: int) -> list[tuple[int, int]]:
    """Each as its index in a table, and that table's group."""
    firsts = [cache.first_block(window, len(sequence.tokens)) for window in cache.groups.windows]
    return [(index, group) for index in range(first_block, end) for group, first in enumerate(firsts) if index >= first]


def _extras(cache: CacheManager, sequence: Sequence, first_block: int) -> list[tuple[CacheKey, int, int]]:
    """Each one's key, group and number of blocks. The latest point comes first, as a next turn resumes there."""
    size, groups, hashes = cache.block_size, cache.groups, sequence.hashes
    extras: dict[CacheKey, tuple[int, int]] = {}
    for point in reversed([point for point in marked_points(sequence.request, size) if point > first_block]):
        for group, window in enumerate(groups.windows):
            first = max(first_block, window.first_seen(point * size) // size)
            end = min(point, cache.first_block(window, len(sequence.tokens)))
            extras |= {cache_key(hashes[index], group): (group, 1) for index in range(first, end)}
        if groups.state_blocks:
            extras[cache_key(hashes[point - 1], len(groups.windows))] = len(groups.windows), groups.state_blocks
    return [(key, group, count) for key, (group, count) in extras.items()]
