"""A scheduler's sockets: one that frontends and peers connect to, and a link to each worker that it asks for KV."""

import logging
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from typing import NamedTuple

import zmq

from kvrelay.core.protocol import sockets, wire
from kvrelay.core.protocol.membership import Limits
from kvrelay.core.protocol.screening import fault_in
from kvrelay.workers.engine.output_publisher import OutputPublisher

logger = logging.getLogger(__name__)

LAST_WORDS_MS = 1000  # How long a drained worker may take to get its last messages out.
_MAX_READING_S = 0.005  # In one turn. A flood on one socket must not keep the next step from starting.


class _PeerLink(NamedTuple):
    socket: zmq.Socket[bytes]
    monitor: zmq.Socket[bytes]


class Endpoint:
    """Implements `Links`. One thread polls, and makes every call."""

    def __init__(
        self,
        publisher: OutputPublisher,
        context: zmq.Context[zmq.Socket[bytes]],
        poller: zmq.Poller,
        host: str,
        secret: bytes,
        limits: Limits,
        *,
        hands_off: bool,
    ) -> None:
        self._publisher = publisher
        self._engine = publisher.engine
        self._context = context
        self._poller = poller
        self._secret = secret
        self._limits = limits
        self._hands_off = hands_off
        self._server = context.socket(zmq.ROUTER)
        self._server.router_mandatory = True  # A message to a closed connection then raises.
        self.address = sockets.listen(self._server, host, secret)
        self._peers: dict[wire.Peer, _PeerLink] = {}
        poller.register(self._server, zmq.POLLIN)

    def receive(self, ready: Container[object]) -> None:
        """Gives the engine the messages of those of its sockets that the poller has found ready."""
        for frames in read_all(self._server) if self._server in ready else ():
            if (message := self._screen(frames[-1], frames[0])) is not None:
                self._publisher.receive(frames[0], message)
        for peer, link in list(self._peers.items()):
            broke = link.monitor in ready
            for frames in read_all(link.socket) if broke or link.socket in ready else ():
                if (message := self._screen(frames[-1])) is not None:
                    self._engine.receive_from_peer(peer, message)
            if broke:
                self._drop_link(peer)

    def reply(self, receiver: bytes, message: wire.Message) -> bool:
        try:
            self._server.send_multipart([receiver, wire.encode(message)])
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        return True

    def send(self, peer: wire.Peer, message: wire.Message) -> None:
        sockets.send(self.link_to(peer), wire.encode(message))

    def link_to(self, peer: wire.Peer) -> zmq.Socket[bytes]:
        if peer not in self._peers:
            link = self._context.socket(zmq.DEALER)
            # ZeroMQ's own pings close the connection to a peer whose machine has vanished.
            link.heartbeat_ivl, link.heartbeat_timeout = 1000, int(min(self._engine.timeout_s, 3600) * 1000)
            monitor = sockets.monitor(link, zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
            sockets.connect(link, peer.address, self._secret)
            self._peers[peer] = _PeerLink(link, monitor)
            for watched in (link, monitor):
                self._poller.register(watched, zmq.POLLIN)
        return self._peers[peer].socket

    def close_links(self) -> None:
        """Call it before the context is destroyed."""
        while self._peers:
            sockets.close_monitored(*self._peers.popitem()[1])

    def _screen(self, frame: bytes, sender: bytes = b"") -> wire.Message | None:
        """Decodes and validates a message. None if it is invalid, and the sender of an invalid request is told why."""
        message = None
        with suppress(RecursionError):  # msgspec follows nesting in the fields that it skips.
            message = wire.decode(frame)
        if message is None:
            logger.warning("Dropped a malformed message of %d bytes.", len(frame))
            return None
        if (fault := fault_in(message, self._limits, self._engine.block_size)) is None:
            if isinstance(message, wire.Submit) and not self._hands_off:
                message.prefill, message.plan = None, wire.FetchPlan()
            return message
        reason = f"The worker could make no sense of the message's {fault}."
        logger.warning("Dropped a %s. %s", type(message).__name__, reason)
        if sender and isinstance(message, wire.Submit):
            refusal = wire.Output(message.request.key, len(message.request.output), [], "error", error=reason)
            self._engine.outbox.outputs[sender].append(refusal)
        elif sender and isinstance(message, wire.Prefill):
            self._engine.outbox.replies.append((sender, wire.Revoked(message.request.key, reason)))
        elif sender and isinstance(message, wire.Pull):
            self._engine.outbox.replies.append((sender, wire.Revoked(message.key, reason)))
        return None

    def _drop_link(self, peer: wire.Peer) -> None:
        link = self._peers.pop(peer)
        for watched in link:
            self._poller.unregister(watched)
        sockets.close_monitored(*link)
        self._engine.peer_lost(peer)


def read_all(link: zmq.Socket[bytes]) -> Iterator[list[bytes]]:
    deadline = time.monotonic() + _MAX_READING_S
    while time.monotonic() < deadline:
        try:
            frames = link.recv_multipart(zmq.NOBLOCK)
        except zmq.Again:
            return
        yield frames
