"""Shares one machine's cores between its CPU workers' ranks, step by step.

Workers that each spin on every core starve one another, and a fixed split wastes the cores of an
idle one. So each worker posts in a shared file whether it is busy, and the busy ones take equal shares. Each post
has its process id, so that the post of a worker that died in a step can be ignored.
"""

import fcntl
import math
import mmap
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

_POSTS = 128  # Any further workers share one.
_LINGER_S = 0.02  # A worker between two steps still counts as busy.


class CoreShare:
    def __init__(self, file: Path, index: int, num_workers: int, num_cores: int, ranks: int = 1) -> None:
        """`ranks` counts its worker's ranks on this machine. All will be busy, though the first posts before them."""
        with file.open("a+b") as handle:
            os.ftruncate(handle.fileno(), 16 * num_workers)
            posts = memoryview(mmap.mmap(handle.fileno(), 0)).cast("d")
        self._busy_until, self._pids = posts[::2], posts[1::2]
        self._busy_until[index], self._pids[index] = 0.0, os.getpid()
        self._file = file
        self._index = index
        self._num_cores = num_cores
        self._ranks = ranks

    @classmethod
    def claim(cls, file: Path, num_cores: int, ranks: int = 1) -> "CoreShare":
        """Takes the first post whose process is gone."""
        with file.open("a+b") as handle:
            fcntl.flock(handle, fcntl.LOCK_EX)
            pids = memoryview(file.read_bytes().ljust(16 * _POSTS, b"\0")).cast("d")[1::2]
            free = (index for index, pid in enumerate(pids) if not (pid and psutil.pid_exists(int(pid))))
            return cls(file, next(free, os.getpid() % _POSTS), _POSTS, num_cores, ranks)

    def for_another_thread(self) -> "CoreShare":
        return self.claim(self._file, self._num_cores)

    @contextmanager
    def step(self) -> Iterator[None]:
        self._busy_until[self._index] = math.inf
        self.adjust()
        try:
            yield
        finally:
            self._busy_until[self._index] = time.monotonic() + _LINGER_S

    def adjust(self) -> None:
        """Gives the calling thread its share as of now. Long work calls it again as it goes."""
        now = time.monotonic()
        posts = zip(self._busy_until, self._pids, strict=True)
        busy = sum(until > now and psutil.pid_exists(int(pid)) for until, pid in posts)
        threads = max(1, self._num_cores // max(busy, self._ranks))
        if threads != torch.get_num_threads():
            torch.set_num_threads(threads)
