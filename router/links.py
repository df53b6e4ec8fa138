"""Connects a dispatcher to the workers' sockets, on the running event loop."""

import asyncio
import logging
import time

import zmq
import zmq.asyncio

from kvrelay.core import sockets, wire
from kvrelay.router.dispatch import Dispatcher

logger = logging.getLogger(__name__)

_TICK_INTERVAL_S = 0.5


class Router:
    def __init__(self, secret: bytes, timeout_s: float, *, disaggregate: bool) -> None:
        self.dispatcher = Dispatcher(self._send, time.monotonic, timeout_s, disaggregate=disaggregate)
        self.membership = wire.Membership()
        self._secret = secret
        self._context = zmq.asyncio.Context()
        self._links: dict[str, tuple[zmq.asyncio.Socket, asyncio.Task[None]]] = {}
        self._timer = asyncio.get_running_loop().call_later(_TICK_INTERVAL_S, self._tick)

    def set_membership(self, membership: wire.Membership) -> None:
        self.membership = membership
        self.dispatcher.set_members(membership.workers)
        for member in membership.workers:
            if member.state == "lost":
                self._disconnect(member.id)
            elif member.address and member.id not in self._links:
                link = self._context.socket(zmq.DEALER)
                sockets.connect(link, member.address, self._secret)
                self._links[member.id] = link, asyncio.create_task(self._listen(member.id, link))
                self._send(member.id, wire.Subscribe())

    def close(self) -> None:
        self._timer.cancel()
        for worker_id in list(self._links):
            self._disconnect(worker_id)
        self._context.term()

    def _send(self, worker_id: str, message: wire.Message) -> None:
        if worker_id in self._links:
            self._links[worker_id][0].send(wire.encode(message), zmq.NOBLOCK)  # Its queue has no limit.

    async def _listen(self, worker_id: str, link: zmq.asyncio.Socket) -> None:
        while True:
            if (message := wire.decode(await link.recv())) is None:
                logger.warning("Dropped a malformed message from worker %s.", worker_id)
            else:
                self.dispatcher.receive(worker_id, message)
            await asyncio.sleep(0)  # `recv` does not yield while messages wait, and streams must get their turn.

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_TICK_INTERVAL_S, self._tick)
        self.dispatcher.tick()

    def _disconnect(self, worker_id: str) -> None:
        if worker_id in self._links:
            link, listener = self._links.pop(worker_id)
            listener.cancel()
            link.close()
