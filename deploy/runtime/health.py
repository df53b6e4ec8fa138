"""Heartbeats and timeouts that tell a frozen process from a busy one."""

import asyncio
import time
from collections.abc import Callable, Coroutine
from functools import cache
from typing import Any

import zmq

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


async def listen_to_engine(address: str, secret: bytes, silence: Silence, hear: Callable[[wire.Status], None]) -> None:
    """Ends the silence at each status. The engine's loop sends those, during a long step too."""
    with _context().socket(zmq.DEALER) as link:
        sockets.connect(link, address, secret)
        while True:
            link.send(wire.encode(wire.Subscribe()))
            await asyncio.sleep(POLL_S)
            while link.poll(0):
                if isinstance(status := wire.decode(link.recv()), wire.Status):
                    silence.end()
                    hear(status)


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
