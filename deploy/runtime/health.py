"""Heartbeats and timeouts that tell a frozen process from a busy one."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable
from contextlib import ExitStack
from functools import cache, reduce
from typing import Any

import zmq
from msgspec import Struct
from msgspec.structs import astuple, replace

from kvrelay.core.protocol import sockets, wire

POLL_S = 0.25
# A process that is starting may hold the GIL for long, while it loads a library from a cold disk.
STARTING_TIMEOUT_S = 60.0
DRAIN_MARGIN_S = 15.0  # For the last replies to get out, and for a controller that must first be replaced.

_context = cache(sockets.new_context)


class LostError(Exception):
    """A member has stopped serving. The message says how."""


class Silence:
    """How long a process has not been heard from. Time in which the listener itself was stalled does not count."""

    def __init__(self, timeout_s: float, clock: Callable[[], float] = time.monotonic) -> None:
        self.timeout_s = timeout_s
        self._clock = clock
        self.end()

    def end(self) -> None:
        self._seconds, self._checked_at = 0.0, self._clock()

    def is_too_long(self) -> bool:
        """Call it every `POLL_S`."""
        now = self._clock()
        self._seconds += min(now - self._checked_at, 2 * POLL_S)
        self._checked_at = now
        return self._seconds > self.timeout_s


async def raise_after(silence: Silence, what: str) -> None:
    while not silence.is_too_long():  # noqa: ASYNC110
        await asyncio.sleep(POLL_S)
    raise LostError(f"{what} for {silence.timeout_s:g} s")


async def watch_answers(actors: list[Any], silence: Silence) -> None:
    """Ends the silence whenever all of those have answered a call."""
    while True:
        await asyncio.gather(*(actor.locate.remote() for actor in actors))
        silence.end()
        await asyncio.sleep(1)


async def listen_to_engine(
    addresses: Iterable[str], secret: bytes, silence: Silence, hear: Callable[[wire.Status], None]
) -> None:
    """Ends the silence whenever each of a worker's data-parallel ranks has sent a status, and hears their sum.

    The engine's loop sends those, during a long step too.
    """
    with ExitStack() as stack:
        links = {address: stack.enter_context(_context().socket(zmq.DEALER)) for address in addresses}
        for address, link in links.items():
            sockets.connect(link, address, secret)
        statuses: dict[str, wire.Status] = {}
        while True:
            for link in links.values():
                link.send(wire.encode(wire.Subscribe()))
            await asyncio.sleep(POLL_S)
            for address, link in links.items():
                while link.poll(0):
                    if isinstance(status := wire.decode(link.recv()), wire.Status):
                        statuses[address] = status
            if len(statuses) == len(links):
                silence.end()
                hear(sum_of(list(statuses.values())))
                statuses.clear()


def sum_of(ranks: list[wire.Status]) -> wire.Status:
    """A worker's status, from those of its data-parallel ranks. Times add up too, although the ranks run at once."""
    total: wire.Status = reduce(_add, ranks)
    steps_s = (it.shortest_step_s for it in ranks if it.shortest_step_s)
    total = replace(total, block_bytes=ranks[0].block_bytes)
    return replace(total, draining=any(it.draining for it in ranks), shortest_step_s=min(steps_s, default=0.0))


def _add(first: Any, second: Any) -> Any:
    if first is None or second is None:  # Such as a tier that it lacks.
        return first or second
    if isinstance(first, dict):
        return {key: _add(first.get(key), second.get(key)) for key in first | second}
    return type(first)(*map(_add, astuple(first), astuple(second))) if isinstance(first, Struct) else first + second


def beat(host: str, secret: bytes) -> str:
    """Has the running event loop send heartbeats, and returns their address.

    A Ray call would not do: its threads can wait seconds for the GIL while a loop that is merely busy holds it.
    """
    loop, socket = asyncio.get_running_loop(), _context().socket(zmq.PUB)

    def send() -> None:
        socket.send(b"")
        loop.call_later(POLL_S, send)

    loop.call_soon(send)
    return sockets.listen(socket, host, secret)


async def listen_to_beats(address: str, secret: bytes, silence: Silence) -> None:
    with _context().socket(zmq.SUB) as link:
        link.subscribe(b"")
        sockets.connect(link, address, secret)
        while True:
            await asyncio.sleep(POLL_S)
            while link.poll(0):
                link.recv()
                silence.end()


async def race(*jobs: Coroutine[Any, Any, object]) -> None:
    """Ends as the first of them does, and cancels the rest."""
    tasks = [asyncio.create_task(job) for job in jobs]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        next(task for task in tasks if task.done()).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
