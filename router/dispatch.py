"""A request's life across workers: sent, followed, paused, cancelled, or sent elsewhere when its worker is lost."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from kvrelay.core import wire
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import OverloadedError, RequestError, UnavailableError
from kvrelay.core.hashing import BlockHash, BlockHasher
from kvrelay.router.fleet import Booking, Fleet, WorkerView
from kvrelay.router.policy import Plan, Policy

# The request itself may be what kills its workers. One that gets on between two losses is probably innocent.
_MAX_LOSSES_IN_A_ROW = 3
_MAX_LOSSES = 8
_PROGRESS_TOKENS = 16


@dataclass(slots=True, eq=False)
class Flight:
    """A request that has been accepted. Its owner is told of each change, and reads the rest from here."""

    request: wire.Request  # As last sent.
    on_tokens: Callable[[list[wire.Token], wire.FinishReason | None], None]
    on_error: Callable[[RequestError], None]
    names: list[BlockHash]  # Of its prompt's blocks.
    output: list[int]
    report: wire.Report | None = None  # Known from the first token on.
    prompt_scores: list[wire.Token] | None = None  # Likewise, if they were asked for.
    decode_worker: str = ""  # The latest.
    migrations: int = 0

    plan: Plan | None = None  # None while no worker has it.
    bookings: list[Booking] = field(default_factory=list)  # Until its decode worker has the whole prompt.
    paused: bool = False
    sent_at: float = 0.0
    heard_at: float = 0.0  # With no plan, when it lost its last.
    losses: list[int] = field(default_factory=list)  # The length of its output at each.


class Dispatcher:
    def __init__(
        self,
        config: ServeConfig,
        hasher: BlockHasher,
        send: Callable[[str, wire.Message], None],
        clock: Callable[[], float],
        rng: random.Random | None = None,
    ) -> None:
        self.fleet = Fleet(send, clock, config.worker_timeout_s)
        self.policy = Policy(self.fleet, config.router, config.disagg, hasher.block_size, clock, rng or random.Random())
        self.hasher = hasher
        self.closed = False  # Set to refuse new requests.
        self.flights: dict[str, Flight] = {}
        self._config = config
        self._send = send
        self._clock = clock
        self._queued: set[Flight] = set()  # Those with no token yet.

    def check_ready(self) -> None:
        if self.closed:
            raise UnavailableError("The server is shutting down.")
        if not any(self.fleet.open.values()):
            raise UnavailableError("No worker is ready.")

    def check_room(self) -> None:
        """Call it once for a client's request, so that its choices get in together or not at all."""
        self.check_ready()
        if len(self._queued) >= self._config.max_queued_requests:
            raise OverloadedError("Too many requests are waiting for their first token. Try again.")

    def submit(
        self,
        request: wire.Request,
        on_tokens: Callable[[list[wire.Token], wire.FinishReason | None], None],
        on_error: Callable[[RequestError], None],
        names: list[BlockHash] | None = None,
        beside: Flight | None = None,
    ) -> Flight:
        """`names` spares the hashing. `beside` has just been sent with the same prompt, and will share its prefill."""
        self.check_ready()
        flight = Flight(request, on_tokens, on_error, [] if names is None else names, list(request.output))
        self.hasher.extend(flight.names, request.prompt, request.cache_salt)
        request.names = b"".join(flight.names)
        self.flights[request.id] = flight
        self._queued.add(flight)
        self._launch(flight, beside.plan if beside else None)
        return flight

    def cancel(self, flight: Flight) -> None:
        """Does nothing if it has ended."""
        self._recall(flight)
        self._land(flight)

    def pause(self, flight: Flight) -> None:
        """Frees its worker until `resume`, which recomputes whatever the caches have lost by then."""
        self._recall(flight)
        self._queued.discard(flight)
        flight.paused = True

    def resume(self, flight: Flight) -> None:
        if flight.paused and flight.request.id in self.flights:
            flight.paused, flight.heard_at = False, self._clock()
            self._relaunch(flight)

    def fail_all(self, error: RequestError) -> None:
        for flight in list(self.flights.values()):
            self._fail(flight, error)

    def set_members(self, members: list[wire.Member]) -> None:
        gone = self.fleet.set_members(members)
        self._rescue()
        for worker in gone:
            self.fleet.discard(worker)

    def disconnected(self, worker_id: str) -> None:
        if (worker := self.fleet.workers.get(worker_id)) and worker.live:
            self.fleet.disconnected(worker)
            self._rescue()

    def tick(self) -> None:
        """Sends heartbeats and applies timeouts. Call it several times a second."""
        self.fleet.tick()
        self._rescue()

    def receive(self, worker_id: str, message: wire.Message) -> None:
        self.fleet.receive(self.fleet.workers[worker_id], message)
        match message:
            case wire.Outputs(outputs):
                for output in outputs:
                    if flight := self._current(output.key):
                        self._accept(flight, output)
            case wire.Progress(lengths):
                for key, length in lengths:
                    if (flight := self._current(key)) is None:
                        self._send(worker_id, wire.Cancel(key))  # The first was lost, or the worker was frozen.
                    elif self._follows(flight, length):
                        flight.heard_at = self._clock()

    def _current(self, key: wire.RequestKey) -> Flight | None:
        """An attempt that has been given up has no say in its stream, whatever its worker does later."""
        flight = self.flights.get(key[0])
        return flight if flight and flight.plan and flight.request.attempt == key[1] else None

    def _follows(self, flight: Flight, position: int) -> bool:
        if position > len(flight.output):  # A connection broke, and took messages with it.
            self._migrate(flight, f"Tokens from worker {flight.decode_worker} were lost")
            return False
        return True

    def _accept(self, flight: Flight, output: wire.Output) -> None:
        if not self._follows(flight, output.position):
            return
        tokens = output.tokens[len(flight.output) - output.position :]
        flight.output += [token.id for token in tokens]
        if report := output.report:
            if flight.report:  # Finding its own earlier work in a cache is no hit.
                report.cached_tokens = min(report.cached_tokens, flight.report.cached_tokens)
            flight.report = report
            if flight.prompt_scores is None:
                flight.prompt_scores = output.prompt_scores
            self._queued.discard(flight)
        # The first token of a hand-off comes before its KV. A worker reports its cache before its outputs.
        if flight.bookings and not (report and report.prefill_worker and tokens):
            self._unbook(flight)
        if output.finish:
            self.policy.note_holding_time(self._clock() - flight.sent_at)
            self._land(flight)
        if output.error:
            flight.on_error(RequestError(output.error))
        elif tokens or output.finish:
            flight.on_tokens(tokens, output.finish)

    def _rescue(self) -> None:
        for flight in list(self.flights.values()):
            if flight.paused or flight.request.id not in self.flights:  # Another's error may have cancelled it.
                continue
            if (plan := flight.plan) is None:
                self._relaunch(flight)
            elif not plan.decode.live:
                self._migrate(flight, f"Worker {plan.decode.member.id} was lost", blame=not _drained(plan.decode))
            elif plan.prefill and flight.bookings and not plan.prefill.live:
                self._migrate(flight, f"Worker {plan.prefill.member.id} was lost", blame=not _drained(plan.prefill))
            # By when the worker last spoke, or a frozen one would cost two tries: this, and then its loss.
            elif plan.decode.heard_at - flight.heard_at > self._config.worker_timeout_s:
                self._migrate(flight, f"Worker {flight.decode_worker} does not have the request")

    def _migrate(self, flight: Flight, cause: str, *, blame: bool = True) -> None:
        self._recall(flight)
        flight.migrations += 1
        losses = flight.losses
        losses += [len(flight.output)] * blame
        stuck = len(losses) >= _MAX_LOSSES_IN_A_ROW and losses[-1] - losses[-_MAX_LOSSES_IN_A_ROW] < _PROGRESS_TOKENS
        if stuck or len(losses) >= _MAX_LOSSES:
            self._fail(flight, UnavailableError(f"{cause}, on the last of {len(losses)} tries."))
        else:
            self._relaunch(flight)

    def _relaunch(self, flight: Flight) -> None:
        """With no worker to go to, it waits for one that is starting."""
        if any(self.fleet.open.values()):
            flight.request = replace(flight.request, output=list(flight.output), attempt=flight.request.attempt + 1)
            self._launch(flight)
            return
        config = self._config
        coming = any(worker.is_starting for worker in self.fleet.workers.values())
        patience_s = config.migration_timeout_s if coming else min(config.migration_timeout_s, config.worker_timeout_s)
        if self._clock() - flight.heard_at >= patience_s:
            self._fail(flight, UnavailableError(f"Worker {flight.decode_worker} was lost, and none could take over."))

    def _launch(self, flight: Flight, beside: Plan | None = None) -> None:
        request, size = flight.request, self.hasher.block_size
        num_tokens = len(request.prompt) + len(request.output)
        flight.plan = plan = self.policy.choose(flight.names, num_tokens, beside)
        assert plan is not None, "some worker is open"
        flight.decode_worker = plan.decode.member.id
        flight.sent_at = flight.heard_at = self._clock()
        for worker in filter(None, (plan.decode, plan.prefill)):
            depth = plan.depths[worker.slot]
            tokens = num_tokens - depth * size if worker is (plan.prefill or plan.decode) else 0
            booking = Booking(worker, request.id, tokens, -(-num_tokens // size), flight.names[depth:])
            flight.bookings.append(self.fleet.book(booking))
        peer = wire.Peer(plan.prefill.member.id, plan.prefill.member.address) if plan.prefill else None
        self._send(flight.decode_worker, wire.Submit(request, peer))

    def _recall(self, flight: Flight) -> None:
        """Takes it from its workers. The decode worker passes the word on to the prefill worker."""
        if flight.plan:
            self._send(flight.decode_worker, wire.Cancel(flight.request.key))
            self._unbook(flight)
            flight.plan, flight.heard_at = None, self._clock()

    def _land(self, flight: Flight) -> None:
        self._unbook(flight)
        flight.plan = None
        self.flights.pop(flight.request.id, None)
        self._queued.discard(flight)

    def _fail(self, flight: Flight, error: RequestError) -> None:
        if flight.request.id in self.flights:
            self.cancel(flight)
            flight.on_error(error)

    def _unbook(self, flight: Flight) -> None:
        while flight.bookings:
            self.fleet.unbook(flight.bookings.pop())


def _drained(worker: WorkerView) -> bool:
    return worker.status.draining or worker.member.state == "draining"
