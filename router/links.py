"""Connects a dispatcher to the workers' sockets, on the running event loop."""

import asyncio
import logging
import time
from dataclasses import dataclass

import zmq
import zmq.asyncio

from kvrelay.core import sockets, wire
from kvrelay.core.config import ServeConfig
from kvrelay.core.hashing import BlockHasher
from kvrelay.core.screening import is_sound
from kvrelay.core.tracebacks import without_messages
from kvrelay.router.dispatch import Dispatcher

logger = logging.getLogger(__name__)

_TICK_INTERVAL_S = 0.2


@dataclass(slots=True)
class _Link:
    address: str
    socket: zmq.asyncio.Socket
    monitor: zmq.asyncio.Socket
    tasks: list[asyncio.Task[None]]


class Router:
    def __init__(self, config: ServeConfig, secret: bytes) -> None:
        self.dispatcher = Dispatcher(config, BlockHasher(secret, config.block_size), self._send, time.monotonic)
        self.membership = wire.Membership()
        self._secret = secret
        self._timeout_s = config.worker_timeout_s
        self._context = zmq.asyncio.Context()
        self._links: dict[str, _Link] = {}
        self._schedule_tick()

    def set_membership(self, membership: wire.Membership) -> None:
        self.membership = membership
        wanted = {member.id: member.address for member in membership.workers if member.state in ("ready", "draining")}
        for worker_id, link in list(self._links.items()):
            if wanted.get(worker_id) != link.address:
                self._disconnect(worker_id)
        for worker_id in wanted.keys() - self._links.keys():
            self._connect(worker_id, wanted[worker_id])
        self.dispatcher.set_members(membership.workers)

    def close(self) -> None:
        self._timer.cancel()
        for worker_id in list(self._links):
            self._disconnect(worker_id)
        self._context.term()

    def _send(self, worker_id: str, message: wire.Message) -> None:
        if worker_id in self._links:
            self._links[worker_id].socket.send(wire.encode(message), zmq.NOBLOCK)  # Its queue has no limit.

    async def _listen(self, worker_id: str, socket: zmq.asyncio.Socket) -> None:
        while True:
            frame = await socket.recv()
            try:
                self._receive(worker_id, frame)
            except Exception as bug:  # Or this router would never hear the worker again.
                logger.error("A message from worker %s could not be handled.\n%s", worker_id, without_messages(bug))
            await asyncio.sleep(0)  # `recv` does not yield while messages wait, and streams must get their turn.

    def _receive(self, worker_id: str, frame: bytes) -> None:
        if (message := wire.decode(frame)) is None:
            logger.warning("Dropped a malformed message from worker %s.", worker_id)
        elif isinstance(message, wire.Status) and not is_sound(message):
            logger.warning("Dropped a status from worker %s, as its counts make no sense.", worker_id)
        else:
            self.dispatcher.receive(worker_id, message)

    async def _watch(self, worker_id: str, socket: zmq.asyncio.Socket, monitor: zmq.asyncio.Socket) -> None:
        """A killed worker's connection closes at once, so its streams need wait for no timeout and no controller."""
        while True:
            await monitor.recv_multipart()
            # Its last words come first: they may end streams, and would pass for a sign of life afterwards.
            while await socket.poll(0):  # noqa: ASYNC110
                await asyncio.sleep(0)
            await asyncio.sleep(0.001)
            self.dispatcher.disconnected(worker_id)

    def _schedule_tick(self) -> None:
        due_at = time.monotonic() + _TICK_INTERVAL_S
        self._timer = asyncio.get_running_loop().call_later(_TICK_INTERVAL_S, self._tick, due_at)

    def _tick(self, due_at: float) -> None:
        self._schedule_tick()
        # After a stall of our own, the workers' messages must be read before their silence is judged.
        if time.monotonic() - due_at < self._timeout_s / 4:
            self.dispatcher.tick()

    def _connect(self, worker_id: str, address: str) -> None:
        socket = self._context.socket(zmq.DEALER)
        monitor = sockets.monitor(socket, zmq.EVENT_DISCONNECTED)
        sockets.connect(socket, address, self._secret)
        work = self._listen(worker_id, socket), self._watch(worker_id, socket, monitor)
        self._links[worker_id] = _Link(address, socket, monitor, [asyncio.create_task(job) for job in work])

    def _disconnect(self, worker_id: str) -> None:
        link = self._links.pop(worker_id)
        for task in link.tasks:
            task.cancel()
        sockets.close_monitored(link.socket, link.monitor)
