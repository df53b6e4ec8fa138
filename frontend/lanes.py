"""Where a body is parsed and planned: on the event loop if that is quick, or else on threads kept for its kind."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kvrelay.core.errors import OverloadedError
from kvrelay.frontend.bodies import Body
from kvrelay.frontend.grammar_trials import MAX_PROCESSES, TrialPendingError, without_waiting

B = TypeVar("B", bound=Body)
T = TypeVar("T")

_INLINE_BYTES = 2048
_INLINE_IN_A_TURN = 16  # Of the event loop. A burst that took one turn would stop every stream for seconds.
_LARGE_BYTES = 2**20


class _Lane:
    """Some threads, and a bound on the bodies that wait for them."""

    def __init__(self, name: str, threads: int, budget: int) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._room = budget

    async def run(self, work: Callable[[], T], size: int) -> T:
        if size > self._room:
            raise OverloadedError("Too many requests of this size are waiting to be read. Try again.")
        self._room -= size
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work)
        finally:
            self._room += size


class Lanes:
    """Bodies wait as bytes, which are the smallest form that they have."""

    def __init__(self, budget: int, *, inline: bool) -> None:
        """Each lane holds `budget` bytes of bodies. Without `inline`, even a short text is slow to tokenise."""
        self._inline = inline
        self._places = asyncio.Semaphore(_INLINE_IN_A_TURN)
        self._ordinary = _Lane("plan", 4, budget)
        self._large = _Lane("plan-large", 1, budget)  # Each may take seconds, and many times its size in memory.
        self._trials = _Lane("grammar", MAX_PROCESSES, budget)  # Only new grammars wait behind a slow one.

    async def run(self, raw: bytes, parse: Callable[[bytes], B], work: Callable[[B], T]) -> T:
        def whole() -> T:
            return work(parse(raw))

        def attempt() -> tuple[T] | Callable[[], object]:
            try:
                with without_waiting():
                    return (whole(),)
            except TrialPendingError as pending:
                return pending.trial

        size = len(raw)
        if self._inline and size <= _INLINE_BYTES:
            await self._places.acquire()
            asyncio.get_running_loop().call_soon(self._places.release)
            if (body := parse(raw)).is_quick_to_plan:
                return work(body)
        lane = self._large if size > _LARGE_BYTES else self._ordinary
        if isinstance(outcome := await lane.run(attempt, size), tuple):
            return outcome[0]
        await self._trials.run(outcome, size)
        return await lane.run(whole, size)
