"""Connects an engine to its sockets, its transport and its model.

One thread owns the engine and every socket. A second launches steps and a third waits for their results. KV reads,
copies and grammars have their own threads. So no message waits for a step, and no step waits for any of those.
"""

import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from math import inf
from typing import Any, cast

import zmq
from msgspec.structs import replace

from kvrelay.core.protocol import sockets, wire
from kvrelay.core.protocol.membership import Limits
from kvrelay.kvtransfer.handoff import Read
from kvrelay.kvtransfer.transport import Transport
from kvrelay.workers.engine.engine import Engine
from kvrelay.workers.engine.output_publisher import OutputPublisher
from kvrelay.workers.engine.scheduling.adapter_slots import AdapterLoad, AdapterLoader
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.step import (
    DraftingRunner,
    Finish,
    Histories,
    PendingResult,
    Step,
    StepRunner,
    needs_runners_drafts,
)
from kvrelay.workers.engine.tiers.copies import Copier, Copy
from kvrelay.workers.engine.turn import Turn
from kvrelay.workers.loop.endpoint import LAST_WORDS_MS, Endpoint
from kvrelay.workers.loop.link_probe import Probe
from kvrelay.workers.loop.preparation import EncoderThread
from kvrelay.workers.sampling.grammar_matcher import LLGuidanceMatcher, MatcherFactory
from kvrelay.workers.sampling.step_masks import StepMasks


class StuckStepError(RuntimeError):
    """The model's thread is still in the step, so only the end of the process frees the device."""


