"""A thread pool that takes jobs by key, and gives each client's request one thread at a time."""

import os
import sys
import threading
from bisect import insort
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import suppress
from operator import attrgetter
from typing import Any, NamedTuple

_NICENESS = 10


class Job(NamedTuple):
    key: tuple[float, ...]  # The lowest goes first.
    owner: str  # The client's request.
    future: Future[Any]  # It stays pending while the job runs, so that it can be cancelled between two of its parts.
    run: Callable[[], object]  # Returns the result, or None if it has submitted its next part.


class OrderedThreads:
    def __init__(self, count: int, name: str, *, background: bool = False) -> None:
        """With `background`, its threads have a lower priority than the model's."""
        self._threads = ThreadPoolExecutor(count, name, _lower_priority if background else None)
        self._lock = threading.Lock()
        self._jobs: list[Job] = []
        self._busy: set[str] = set()  # Owners.
        self._is_closed = False

    def submit(self, job: Job) -> None:
        with self._lock:
            if not self._is_closed:
                insort(self._jobs, job, key=attrgetter("key"))
                self._threads.submit(self._work)

    def close(self) -> None:
        with self._lock:
            self._is_closed, self._jobs = True, []
        self._threads.shutdown(cancel_futures=True)

    def _work(self) -> None:
        job = None
        while job := self._take(job):
            if job.future.cancelled():
                continue
            with suppress(InvalidStateError):  # It was cancelled meanwhile.
                try:
                    result = job.run()
                except BaseException as error:  # A panic in Rust is no `Exception`.
                    job.future.set_exception(error)
                else:
                    if result is not None:
                        job.future.set_result(result)

    def _take(self, finished: Job | None) -> Job | None:
        with self._lock:
            if finished:
                self._busy.remove(finished.owner)
            for index, job in enumerate(self._jobs):
                if job.owner not in self._busy:
                    self._busy.add(job.owner)
                    return self._jobs.pop(index)
            return None


def _lower_priority() -> None:
    if sys.platform == "linux":  # Elsewhere this would be the whole process's priority.
        with suppress(OSError):
            os.nice(_NICENESS)
