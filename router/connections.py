"""Connects a dispatcher to the workers' sockets, on the running event loop."""

import asyncio
import logging
import time
from collections.abc import Callable
from functools import partial
from math import inf

import zmq

from kvrelay.core.config import ServeConfig
from kvrelay.core.process.tracebacks import without_messages
from kvrelay.core.protocol import sockets, wire
from kvrelay.core.protocol.block_hashes import BlockHasher
from kvrelay.core.protocol.membership import Limits, Member
from kvrelay.core.protocol.screening import is_sound
from kvrelay.router.counts import RouterCounts
from kvrelay.router.dispatch import Dispatcher

logger = logging.getLogger(__name__)

_TICK_INTERVAL_S = 0.2
_MAX_READING_S = 0.002  # From one worker in one turn of the loop, since streams must get their turn too.


class _Link:
    """Reads many messages a turn. At one a turn, as with `zmq.asyncio`, a busy loop falls ever further behind.

    ZeroMQ's descriptor signals only a change, and any call on the socket may use that signal up. So every
    use ends either with an empty socket or with another read arranged.
    """

    def __init__(
        self,
        socket: zmq.Socket[bytes],
        address: str,
        secret: bytes,
        on_frame: Callable[[bytes], None],
        on_break: Callable[[], None],
    ) -> None:
        self.address = address
        self.behind_since = inf  # Since when it has had more messages than time to read them.
        self._socket = socket
        self._on_frame = on_frame
        self._on_break = on_break
        self._broke = False
        self._loop = asyncio.get_running_loop()
        self._monitor = sockets.monitor(socket, zmq.EVENT_DISCONNECTED)
        sockets.connect(socket, address, secret)
        self._loop.add_reader(socket.fileno(), self._read)
        self._loop.add_reader(self._monitor.fileno(), self._watch)
        self._next_read: asyncio.Handle | None = None
        self._watch()
        self._read_soon()

    def send(self, frame: bytes) -> None:
        sockets.send(self._socket, frame)
        self._read_soon()

    def close(self) -> None:
        if self._next_read:
            self._next_read.cancel()
        for socket in (self._socket, self._monitor):
            self._loop.remove_reader(socket.fileno())
        sockets.close_monitored(self._socket, self._monitor)

    def _read_soon(self) -> None:
        self._next_read = self._next_read or self._loop.call_soon(self._read)

    def _read(self) -> None:
        if self._next_read:
            self._next_read.cancel()
        self._next_read, began = None, time.monotonic()
        while sockets.has_message(self._socket):
            if time.monotonic() - began > _MAX_READING_S:
                self.behind_since = min(self.behind_since, began)
                self._read_soon()
                return
            self._on_frame(self._socket.recv())
        self.behind_since = inf
        # A dead worker's last messages are read first: they may end streams, and later would make it seem alive.
        if self._broke:
            self._broke = False
            self._on_break()

    def _watch(self) -> None:
        """A killed worker's connection closes at once, so its streams move without waiting for a timeout."""
        while sockets.has_message(self._monitor):
            self._monitor.recv_multipart()
            self._broke = True
            self._read_soon()


class Router:
    def __init__(self, config: ServeConfig, secret: bytes, counts: RouterCounts | None = None) -> None:
        hasher = BlockHasher(secret, config.block_size)
        self.dispatcher = Dispatcher(config, hasher, self._send, time.monotonic, counts=counts)
        self._secret = secret
        self._timeout_s = config.worker_timeout_s
        self._context = sockets.new_context()
        self._links: dict[str, _Link] = {}
        self._schedule_tick()

    def set_limits(self, limits: Limits) -> None:
        self.dispatcher.set_hasher(BlockHasher(limits.hash_key or self._secret, limits.block_size))

    def set_members(self, workers: list[Member]) -> None:
        serving = (member for member in workers if member.state in ("ready", "draining"))
        wanted = {target: address for member in serving for target, address in member.targets.items()}
        for worker_id, link in list(self._links.items()):
            if wanted.get(worker_id) != link.address:
                self._links.pop(worker_id).close()
        for worker_id in wanted.keys() - self._links.keys():
            self._connect(worker_id, wanted[worker_id])
        self.dispatcher.set_members(workers)

    def close(self) -> None:
        self._timer.cancel()
        while self._links:
            self._links.popitem()[1].close()
        self._context.term()

    def _connect(self, worker_id: str, address: str) -> None:
        on_frame, on_break = partial(self._receive, worker_id), partial(self.dispatcher.disconnected, worker_id)
        self._links[worker_id] = _Link(self._context.socket(zmq.DEALER), address, self._secret, on_frame, on_break)

    def _send(self, worker_id: str, message: wire.Message) -> None:
        if link := self._links.get(worker_id):
            link.send(wire.encode(message))

    def _receive(self, worker_id: str, frame: bytes) -> None:
        try:
            if (message := wire.decode(frame)) is None:
                logger.warning("Dropped a malformed message from worker %s.", worker_id)
            elif isinstance(message, wire.Status) and not is_sound(message):
                logger.warning("Dropped a status from worker %s, as its counts make no sense.", worker_id)
            else:
                self.dispatcher.receive(worker_id, message)
        except Exception as bug:  # The messages behind it must still be read.
            logger.error("A message from worker %s could not be handled.\n%s", worker_id, without_messages(bug))

    def _schedule_tick(self) -> None:
        due_at = time.monotonic() + _TICK_INTERVAL_S
        self._timer = asyncio.get_running_loop().call_later(_TICK_INTERVAL_S, self._tick, due_at)

    def _tick(self, due_at: float) -> None:
        """After a stall or a backlog of our own, the workers' messages must be read before their silence is judged."""
        self._schedule_tick()
        lately = time.monotonic() - self._timeout_s / 4
        if due_at > lately and all(link.behind_since > lately for link in self._links.values()):
            self.dispatcher.tick()
        else:
            self.dispatcher.fleet.send_heartbeats()
