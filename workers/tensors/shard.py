"""Which part of a model each rank of a worker holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

_MOST_RANKS = 64


class ShardSlice(NamedTuple):
    """One rank's range along one axis of a weight."""

    start: int
    stop: int
    total: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def times(self, factor: int) -> "ShardSlice":
        return ShardSlice(self.start * factor, self.stop * factor, self.total * factor)


@dataclass(frozen=True, slots=True)
class Shard:
    rank: int = 0
    size: int = 1

    def slice_of(self, total: int) -> ShardSlice:
        """This rank's part of an axis. The ranks' slices cover the axis once, and differ in length by one at most."""
        return ShardSlice(total * self.rank // self.size, total * (self.rank + 1) // self.size, total)

    def kv_heads(self, total: int) -> ShardSlice:
        """The KV heads that the rank's query heads use. With fewer heads than ranks, neighbours share one."""
        first = total * self.rank // self.size
        return ShardSlice(first, first + max(1, total // self.size), total)


WHOLE = Shard()


def size_obstacle(size: int, heads: int, kv_heads: Sequence[int], groups: Sequence[int] = ()) -> str | None:
    """Why that many ranks cannot share the heads, with the sizes that can. `groups` are the recurrent layers'."""
    sizes = [
        n
        for n in range(1, _MOST_RANKS + 1)
        if all(it % n == 0 for it in (heads, *groups)) and all(it % n == 0 or n % it == 0 for it in kv_heads)
    ]
    if size in sizes:
        return None
    parts = [f"{heads} attention heads", *(f"{it} KV heads" for it in kv_heads)]
    parts += [f"{it} groups of recurrent heads" for it in groups]
    return (
        f"its {' and '.join(parts)} cannot be split between {size} devices. "
        f"The sizes that work are {', '.join(map(str, sizes))}"
    )
