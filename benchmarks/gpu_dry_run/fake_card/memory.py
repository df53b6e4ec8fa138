"""The fake card's memory, as torch's caching allocator would hold it if it never fragmented."""

import weakref
from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass

from torch import Tensor

_GRANULE = 512  # The allocator rounds every size up to this.
_CACHE = None  # The pool of all that is allocated outside a capture.


@dataclass(slots=True)
class Allocation:
    size: int
    pool: Hashable
    freed: bool = False


class Memory:
    """Each pool keeps the most that it ever had in use. Graphs and side streams have pools of their own."""

    def __init__(self) -> None:
        self.pool: Hashable = _CACHE  # Where new tensors go.
        self.peak = 0  # Of `self.pool`, since its reader last reset it.
        self.times_emptied = 0
        self._in_use: Counter[Hashable] = Counter()
        self._held: Counter[Hashable] = Counter()
        self._allocations: dict[int, Allocation] = {}

    @property
    def in_use(self) -> int:
        return self._in_use[self.pool]

    @property
    def cached(self) -> int:
        """What eager steps can take without asking the driver for more."""
        return self._held[_CACHE] - self._in_use[_CACHE]

    @property
    def in_other_pools(self) -> int:
        return self.reserved - self._held[_CACHE]

    @property
    def reserved(self) -> int:
        return self._held.total()

    def held_by(self, pool: Hashable) -> int:
        return self._held[pool]

    def empty_cache(self) -> None:
        self._held[_CACHE] = self._in_use[_CACHE]
        self.times_emptied += 1

    def allocation_of(self, tensor: Tensor) -> Allocation:
        """Counts the tensor's storage from now until it is freed, if that is new."""
        storage = tensor.untyped_storage()
        if (allocation := self._allocations.get(id(storage))) is None:
            allocation = Allocation(-(-storage.nbytes() // _GRANULE) * _GRANULE, self.pool)
            self._allocations[id(storage)] = allocation
            self._in_use[self.pool] += allocation.size
            self._held[self.pool] = max(self._held[self.pool], self.in_use)
            self.peak = max(self.peak, self.in_use)
            weakref.finalize(storage, self._free, id(storage))
        return allocation

    def _free(self, key: int) -> None:
        allocation = self._allocations.pop(key)
        allocation.freed = True
        self._in_use[allocation.pool] -= allocation.size
