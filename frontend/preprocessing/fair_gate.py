"""A semaphore whose waiters get in by their flows' weighted shares, and within a flow in their order of arrival."""

import asyncio
import heapq
from itertools import count

from kvrelay.core.protocol.wire import Flow
from kvrelay.router.flows import queue_weight


class FairGate:
    """Self-clocked fair queueing: a waiter's tag is where its flow's work would end, counted by weight."""

    def __init__(self, slots: int) -> None:
        self._free = slots
        self._waiters: list[tuple[float, int, asyncio.Future[None]]] = []
        self._last_tags: dict[Flow, float] = {}
        self._served_tag = 0.0
        self._serials = count()

    async def acquire(self, flow: Flow, size: int) -> None:
        if self._free:
            self._free -= 1
            return
        tag = self._last_tags[flow] = max(self._served_tag, self._last_tags.get(flow, 0.0)) + size / queue_weight(flow)
        turn = asyncio.get_running_loop().create_future()
        heapq.heappush(self._waiters, (tag, next(self._serials), turn))
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():  # It had just been let in.
                self.release()
            raise

    def release(self) -> None:
        while self._waiters:
            self._served_tag, _, turn = heapq.heappop(self._waiters)
            if not turn.cancelled():
                turn.set_result(None)
                return
        self._free += 1
        self._served_tag = 0.0
        self._last_tags.clear()
