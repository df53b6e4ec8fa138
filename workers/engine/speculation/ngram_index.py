"""A hash table from a few tokens to the last place where they came in a text."""

import numpy as np

ORDERS = (2, 5)  # The n of the n-grams, rising.

_MULTIPLIER = 0x9E3779B97F4A7C15
_WORD = 2**64 - 1
_FEWEST_SLOTS = 2**14
_SMALL_SLOTS = 2**16  # A first slice would touch every page of a larger table, whose faults take milliseconds.
_FIRST_SLICE = 32


def hashes_at(tokens: list[int], end: int) -> list[int]:
    """Of the n-grams that end there, for each order that fits."""
    hashes, value = [], 0
    for length in range(1, min(end, ORDERS[-1]) + 1):
        value = (value + tokens[end - length] + 1) * _MULTIPLIER & _WORD
        if length in ORDERS:
            hashes.append(value)
    return hashes


class NgramIndex:
    """A later n-gram overwrites any other in its slot, so what `find` returns must be compared with the text."""

    def __init__(self, text: list[int], capacity: int) -> None:
        """`text` may grow. Beyond `capacity` tokens, more and more of its oldest n-grams are lost."""
        self.text = text
        bits = (max(_FEWEST_SLOTS, 2 * len(ORDERS) * capacity) - 1).bit_length()
        self._shift = 64 - bits
        self._table = np.zeros(2**bits, np.int32)
        self._ends = self._table.data  # The same, and quicker for one entry.
        self._backlog: list[range] = []  # The ends of the n-grams that are still to be added.
        self._slice = _FIRST_SLICE if 2**bits > _SMALL_SLOTS else capacity  # The most that `work_off` takes. It grows.

    def find(self, ngram_hash: int) -> int:
        """Where that n-gram ends, or 0."""
        return self._ends[ngram_hash >> self._shift]

    def add(self, hashes: list[int], end: int) -> None:
        for ngram_hash in hashes:
            self._ends[ngram_hash >> self._shift] = end

    def add_later(self, ends: range) -> None:
        if ends := range(max(ends.start, ORDERS[0]), ends.stop):
            self._backlog.append(ends)

    def work_off(self, budget: int) -> int:
        """Adds up to so many of the backlog's places, the newest first, and returns how many."""
        if not (self._backlog and budget > 0):
            return 0
        waiting, budget = self._backlog.pop(), min(budget, self._slice)
        self._slice = max(self._slice, budget * 3 // 2)
        ends, reach = waiting[-budget:], ORDERS[-1]
        self.add_later(waiting[:-budget])
        padding = [0] * (reach - ends.start)
        tokens = np.array(padding + self.text[max(0, ends.start - reach) : ends.stop - 1], np.uint64) + np.uint64(1)
        places, values = np.arange(ends.start, ends.stop, dtype=np.int32), np.zeros(len(ends), np.uint64)
        for length in range(1, reach + 1):
            values = (values + tokens[reach - length :][: len(ends)]) * np.uint64(_MULTIPLIER)
            if length in ORDERS:
                np.maximum.at(self._table, (values >> np.uint64(self._shift)).astype(np.intp), places)
        return len(ends)
