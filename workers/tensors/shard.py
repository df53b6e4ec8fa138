"""Which part of a model each rank of a worker holds."""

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


def size_obstacle(size: int, heads: int, kv_heads: int) -> str | None:
    """Why that many ranks cannot share the attention heads, with the sizes that can."""
    sizes = [n for n in range(1, _MOST_RANKS + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
    if size in sizes:
        return None
    return (
        f"its {heads} attention heads and {kv_heads} KV heads cannot be split between {size} devices. "
        f"The sizes that work are {', '.join(map(str, sizes))}"
    )
