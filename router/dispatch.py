"""A request's life across workers: sent, followed, cancelled, or sent elsewhere when its worker is lost."""

import random
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from kvrelay.core import wire
from kvrelay.core.errors import RequestError, UnavailableError
from kvrelay.router.policy import WorkerView, least_loaded

_MAX_ATTEMPTS = 3  # The request itself may be what kills its workers.


@dataclass(slots=True, eq=False)
class Flight:
    """A request that has been sent. Its owner is told of each change, and reads the rest from here."""

    request: wire.Request  # As last sent. `attempt` counts its migrations.
    on_tokens: Callable[[list[wire.Token], wire.FinishReason | None], None]
    on_error: Callable[[RequestError], None]
    decode: WorkerView
    prefill: WorkerView | None = None  # Until the first token.
    output: list[int] = field(default_factory=list)
    report: wire.Report | None = None  # Known from the first token on.
    prompt_scores: list[wire.Token] | None = None  # Likewise, if they were asked for.


class Dispatcher:
    def __init__(
        self,
        send: Callable[[str, wire.Message], None],
        clock: Callable[[], float],
        timeout_s: float,
        *,
        disaggregate: bool,
        rng: random.Random | None = None,
    ) -> None:
        self.workers: dict[str, WorkerView] = {}
        self._send = send
        self._clock = clock
        self._timeout_s = timeout_s
        self._disaggregate = disaggregate
        self._rng = rng or random.Random()
        self._flights: dict[str, Flight] = {}

    def set_members(self, members: list[wire.Member]) -> None:
        for member in members:
            self.workers.setdefault(member.id, WorkerView(member)).member = member
        self.tick()

    def is_live(self, worker: WorkerView) -> bool:
        return worker.member.state == "ready" and self._clock() - worker.heard_at <= self._timeout_s

    def live(self, role: wire.Role) -> list[WorkerView]:
        return [worker for worker in self.workers.values() if worker.member.role == role and self.is_live(worker)]

    def submit(
        self,
        request: wire.Request,
        on_tokens: Callable[[list[wire.Token], wire.FinishReason | None], None],
        on_error: Callable[[RequestError], None],
    ) -> Flight:
        if (decode := least_loaded(self.live("decode"), self._rng)) is None:
            raise UnavailableError("No decode worker is ready.")
        flight = Flight(request, on_tokens, on_error, decode, output=list(request.output))
        self._launch(flight)
        return flight

    def cancel(self, flight: Flight) -> None:
        """Does nothing if it has ended. The decode worker passes the word on to the prefill worker."""
        if flight.request.id in self._flights:
            self._land(flight)
            self._send(flight.decode.member.id, wire.Cancel(flight.request.key))

    def fail_all(self, error: RequestError) -> None:
        for flight in list(self._flights.values()):
            self.cancel(flight)
            flight.on_error(error)

    def receive(self, worker_id: str, message: wire.Message) -> None:
        worker = self.workers[worker_id]
        worker.heard_at = self._clock()
        match message:
            case wire.Status():
                worker.update(message)
            case wire.Outputs(outputs):
                for output in outputs:
                    flight = self._flights.get(output.key[0])
                    if flight and output.key[1] == flight.request.attempt:
                        self._accept(flight, output)

    def tick(self) -> None:
        lost = {worker_id for worker_id, worker in self.workers.items() if not self.is_live(worker)}
        for flight in list(self._flights.values()) if lost else ():
            for worker in (flight.decode, flight.prefill):
                if worker and worker.member.id in lost:
                    self._migrate(flight, f"Worker {worker.member.id} was lost")
                    break

    def _accept(self, flight: Flight, output: wire.Output) -> None:
        if output.position > len(flight.output):  # A connection broke, and took messages with it.
            self._migrate(flight, f"Tokens from worker {flight.decode.member.id} were lost")
            return
        tokens = output.tokens[len(flight.output) - output.position :]
        flight.output += [token.id for token in tokens]
        flight.report = output.report or flight.report
        flight.prompt_scores = flight.prompt_scores or output.prompt_scores
        self._release_prefill(flight)
        if output.finish:
            self._land(flight)
        if output.error:
            flight.on_error(RequestError(output.error))
        elif tokens or output.finish:
            flight.on_tokens(tokens, output.finish)

    def _migrate(self, flight: Flight, cause: str) -> None:
        self.cancel(flight)
        attempt = flight.request.attempt + 1
        decode = least_loaded(self.live("decode"), self._rng)
        if decode is None:
            flight.on_error(UnavailableError(f"{cause}, and no decode worker is left to take over."))
        elif attempt >= _MAX_ATTEMPTS:
            flight.on_error(UnavailableError(f"{cause}, on the last of {_MAX_ATTEMPTS} tries."))
        else:
            flight.request = replace(flight.request, output=list(flight.output), attempt=attempt)
            flight.decode = decode
            self._launch(flight)

    def _launch(self, flight: Flight) -> None:
        self._flights[flight.request.id] = flight
        flight.decode.booked += 1
        peer = None
        if self._disaggregate and (prefill := least_loaded(self.live("prefill"), self._rng)):
            flight.prefill, peer = prefill, wire.Peer(prefill.member.id, prefill.member.address)
            prefill.booked += 1
        self._send(flight.decode.member.id, wire.Submit(flight.request, peer))

    def _land(self, flight: Flight) -> None:
        del self._flights[flight.request.id]
        flight.decode.booked -= 1
        self._release_prefill(flight)

    @staticmethod
    def _release_prefill(flight: Flight) -> None:
        if flight.prefill:
            flight.prefill.booked -= 1
            flight.prefill = None