class WorkerLoop:
    """Implements `Ports` with real sockets and threads."""

    def __init__(
        self,
        engine: Engine,
        runner: StepRunner,
        model_thread: Executor,
        matchers: MatcherFactory,
        transport: Transport | None,
        host: str,
        secret: bytes,
        limits: Limits,
        step_timeout_s: float = inf,
        async_scheduling: bool = True,
        copier: Copier | None = None,
        adapters: AdapterLoader | None = None,
        images: EncoderThread | None = None,
    ) -> None:
        self._engine = engine
        self._turn = Turn(engine, self, async_scheduling=async_scheduling)
        self._publisher = self._turn.publisher
        self._step_timeout_s = step_timeout_s
        self._runner = runner
        self._model_thread = model_thread
        self._result_thread = ThreadPoolExecutor(1, "results")
        self._matchers = matchers
        self._matcher_work: dict[Sequence, Future[LLGuidanceMatcher | Finish]] = {}
        self._transport = transport
        self._copier = copier
        self._adapters = adapters
        self._images = images

        context, self._poller = sockets.new_context(), zmq.Poller()
        try:
            self._endpoint = Endpoint(
                self._publisher, context, self._poller, host, secret, limits, hands_off=transport is not None
            )
        except BaseException:
            context.destroy(linger=0)
            raise
        self.address = self._endpoint.address

        self._calls: deque[Callable[[], None]] = deque()  # From other threads.
        self._wake_reader, self._wake_writer = socket.socketpair()
        self._wake_writer.setblocking(False)
        self._poller.register(self._wake_reader.fileno(), zmq.POLLIN)

        self._stop_at = inf
        self._running = threading.Lock()
        # A finalizer, because a context that is collected together with its open sockets waits for them for ever.
        self._close_sockets = weakref.finalize(
            self, _close_sockets, context, self._endpoint, self._publisher, self._wake_reader, self._wake_writer
        )
        self._close_sockets.atexit = False  # A daemon thread may still be using them.

    @property
    def addresses(self) -> list[str]:
        return [self.address]

    def run(self) -> None:
        """Serves until `stop` or the end of a drain.

        A step that raises or never ends raises here, since the device's state is then unknown.
        """
        engine, timeout_s = self._engine, self._step_timeout_s
        with self._running:
            try:
                while time.monotonic() < self._stop_at and not self._publisher.is_drained:
                    self._receive()
                    if engine.scheduler.in_flight and engine.clock() - engine.step_began_at > timeout_s:
                        raise StuckStepError(f"A step has run for more than --step-timeout-s ({timeout_s:g} s).")
                    self._turn.take()
            finally:
                self._result_thread.shutdown(wait=False, cancel_futures=True)
                self._close_sockets()

    def close(self) -> None:
        """Ends `run` and waits for that. The sockets are then closed, even if it never ran."""
        self.stop()
        with self._running:
            self._close_sockets()

    def stop(self) -> None:
        self._stop_at = -inf
        self._wake()

    def drain(self, timeout_s: float) -> None:
        """Ends `run` once its requests are done and no peer reads its blocks. At the timeout, the rest migrate.

        Safe from any thread, and from a signal handler.
        """
        self._stop_at = min(self._stop_at, time.monotonic() + timeout_s)
        self._call_soon(self._publisher.drain)

    def fail(self, error: Exception) -> None:
        """Makes `run` raise it, during a step too. Safe from any thread."""

        def throw() -> None:
            raise error

        self._call_soon(throw)

    def probe(self, peer: wire.Peer, endpoint: bytes, peer_blocks: int) -> Future[float]:
        """Measures the link from a peer's pool, in bytes a second. Safe from any thread."""
        assert self._transport is not None
        scratch = self._engine.scheduler.pool.num_blocks  # A rank's transport has one block more than its pool.
        probe = Probe(self._transport, scratch, self._engine.block_bytes, self._call_soon)

        def start() -> None:
            self._endpoint.link_to(peer)  # When it breaks, we learn of the peer's death even with no hand-off.
            self._engine.peer_probed(peer, endpoint)
            probe.start(endpoint, peer_blocks)

        self._call_soon(start)
        return probe.result

    def forward(self, step: Step) -> None:
        self._model_thread.submit(self._runner.forward, step).add_done_callback(self._raise_if_failed)

    def sample(self, step: Step, histories: Histories) -> None:
        start_masks = partial(StepMasks, histories=histories, threads=self._matchers.step_threads)
        lacks_drafts = needs_runners_drafts(step, histories)
        early_masks = start_masks(step) if histories and not lacks_drafts else None

        def launch() -> tuple[PendingResult, frozenset[int]]:
            drafted = cast(DraftingRunner, self._runner).with_drafts(step) if lacks_drafts else step
            masks = start_masks(drafted) if lacks_drafts else early_masks
            late = masks.wait() if masks else frozenset()
            ready = {row: it for row, it in histories.items() if row not in late} if late else histories
            return self._runner.sample(drafted, ready), late

        def finish() -> None:  # One job, so that results cannot pass each other on their way to the loop.
            pending, late = launched.result()
            self._call_soon(self._engine.finish_step, replace(pending.wait(), late_rows=late))

        launched = self._model_thread.submit(launch)
        self._result_thread.submit(finish).add_done_callback(self._raise_if_failed)

    def reply(self, receiver: bytes, message: wire.Message) -> bool:
        return self._endpoint.reply(receiver, message)

    def send(self, peer: wire.Peer, message: wire.Message) -> None:
        self._endpoint.send(peer, message)

    def read(self, read: Read) -> None:
        assert self._transport is not None
        self._transport.read(read, partial(self._call_soon, self._engine.read_ended, read.id))

    def copy(self, copy: Copy) -> None:
        assert self._copier is not None
        self._copier.copy(copy, partial(self._call_soon, self._engine.copy_ended, copy.id))

    def forget(self, endpoint: bytes) -> None:
        assert self._transport is not None
        self._transport.forget(endpoint)

    def load_adapter(self, load: AdapterLoad) -> None:
        assert self._adapters is not None
        self._adapters.load(load, partial(self._call_soon, self._engine.adapter_loaded, load.slot))

    def encode_image(self, image: wire.Image) -> None:
        assert self._images is not None
        self._images.encode(image, partial(self._call_soon, self._engine.image_encoded))

    def stop_encoding(self) -> None:
        assert self._images is not None
        self._images.stop()

    def make_matcher(self, sequence: Sequence) -> None:
        self._matcher_work[sequence] = future = self._matchers.submit(sequence)
        future.add_done_callback(partial(self._call_soon, self._finish_matcher, sequence))

    def advance_matcher(self, sequence: Sequence, token: int | None) -> None:
        self._matcher_work[sequence] = future = self._matchers.advance(sequence, token)
        future.add_done_callback(partial(self._call_soon, self._finish_matcher, sequence))

    def drop_matcher(self, sequence: Sequence) -> None:
        if unwanted := self._matcher_work.get(sequence):
            unwanted.cancel()

    def _receive(self) -> None:
        ready = dict(self._poller.poll(max(0, int((self._publisher.due_at - time.monotonic()) * 1000) + 1)))
        if self._wake_reader.fileno() in ready:
            self._wake_reader.recv(4096)
        while self._calls:
            self._calls.popleft()()
        self._endpoint.receive(ready)

    def _raise_if_failed(self, work: Future[Any]) -> None:
        if not work.cancelled() and work.exception():
            self._call_soon(work.result)

    def _finish_matcher(self, sequence: Sequence, future: Future[LLGuidanceMatcher | Finish]) -> None:
        del self._matcher_work[sequence]
        if future.cancelled():
            return
        if (matcher := future.result()) is sequence.matcher:
            self._engine.matcher_advanced(sequence)
        else:
            self._engine.matcher_made(sequence, matcher)

    def _call_soon(self, function: Callable[..., None], *args: object) -> None:
        """Has the loop's thread make the call. Safe from any thread."""
        self._calls.append(partial(function, *args))
        self._wake()

    def _wake(self) -> None:
        with suppress(OSError):  # Full, so the loop wakes anyway; or closed, so it has ended.
            self._wake_writer.send(b"\0")


def _close_sockets(
    context: zmq.Context[zmq.Socket[bytes]], endpoint: Endpoint, publisher: OutputPublisher, *others: socket.socket
) -> None:
    endpoint.close_links()
    context.destroy(linger=LAST_WORDS_MS if publisher.is_drained else 0)
    for other in others:
        other.close()
