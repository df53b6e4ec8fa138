"""Computes a step's grammar masks during its forward pass, and lets the step go on without those that are late.

A mask cannot be interrupted, and one may be a hundred times slower than the last. So the model's thread never
computes one: it waits for another thread, and for each client's request only for a moment.
"""

import threading
import time
from collections import defaultdict, deque
from concurrent.futures import Executor, Future

from kvrelay.workers.engine.step import CHEAP_MASK_S, Chunk, Histories, Step
from kvrelay.workers.sampling.grammar_matcher import LLGuidanceMatcher

_PATIENCE_S = 0.01  # For each client's request, on top of what as many cheap masks take.
_MOST_LOOKING_AHEAD = 32  # With more masks than this, a search for forced text in each would delay the step.

_Rows = deque[tuple[Chunk, LLGuidanceMatcher]]


class StepMasks:
    def __init__(self, step: Step, histories: Histories, threads: Executor) -> None:
        by_owner: defaultdict[str, _Rows] = defaultdict(deque)
        for chunk in step:
            matcher = histories[chunk.row].matcher if chunk.row in histories else None
            if isinstance(matcher, LLGuidanceMatcher) and (matcher.bits is None or chunk.drafts):
                by_owner[chunk.request.client_request].append((chunk, matcher))
        self._todo = deque(by_owner.values())  # The first row of the first request is being worked on.
        self._looks_ahead = sum(map(len, self._todo)) <= _MOST_LOOKING_AHEAD
        self._began_at: float | None = None  # When a thread began on that request.
        self._num_rows = 0  # The rows that the request had then, with those of drafts.
        self._late: set[int] = set()
        self._lock = threading.Lock()
        self._threads = threads
        self._work_in_progress: Future[None] | None = threads.submit(self._work) if self._todo else None

    def wait(self) -> frozenset[int]:
        """The rows whose masks are late. The matchers of all others have theirs ready."""
        waiting_since, timeout_s = time.monotonic(), _PATIENCE_S
        while self._work_in_progress:
            try:
                self._work_in_progress.result(timeout_s)
                break
            except TimeoutError:
                timeout_s = self._skip_slow_request(waiting_since)
        return frozenset(self._late)

    def _skip_slow_request(self, waiting_since: float) -> float:
        """Returns how long to wait before the next look."""
        with self._lock:
            if self._began_at is None:
                return _PATIENCE_S
            allowed_s = _PATIENCE_S + CHEAP_MASK_S * self._num_rows
            if (left_s := max(self._began_at, waiting_since) + allowed_s - time.monotonic()) > 0:
                return left_s
            self._late.update(chunk.row for chunk, _ in self._todo.popleft())
            self._began_at = None
            self._work_in_progress = self._threads.submit(self._work) if self._todo else None
            return _PATIENCE_S

    def _work(self) -> None:
        row = None
        while True:
            with self._lock:
                if row in self._late:  # Another thread has taken over.
                    return
                if row is not None:
                    self._todo[0].popleft()
                    if not self._todo[0]:
                        self._todo.popleft()
                        self._began_at = None
                if not self._todo:
                    return
                if self._began_at is None:
                    self._began_at, self._num_rows = time.monotonic(), sum(1 + it.lookahead for it, _ in self._todo[0])
                chunk, matcher = self._todo[0][0]
                row = chunk.row
            matcher.prepare_mask(chunk.drafts, self._looks_ahead)
