"""Shares one machine's cores between its CPU workers, step by step.

Workers that each spin on every core starve one another, and a fixed split wastes the cores of an
idle one. So each worker posts in a shared file whether it is busy, and takes an equal share among
those that are.
"""

import math
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

_LINGER_S = 0.02  # A worker between two steps still counts as busy.


class CoreShare:
    def __init__(self, file: Path, index: int, num_workers: int, num_cores: int) -> None:
        with file.open("a+b") as handle:
            os.ftruncate(handle.fileno(), 8 * num_workers)
            self._busy_until = memoryview(mmap.mmap(handle.fileno(), 0)).cast("d")
        self._index = index
        self._num_cores = num_cores

    def take_all(self) -> None:
        """For start-up, when workers take turns."""
        torch.set_num_threads(self._num_cores)

    @contextmanager
    def step(self) -> Iterator[None]:
        self._busy_until[self._index] = math.inf
        now = time.monotonic()
        threads = max(1, self._num_cores // sum(until > now for until in self._busy_until))
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
        try:
            yield
        finally:
            self._busy_until[self._index] = time.monotonic() + _LINGER_S
