"""One turn of a worker's loop: after any event, it schedules steps and sends what is in the engine's outbox.

Like the engine, it has no I/O. The socket loop, trace replay and the tests each give it their own `Ports`.
"""

from typing import Protocol

from kvrelay.core.protocol.wire import Image
from kvrelay.kvtransfer.handoff import Read
from kvrelay.workers.engine.engine import Engine
from kvrelay.workers.engine.output_publisher import Links, OutputPublisher
from kvrelay.workers.engine.scheduling.adapter_slots import AdapterLoad
from kvrelay.workers.engine.scheduling.scheduler import ScheduledStep
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.step import Histories, Step
from kvrelay.workers.engine.tiers.copies import Copy


class Ports(Links, Protocol):
    """A worker's I/O. Each call returns at once, and any answer reaches the engine only after that."""

    def forward(self, step: Step) -> None:
        """Has the runner compute the step, after all that it was given before."""

    def sample(self, step: Step, histories: Histories) -> None:
        """Follows each `forward`. Answer with `Engine.finish_step`, in the order of the steps."""

    def read(self, read: Read) -> None:
        """Answer with `Engine.read_ended`."""

    def copy(self, copy: Copy) -> None:
        """Answer with `Engine.copy_ended`."""

    def forget(self, endpoint: bytes) -> None:
        """The transport may let go of that pool."""

    def load_adapter(self, load: AdapterLoad, /) -> None:
        """Answer with `Engine.adapter_loaded`."""

    def encode_image(self, image: Image, /) -> None:
        """Answer with `Engine.image_encoded`."""

    def stop_encoding(self) -> None:
        """The last image is no longer wanted. It must still be answered, if only with an error."""

    def make_matcher(self, sequence: Sequence) -> None:
        """Answer with `Engine.matcher_made`."""

    def advance_matcher(self, sequence: Sequence, token: int | None) -> None:
        """Has its matcher take the token and prepare a mask in the background. Answer: `Engine.matcher_advanced`."""

    def drop_matcher(self, sequence: Sequence) -> None:
        """The answer to `make_matcher` or `advance_matcher` is no longer needed."""


class Turn:
    def __init__(self, engine: Engine, ports: Ports, *, async_scheduling: bool) -> None:
        self.engine = engine
        self.publisher = OutputPublisher(engine)
        self._ports = ports
        # No more than two, since a prompt that arrives waits for all that are in flight.
        self._most_in_flight = 2 if async_scheduling else 1
        self._is_unsampled = False  # The newest step's sampling waits for the step before.

    def take(self) -> None:
        self.schedule()
        self.send()

    def schedule(self) -> None:
        engine = self.engine
        engine.start_imports()
        in_flight = engine.scheduler.in_flight
        if self._is_unsampled and len(in_flight) == 1:
            self._sample()
        while len(in_flight) < self._most_in_flight and (step := engine.start_step()):
            self._ports.forward(step)
            self._sample()
            engine.start_imports()  # Imports may have waited behind a prompt that is now in the step.

    def send(self) -> None:
        outbox, ports = self.engine.outbox, self._ports
        self.publisher.send(ports)
        while outbox.reads:
            ports.read(outbox.reads.popleft())
        if tiers := self.engine.tiers:
            for copy in tiers.start_copies():
                ports.copy(copy)
        adapters, images = self.engine.scheduler.adapters, self.engine.scheduler.images
        while adapters.loads:
            ports.load_adapter(adapters.loads.popleft())
        while images and images.wanted:
            ports.encode_image(images.wanted.popleft())
        if images and images.should_stop:
            images.should_stop = False
            ports.stop_encoding()
        while outbox.lost_endpoints:
            ports.forget(outbox.lost_endpoints.popleft())
        while outbox.matchers_wanted:
            ports.make_matcher(outbox.matchers_wanted.popleft())
        while outbox.matchers_behind:
            ports.advance_matcher(*outbox.matchers_behind.popleft())
        while outbox.matchers_unwanted:
            ports.drop_matcher(outbox.matchers_unwanted.popleft())

    def _sample(self) -> None:
        histories = _histories(newest := self.engine.scheduler.in_flight[-1])
        self._is_unsampled = histories is None
        if histories is not None:
            self._ports.sample(newest.step, histories)


def _histories(scheduled: ScheduledStep) -> Histories | None:
    """What the step's sampling needs. None while that depends on the step still before it."""
    needing = {}
    for chunk, sequence in zip(*scheduled, strict=True):
        if chunk.samples and (chunk.slack or sequence.needs_history) and not sequence.discards:
            if chunk.end > len(sequence.tokens):
                return None
            needing[chunk.row] = sequence
    return {row: sequence.history() for row, sequence in needing.items()}
