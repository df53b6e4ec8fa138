"""Carries each frontend's reports to all the others. No one waits for an answer."""

import asyncio
from collections.abc import Callable

import msgspec
import zmq

from kvrelay.core.protocol import sockets
from kvrelay.frontend.rate_limits.limiter import Report

_decoder = msgspec.msgpack.Decoder(Report)


class Gossip:
    def __init__(self, node: str, secret: bytes, on_report: Callable[[Report], None]) -> None:
        self._secret = secret
        self._on_report = on_report
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._out, self._in = self._context.socket(zmq.PUB), self._context.socket(zmq.SUB)
        self.address = sockets.listen(self._out, node, secret)
        self._in.subscribe(b"")
        self._peers: set[str] = set()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(self._in.fileno(), self.read)

    @property
    def has_peers(self) -> bool:
        return bool(self._peers)

    def set_peers(self, addresses: set[str]) -> None:
        addresses = addresses - {"", self.address}
        for address in self._peers - addresses:
            self._in.disconnect(address)
        for address in addresses - self._peers:
            sockets.connect(self._in, address, self._secret)
        self._peers = addresses
        self.read()  # Any call on the socket may use up its descriptor's signal.

    def send(self, report: Report) -> None:
        if self._peers:
            self._out.send(msgspec.msgpack.encode(report))

    def read(self) -> None:
        """Takes all that has arrived."""
        while self._peers and sockets.has_message(self._in):
            self._on_report(_decoder.decode(self._in.recv()))

    def close(self) -> None:
        self._peers = set()
        self._loop.remove_reader(self._in.fileno())
        self._context.destroy(linger=0)
