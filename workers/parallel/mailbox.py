"""A rank's sockets: one that it listens on, and one to each rank that it writes to.

No socket is used in both directions, so any thread can send at once while one thread waits for messages.
"""

import threading
from typing import Generic, NamedTuple, TypeVar

import msgspec
import zmq

from kvrelay.core.protocol import sockets, wire

Message = TypeVar("Message")


class Lost(NamedTuple):
    rank: int


class Mailbox(Generic[Message]):
    """Only `send` is safe from other threads than the one that calls `receive`."""

    def __init__(self, host: str, secret: bytes, timeout_s: float, decoder: msgspec.msgpack.Decoder[Message]) -> None:
        self._decoder = decoder
        self._secret = secret
        self._timeout_s = timeout_s
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._inbox = self._context.socket(zmq.DEALER)
        self.address = sockets.listen(self._inbox, host, secret)
        self._poller = zmq.Poller()
        self._poller.register(self._inbox, zmq.POLLIN)
        self._links: dict[int, zmq.Socket[bytes]] = {}
        self._monitors: dict[int, zmq.Socket[bytes]] = {}
        self._sending = threading.Lock()

    @property
    def ranks(self) -> list[int]:
        """Those that are connected."""
        with self._sending:
            return list(self._links)

    def connect(self, rank: int, address: str) -> None:
        link = self._context.socket(zmq.DEALER)
        # ZeroMQ's own thread answers these pings, so a frozen process times out and a long step does not.
        link.heartbeat_ivl = int(wire.heartbeat_s(self._timeout_s) * 1000)
        link.heartbeat_timeout = int(min(self._timeout_s, 3600) * 1000)
        self._monitors[rank] = sockets.monitor(link, zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
        self._poller.register(self._monitors[rank], zmq.POLLIN)
        sockets.connect(link, address, self._secret)
        with self._sending:
            self._links[rank] = link

    def send(self, message: Message, rank: int | None = None) -> None:
        """To one rank, or to all. Nothing goes to a rank that is lost."""
        frame = msgspec.msgpack.encode(message)
        with self._sending:
            for receiver, link in self._links.items():
                if rank in (None, receiver):
                    link.send(frame)

    def receive(self, timeout_s: float) -> Message | Lost | None:
        ready = dict(self._poller.poll(int(timeout_s * 1000)))
        if self._inbox in ready:
            return self._decoder.decode(self._inbox.recv())
        for rank, monitor in self._monitors.items():
            if monitor in ready:
                self._disconnect(rank)
                return Lost(rank)
        return None

    def close(self) -> None:
        for rank in self.ranks:
            self._disconnect(rank)
        self._context.destroy(linger=0)

    def _disconnect(self, rank: int) -> None:
        self._poller.unregister(monitor := self._monitors.pop(rank))
        with self._sending:
            sockets.close_monitored(self._links.pop(rank), monitor)
