"""The blocks that one sequence holds."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from kvrelay.core.protocol.block_hashes import CacheKey
from kvrelay.workers.engine.step import Tables


class SavedState(NamedTuple):
    """A recurrent state that no step writes to after `position` tokens, so the prefix cache can have it."""

    position: int
    blocks: tuple[int, ...]


@dataclass(slots=True)
class HeldBlocks:
    tables: Tables = ()  # As its next chunk takes them.
    firsts: list[int] = field(default_factory=list)  # By attention group: it holds no entry before this one.
    room: int = 0  # The leading tokens that every attention group has blocks for.
    count: int = 0  # All that it holds.
    num_hit: int = 0  # Those that it found in the prefix cache.
    resume_points: list[int] = field(default_factory=list)  # Rising, in blocks: the prefixes that are worth keeping.
    state: tuple[int, ...] = ()  # The recurrent state that its next chunk writes.
    saved: list[SavedState] = field(default_factory=list)  # Each is held until the chunk after it has run.
    state_pair: tuple[tuple[int, ...], tuple[int, ...]] = ((), ())  # What the last of `tables` was made from.
    extras: dict[CacheKey, tuple[int, ...]] = field(default_factory=dict)  # An import fills these for the cache.
    reserved: list[int] = field(default_factory=list)  # While it fetches, it has only these. See `Reservation.held`.
    # Not held: the cached blocks that have lately left a window in its reply, each with the position where it did.
    lingering: deque[tuple[int, CacheKey]] = field(default_factory=deque)

    def __bool__(self) -> bool:
        return self.count > 0

    def __iter__(self) -> Iterator[int]:
        return chain(*self.by_group(), *self.bundles(), self.reserved)

    def by_group(self) -> list[tuple[int, ...]]:
        return [table[first:] for table, first in zip(self.tables, self.firsts, strict=False)]

    def bundles(self) -> list[tuple[int, ...]]:
        """All that it holds outside the attention groups' tables."""
        return [*filter(None, [self.state]), *(it.blocks for it in self.saved), *self.extras.values()]
