"""Holds a prefix on the device while the entries that it lacks arrive."""

from dataclasses import dataclass
from itertools import islice

from kvrelay.core.protocol.block_hashes import CacheKey
from kvrelay.workers.engine.cache.block_pool import BlockPool
from kvrelay.workers.engine.cache.prefix_hits import Entry


@dataclass(slots=True)
class Reservation:
    held: list[int]  # To be released: the first block of each entry, from the head on, and then any spare ones.
    targets: dict[CacheKey, tuple[int, ...]]  # The new blocks of the entries that were not cached.
    num_hit: int
    count: int  # All its blocks.


def reserve(pool: BlockPool, entries: list[Entry], wanted: int = 0) -> Reservation | None:
    """None if the entries do not fit. Spare blocks bring the new ones up to `wanted`, as far as there are free ones."""
    found = [pool.find(entry.key) for entry in entries]
    cached = [block for block in found if block is not None]
    total = sum(entry.size for entry in entries)
    needed = sum(entry.size for entry, block in zip(entries, found, strict=True) if block is None)
    spare = max(0, min(wanted, pool.num_free - pool.num_unpinned(cached)) - needed)
    if (blocks := pool.allocate(needed + spare, cached)) is None:
        return None
    fresh, held, targets = islice(blocks, len(cached), None), [], {}
    for (key, _, size), block in zip(entries, found, strict=True):
        if block is None:
            targets[key] = pool.bundle(islice(fresh, size)) if size > 1 else (next(fresh),)
        held.append(targets[key][0] if block is None else block)
    return Reservation([*held, *fresh], targets, total - needed, total + spare)
