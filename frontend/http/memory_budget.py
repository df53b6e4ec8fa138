"""One bound on the memory that a frontend holds for its clients, and the deadlines for waiting on them.

Each request has a hold from its headers to the last byte of its reply. When the holds pass the budget together, one is
ended: the one whose client has kept the most bytes waiting for longest, or else the newest of the large ones. So a
client that fills the budget loses its own requests, and first those that it does not read. With tenants, it is one
of the tenant that holds the most for its weight.
"""

import asyncio
import time
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable
from itertools import accumulate
from math import inf

from kvrelay.core.errors import OverloadedError, RequestError
from kvrelay.core.tenants import Tenant

HOLD = "kvrelay.hold"  # A request's key in the ASGI scope.

_SWEEP_S = 1.0
_MOST_SHARE = 0.75  # What one hold counts at most, so that any request within its own limits can be served.


class Hold:
    __slots__ = ("_budget", "_on_end", "deadline", "on_deadline", "size", "size_if_stalled", "tenant", "waiting_since")

    def __init__(self, budget: "Budget", on_end: Callable[[RequestError], None]) -> None:
        self._budget = budget
        self._on_end: Callable[[RequestError], None] | None = on_end
        self.tenant: Tenant | None = None
        self.size = 0
        self.size_if_stalled = 0  # Its least size once it has waited a second for its client.
        self.waiting_since = inf  # While it waits for its client to send or to read.
        self.deadline = inf
        self.on_deadline: Callable[[], RequestError] = _crowded_out

    def resize(self, size: int) -> None:
        """Raises `OverloadedError` if it is this hold that must give way. It then counts for nothing."""
        if self._on_end:
            self._budget.resize(self, size)

    def go_on(self) -> None:
        """It no longer waits for its client."""
        self.waiting_since = self.deadline = inf

    def end(self, error: RequestError) -> None:
        """Tells its owner, who must let go of the memory. Does nothing once it is released."""
        if on_end := self._on_end:
            self.release()
            on_end(error)

    def release(self) -> None:
        self._on_end = None
        self._budget.forget(self)


class Budget:
    """Use it on one event loop."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.held = 0
        self._holds: dict[Hold, None] = {}  # The oldest first.
        self._sweeping: asyncio.TimerHandle | None = None

    def hold(self, on_end: Callable[[RequestError], None]) -> Hold:
        """`release` must follow."""
        self._holds[hold := Hold(self, on_end)] = None
        self._sweeping = self._sweeping or asyncio.get_running_loop().call_later(_SWEEP_S, self._sweep)
        return hold

    def resize(self, hold: Hold, size: int) -> None:
        self._count(hold, size)
        while self.held > self.limit:
            if (victim := self._victim()) is hold:
                self._count(hold, 0)
                raise _crowded_out()
            victim.end(_crowded_out())

    def forget(self, hold: Hold) -> None:
        self._count(hold, 0)
        self._holds.pop(hold, None)

    def _count(self, hold: Hold, size: int) -> None:
        size = min(size, int(self.limit * _MOST_SHARE))
        self.held += size - hold.size
        hold.size = size

    def _victim(self) -> Hold:
        now, holds = time.monotonic(), [hold for hold in self._holds if hold.size]
        shares = defaultdict[Tenant | None, float](float)
        for hold in holds:
            shares[hold.tenant] += hold.size / (hold.tenant.weight if hold.tenant else 1)
        greediest = max(shares, key=shares.__getitem__)
        holds = [hold for hold in holds if hold.tenant == greediest]

        def wasted(hold: Hold) -> float:
            return hold.size * max(0, now - hold.waiting_since)

        sizes = sorted(hold.size for hold in holds)
        typical = sizes[bisect_left(list(accumulate(sizes)), sum(sizes) / 2)]  # Of the hold that has the middle byte.
        if wasted(slowest := max(holds, key=wasted)) >= typical:
            return slowest
        return next(hold for hold in reversed(holds) if 2 * hold.size >= typical)

    def _sweep(self) -> None:
        """One timer serves every deadline, since a timer for each write would cost more than the write."""
        self._sweeping = asyncio.get_running_loop().call_later(_SWEEP_S, self._sweep) if self._holds else None
        now = time.monotonic()
        for hold in [hold for hold in self._holds if hold.waiting_since < now]:
            if hold.deadline <= now:
                hold.end(hold.on_deadline())
            elif hold.size < hold.size_if_stalled and hold.waiting_since <= now - _SWEEP_S:
                try:
                    hold.resize(hold.size_if_stalled)
                except OverloadedError as error:
                    hold.end(error)


def _crowded_out() -> OverloadedError:
    return OverloadedError("The server holds too much for its clients, and this request is a large one. Try again.")
