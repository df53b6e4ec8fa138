"""Counts a sequence's tokens as it grows, so that the penalties need no pass over all of them at each step."""

from array import array

import numpy as np

from kvrelay.workers.engine.step import CountedIds


class TokenCounts:
    """Only a cache: a worker that takes a request over starts an empty one."""

    def __init__(self) -> None:
        self._places: dict[int, int] = {}
        self._ids = array("q")
        self._counts = array("q")
        self._num_read = 0

    def read(self, tokens: list[int], start: int = 0) -> CountedIds:
        """The distinct ids of `tokens[start:]`, and their counts. `tokens` may only have grown since last time."""
        for token in tokens[start + self._num_read :]:
            if (place := self._places.setdefault(token, len(self._ids))) == len(self._ids):
                self._ids.append(token)
                self._counts.append(0)
            self._counts[place] += 1
        self._num_read = len(tokens) - start
        return np.array(self._ids), np.array(self._counts)
