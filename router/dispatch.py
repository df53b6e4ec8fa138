"""A request's life across workers: sent, followed, paused, cancelled, or sent elsewhere when its worker is lost."""

import random
from array import array
from collections.abc import Callable
from operator import attrgetter

from msgspec.structs import replace

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import InvalidRequestError, OverloadedError, RequestError, UnavailableError
from kvrelay.core.protocol import wire
from kvrelay.core.protocol.block_hashes import BlockHash, BlockHasher
from kvrelay.router.counts import RouterCounts
from kvrelay.router.fleet import Booking, Fleet
from kvrelay.router.losses import Blame
from kvrelay.router.policy import Policy
from kvrelay.router.request_state import Flight, shared_workers

# What one client's request may have waiting for first tokens. Others get their turns in between.
_SHARE_S = 0.5  # Of prompt work, for each worker.
_SHARE_TOKENS = 2**18  # With the copies for further choices, which are only sent and read.


class Dispatcher:
    def __init__(
        self,
        config: ServeConfig,
        hasher: BlockHasher,
        send: Callable[[str, wire.Message], None],
        clock: Callable[[], float],
        rng: random.Random | None = None,
        counts: RouterCounts | None = None,
    ) -> None:
        self.fleet = Fleet(send, clock, config.worker_timeout_s)
        self.policy = Policy(self.fleet, config.router, config.disagg, hasher.block_size, clock, rng or random.Random())
        self.hasher = hasher
        self.closed = False  # Set to refuse new requests.
        self.flights: dict[str, Flight] = {}
        self.counts = counts or RouterCounts()
        self._config = config
        self._send = send
        self._clock = clock
        self._queued: set[Flight] = set()  # Those with no token yet.

    @property
    def num_queued(self) -> int:
        return len(self._queued)

    def configure(self, config: ServeConfig) -> None:
        """For settings that differ only in what leaves the workers as they are."""
        self._config, self.policy.mode, self.policy.disagg = config, config.router, config.disagg

    def check_ready(self) -> None:
        if self.closed:
            raise UnavailableError("The server is shutting down.")
        if not any(self.fleet.open.values()):
            raise UnavailableError("No worker is ready.")

    def check_room(self, choices: int = 1) -> None:
        """Call it once for a client's request, so that its choices get in together or not at all.

        A request with one choice counts only the first choices that wait, so a batch cannot keep it out.
        """
        self.check_ready()
        count, most = len(self._queued), self._config.max_queued_requests
        if choices == 1 and count >= most:
            count -= sum(flight in self._queued for flight in self.flights.values() if flight.choice)
        if count >= most:
            raise OverloadedError("Too many requests are waiting for their first token. Try again.")

    def submit(
        self,
        request: wire.Request,
        on_tokens: Callable[[list[wire.Token], wire.FinishReason | None], None],
        on_error: Callable[[RequestError], None],
        names: list[BlockHash] | None = None,
        beside: Flight | None = None,
        group: list[Flight] | None = None,
    ) -> Flight:
        """`names` spares the hashing. `beside` has the same prompt, and will share its prefill.

        It is added to `group`, whose flights are sent a few at a time.
        """
        self.check_ready()
        names, arrived_at = [] if names is None else names, group[0].arrived_at if group else self._clock()
        flight = Flight(request, on_tokens, on_error, names, array("q", request.output), arrived_at, len(group or ()))
        self.hasher.extend(flight.names, request.prompt, request.cache_salt)
        request.names = beside.request.names if beside else b"".join(flight.names)
        flight.beside = beside
        self.flights[request.id] = flight
        self._queued.add(flight)
        if group is None:
            self._launch(flight)
        else:
            flight.group, flight.held = group, True
            group.append(flight)
            self._release(group)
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
            flight.paused, flight.heard_at, flight.token_at = False, self._clock(), None
            if flight.report is None:
                self._queued.add(flight)
            self._relaunch(flight)

    def redirect(self, flight: Flight, output: list[int], params: wire.SamplingParams) -> None:
        """Has it go on from another output, as a migration would. Call it from `on_tokens`, even for its last."""
        self._recall(flight)
        self.flights[flight.request.id] = flight
        flight.request, flight.output = replace(flight.request, params=params), array("q", output)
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
        self.fleet.receive(worker := self.fleet.workers[worker_id], message)
        match message:
            case wire.Outputs(outputs):
                self._take_step(outputs, worker.heard_at)
            case wire.Isolated(key) if flight := self._current(key):
                flight.losses.is_isolated = True
            case wire.Progress(lengths):
                for key, length in lengths:
                    if (flight := self._current(key)) is None:
                        self._send(worker_id, wire.Cancel(key))  # The first was lost, or the worker was frozen.
                    elif self._follows(flight, length):
                        flight.heard_at = self._clock()

    def _take_step(self, outputs: list[wire.Output], now: float) -> None:
        """Every token passes here. The usual one, the next of a stream that goes on, skips `_accept`."""
        earlier: list[float | None] = []
        for output in outputs:
            if (flight := self._current(output.key)) is None:
                continue
            tokens, is_news = output.tokens, output.report or output.finish or output.error or flight.bookings
            if is_news or len(tokens) != 1 or output.position != len(flight.output):
                self._accept(flight, output, now)
            else:
                earlier.append(flight.token_at)
                flight.token_at = now
                flight.output.append(tokens[0].id)
                flight.on_tokens(tokens, None)
        self.counts.add_tokens(earlier, now)

    def _current(self, key: wire.RequestKey) -> Flight | None:
        """An attempt that has been given up has no say in its stream, whatever its worker does later."""
        flight = self.flights.get(key[0])
        return flight if flight and flight.plan and flight.request.attempt == key[1] else None

    def _follows(self, flight: Flight, position: int) -> bool:
        if position > len(flight.output):  # A connection broke, and took messages with it.
            self._migrate(flight, f"Tokens from worker {flight.decode_worker} were lost")
            return False
        return True

    def _accept(self, flight: Flight, output: wire.Output, now: float) -> None:
        tokens = output.tokens
        if output.position != len(flight.output):
            if not self._follows(flight, output.position):
                return
            tokens = tokens[len(flight.output) - output.position :]
        for token in tokens:
            self.counts.add_tokens([flight.token_at], now)
            flight.token_at = now
            flight.output.append(token.id)
        if report := output.report:
            if flight.report or flight.request.attempt:  # Finding its own earlier work in a cache is no hit.
                before = flight.report.cached_tokens if flight.report else flight.expected_hit
                report.cached_tokens = min(report.cached_tokens, before)
            if not (flight.report or flight.beside):
                self.counts.prompt_tokens += len(flight.request.prompt)
                self.counts.cached_tokens += report.cached_tokens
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
            flight.on_error((InvalidRequestError if output.is_invalid else RequestError)(output.error))
        elif tokens or output.finish:
            flight.on_tokens(tokens, output.finish)
        if report:
            self._release(flight.group)

    def _release(self, group: list[Flight]) -> None:
        share_s, work_s, tokens = _SHARE_S * sum(map(len, self.fleet.open.values())), 0.0, 0
        for flight in filter(self._queued.__contains__, group):
            is_first, length = not tokens, len(flight.request.prompt)
            tokens += length
            work_s += 0 if flight.beside else length * self.fleet.token_s
            if flight.held:
                if not is_first and (tokens > _SHARE_TOKENS or (work_s > share_s and not flight.beside)):
                    return
                flight.held, flight.heard_at = False, self._clock()
                self._relaunch(flight)

    def _rescue(self) -> None:
        troubled = sorted(filter(self._is_in_trouble, self.flights.values()), key=attrgetter("choice", "arrived_at"))
        shared = shared_workers(troubled)
        for flight in troubled:
            if flight.request.id not in self.flights or not self._is_in_trouble(flight):  # An earlier one's doing.
                continue
            if (plan := flight.plan) is None:
                self._relaunch(flight)
            elif (lost := flight.lost_worker) is None:
                self._migrate(flight, f"Worker {flight.decode_worker} does not have the request")
            elif not lost.is_draining:
                blame = Blame.UNSEEN if flight.request.id in lost.unreported else Blame.SHARED
                self._migrate(flight, f"Worker {lost.member.id} was lost", blame if lost in shared else Blame.ALONE)
            elif lost is plan.decode:
                self._migrate(flight, f"Worker {lost.member.id} was lost", Blame.NONE)
            else:  # It has probably confirmed the hand-off. If not, the decode worker copes.
                self._unbook(flight)

    def _is_in_trouble(self, flight: Flight) -> bool:
        if (plan := flight.plan) is None:
            return not flight.paused
        # By when the worker last spoke, or a frozen one would cost two tries: this, and then its loss.
        return bool(flight.lost_worker) or plan.decode.heard_at - flight.heard_at > self._config.worker_timeout_s

    def _migrate(self, flight: Flight, cause: str, blame: Blame = Blame.MESSAGES) -> None:
        self._recall(flight)
        flight.migrations += 1
        self.counts.migrations += 1
        if reason := flight.losses.add(len(flight.output), blame):
            self._fail(flight, UnavailableError(f"{cause}, {reason}."))
        else:
            self._relaunch(flight)

    def _relaunch(self, flight: Flight) -> None:
        """With no worker to go to, it waits for one that is starting."""
        if flight.held:
            self._release(flight.group)
            return
        if any(self.fleet.open.values()):
            if self._awaits_signs_of_life(flight):
                return
            if flight.last_plan:
                flight.request = replace(flight.request, output=list(flight.output), attempt=flight.request.attempt + 1)
            self._launch(flight)
            return
        config = self._config
        coming = any(worker.is_starting for worker in self.fleet.workers.values())
        patience_s = config.migration_timeout_s if coming else min(config.migration_timeout_s, config.worker_timeout_s)
        if self._clock() - flight.heard_at >= patience_s:
            self._fail(flight, UnavailableError("A worker was lost, and none could take over."))

    def _awaits_signs_of_life(self, flight: Flight) -> bool:
        """Workers that die together are found dead one by one, and each would cost a try.

        So after two losses with no token between them, it waits until every other worker has spoken or is lost too.
        """
        return (
            flight.losses.lengths[-2:] == [len(flight.output)] * 2
            and self._clock() - flight.heard_at < self._config.migration_timeout_s
            and any(worker.heard_at < flight.heard_at for pool in self.fleet.open.values() for worker in pool)
        )

    def _launch(self, flight: Flight) -> None:
        request, size = flight.request, self.hasher.block_size
        num_tokens = len(request.prompt) + len(request.output)
        beside = flight.beside.last_plan if flight.beside and not flight.last_plan else None
        group = flight.group[0].request.id if flight.group else ""
        request.order = wire.Order(group, flight.choice, self._clock() - flight.arrived_at)
        request.isolated_tokens = flight.losses.begin_attempt(len(flight.output))
        plan = self.policy.choose(flight.names, num_tokens, beside, is_suspect=request.isolated_tokens > 0)
        flight.plan = flight.last_plan = plan
        assert plan is not None, "some worker is open"
        flight.decode_worker = plan.decode.member.id
        hit = plan.depths[(plan.prefill or plan.decode).slot]
        self.counts.add_decision(plan.prefill is not None, hit, max(plan.depths))
        if not request.attempt:
            flight.expected_hit = hit * size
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
