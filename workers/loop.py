"""Connects an engine to its sockets, its transport and its model.

One thread owns the engine and every socket. Steps run on a second thread, and reads and grammars on
others, so a cancel, an offer or a confirmation never waits for a step, nor a step for them.
"""

import logging
import socket
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future
from contextlib import suppress
from functools import partial

import zmq

from kvrelay.core import sockets, wire
from kvrelay.kvtransfer.transport import Transport
from kvrelay.workers.engine import Engine
from kvrelay.workers.guides import GuideMaker, MatcherGuide
from kvrelay.workers.sequence import Choice, Ending, Sequence, Step

logger = logging.getLogger(__name__)

RunStep = Callable[[Step], list[Choice]]

_STATUS_INTERVAL_S = 0.1  # While the status changes.
_TICK_INTERVAL_S = 0.25
_MAX_MESSAGES_PER_TURN = 256  # A flood on one socket must not keep the next step from starting.


class WorkerLoop:
    def __init__(
        self,
        engine: Engine,
        run_step: RunStep,
        model_thread: Executor,
        guides: GuideMaker,
        transport: Transport | None,
        host: str,
        secret: bytes,
    ) -> None:
        self._engine = engine
        self._run_step = run_step
        self._model_thread = model_thread
        self._guides = guides
        self._guides_in_making: dict[Sequence, Future[MatcherGuide | Ending]] = {}
        self._transport = transport
        self._secret = secret

        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._server = self._context.socket(zmq.ROUTER)
        self.address = sockets.listen(self._server, host, secret)
        self._peers: dict[wire.Peer, zmq.Socket[bytes]] = {}
        self._subscribers: dict[bytes, wire.Subscribe] = {}

        self._calls: deque[Callable[[], None]] = deque()  # From other threads.
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._poller = zmq.Poller()
        self._poller.register(self._server, zmq.POLLIN)
        self._poller.register(self._wake_reader.fileno(), zmq.POLLIN)

        self._stepping = False
        self._stopped = False
        self._sent_status = wire.Status()
        self._next_status = self._next_tick = 0.0

    def run(self) -> None:
        """Serves until `stop`. A step that raises ends the loop, since the device's state is then unknown."""
        try:
            while not self._stopped:
                self._receive()
                self._keep_time()
                self._engine.start_imports()
                if not self._stepping:
                    self._start_step()
                    self._engine.start_imports()  # The step may have taken a local prompt off the queue's head.
                self._send()
        finally:
            self._context.destroy(linger=0)
            self._wake_reader.close()
            self._wake_writer.close()

    def stop(self) -> None:
        self._stopped = True
        self._wake()

    def _receive(self) -> None:
        changed = self._engine.status() != self._sent_status
        deadline = min(self._next_tick, self._next_status) if changed else self._next_tick
        ready = dict(self._poller.poll(max(0, int((deadline - time.monotonic()) * 1000) + 1)))
        if self._wake_reader.fileno() in ready:
            self._wake_reader.recv(4096)
        while self._calls:
            self._calls.popleft()()
        if self._server in ready:
            for frames in _drain(self._server):
                match message := wire.decode(frames[-1]):
                    case wire.Subscribe():
                        self._subscribe(frames[0], message)
                    case None:
                        logger.warning("Dropped a malformed message of %d bytes.", len(frames[-1]))
                    case _:
                        self._engine.receive(frames[0], message)
        for peer, link in self._peers.items():
            for frames in _drain(link) if link in ready else ():
                if (message := wire.decode(frames[-1])) is not None:
                    self._engine.receive_from_peer(peer, message)

    def _subscribe(self, sender: bytes, subscription: wire.Subscribe) -> None:
        self._subscribers[sender] = subscription
        self._reply(sender, self._engine.status())
        if subscription.cache_events:
            self._reply(sender, self._engine.scheduler.pool.snapshot())

    def _keep_time(self) -> None:
        now = time.monotonic()
        ticked = now >= self._next_tick
        if ticked:
            self._next_tick = now + _TICK_INTERVAL_S
            self._engine.tick()
        # The status at each tick is the worker's heartbeat. Going idle is reported at once.
        status = self._engine.status()
        if ticked or (status != self._sent_status and (now >= self._next_status or not status.pinned_blocks)):
            self._next_status = now + _STATUS_INTERVAL_S
            self._sent_status = status
            events = self._engine.scheduler.pool.take_events()
            for subscriber, subscription in self._subscribers.items():
                self._reply(subscriber, self._sent_status)
                if events and subscription.cache_events:
                    self._reply(subscriber, events)

    def _start_step(self) -> None:
        if step := self._engine.start_step():
            self._stepping = True
            future = self._model_thread.submit(self._run_step, step)
            future.add_done_callback(partial(self._call_soon, self._finish_step, step))

    def _finish_step(self, step: Step, future: Future[list[Choice]]) -> None:
        self._stepping = False
        self._engine.finish_step(step, future.result())

    def _send(self) -> None:
        outbox = self._engine.outbox
        for frontend, outputs in outbox.outputs.items():
            self._reply(frontend, wire.Outputs(outputs))
        outbox.outputs.clear()
        while outbox.replies:
            self._reply(*outbox.replies.popleft())
        while outbox.to_peers:
            peer, message = outbox.to_peers.popleft()
            self._link_to(peer).send(wire.encode(message))
        while outbox.reads:
            read = outbox.reads.popleft()
            assert self._transport is not None
            self._transport.read(read, partial(self._call_soon, self._engine.read_ended, read.id))
        while outbox.guides_wanted:
            sequence = outbox.guides_wanted.popleft()
            self._guides_in_making[sequence] = future = self._guides.submit(sequence.request)
            future.add_done_callback(partial(self._call_soon, self._finish_guide, sequence))
        while outbox.guides_unwanted:
            if unwanted := self._guides_in_making.get(outbox.guides_unwanted.popleft()):
                unwanted.cancel()

    def _finish_guide(self, sequence: Sequence, future: Future[MatcherGuide | Ending]) -> None:
        del self._guides_in_making[sequence]
        if not future.cancelled():
            self._engine.guide_made(sequence, future.result())

    def _reply(self, receiver: bytes, message: wire.Message) -> None:
        self._server.send_multipart([receiver, wire.encode(message)])

    def _link_to(self, peer: wire.Peer) -> zmq.Socket[bytes]:
        if peer not in self._peers:
            self._peers[peer] = link = self._context.socket(zmq.DEALER)
            sockets.connect(link, peer.address, self._secret)
            self._poller.register(link, zmq.POLLIN)
        return self._peers[peer]

    def _call_soon(self, function: Callable[..., None], *args: object) -> None:
        """Has the loop's thread make the call. Safe from any thread."""
        self._calls.append(partial(function, *args))
        self._wake()

    def _wake(self) -> None:
        with suppress(OSError):  # Full, so the loop wakes anyway; or closed, so it has ended.
            self._wake_writer.send(b"\0")


def _drain(link: zmq.Socket[bytes]) -> list[list[bytes]]:
    messages: list[list[bytes]] = []
    with suppress(zmq.Again):
        while len(messages) < _MAX_MESSAGES_PER_TURN:
            messages.append(link.recv_multipart(zmq.NOBLOCK))
    return messages
