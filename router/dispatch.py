"""A request's life across workers: sent, followed, paused, cancelled, moved, or sent again when its worker is lost."""

import random
from array import array
from collections import Counter
from collections.abc import Callable
from operator import attrgetter

from msgspec.structs import replace

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import InvalidRequestError, OverloadedError, RequestError, UnavailableError
from kvrelay.core.protocol import wire
from kvrelay.core.protocol.block_hashes import BlockHash, BlockHasher
from kvrelay.core.protocol.membership import Member
from kvrelay.router.counts import RouterCounts
from kvrelay.router.fleet import Booking, Fleet
from kvrelay.router.flows import is_under_share
from kvrelay.router.moves import Moves
from kvrelay.router.policy import Policy, Route
from kvrelay.router.request_state import RequestState, shared_workers
from kvrelay.router.worker_losses import Blame

# How much of one client's request may wait on the workers for first tokens, so that other clients get their turns.
_SHARE_S = 0.5  # Seconds of prefill, for each worker.
_SHARE_TOKENS = 2**18  # Of prompts and predictions. Further choices share a prefill, but each copy must be sent.
_FILE_BYTES = 64  # Of images, that count as one of those tokens.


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
        self._moves = Moves(self.fleet, self.policy)
        self.closed = False  # Set to refuse new requests.
        self.states: dict[str, RequestState] = {}
        self.counts = counts or RouterCounts()
        self._config = config
        self._send = send
        self._clock = clock
        self._queued: set[RequestState] = set()  # Those with no token yet.

    @property
    def num_queued(self) -> int:
        return len(self._queued)

    def configure(self, config: ServeConfig) -> None:
        """Takes new settings that need no new workers."""
        self._config, self.policy.mode, self.policy.disagg = config, config.router, config.disagg

    def set_hasher(self, hasher: BlockHasher) -> None:
        """For the workers' own block size and key, which are known once they have loaded and so before any request."""
        self.hasher, self.policy.block_size = hasher, hasher.block_size

    def check_ready(self) -> None:
        if self.closed:
            raise UnavailableError("The server is shutting down.")
        if not any(self.fleet.open.values()):
            raise UnavailableError("No worker is ready.")

    def check_room(self, choices: int = 1, flow: wire.Flow = wire.DEFAULT_FLOW) -> None:
        """Call it once for a client's request, so that its choices get in together or not at all.

        A request with one choice counts only the first choices that wait, so a batch cannot keep it out.
        A full queue still takes a flow that has less than its share of it.
        """
        self.check_ready()
        count, most = len(self._queued), self._config.max_queued_requests
        if choices == 1 and count >= most:
            count -= sum(state in self._queued for state in self.states.values() if state.choice)
        if count >= most and not is_under_share(flow, Counter(state.flow for state in self._queued), most):
            raise OverloadedError("Too many requests are waiting for their first token. Try again.")

    def submit(
        self,
        request: wire.Request,
        on_tokens: Callable[[list[wire.Token], wire.FinishReason | None], None],
        on_error: Callable[[RequestError], None],
        block_hashes: list[BlockHash] | None = None,
        beside: RequestState | None = None,
        group: list[RequestState] | None = None,
    ) -> RequestState:
        """`block_hashes` are the prompt's, if known. `beside` has the same prompt, and will share its prefill.

        The new request joins `group`, the choices of one client's request, which are sent a few at a time.
        """
        self.check_ready()
        hashes = [] if block_hashes is None else block_hashes
        arrived_at, choice = (group[0].arrived_at, len(group)) if group else (self._clock(), 0)
        state = RequestState(request, on_tokens, on_error, hashes, array("q", request.output), arrived_at, choice)
        self.hasher.extend(state.block_hashes, request.prompt, request)
        request.block_hashes = beside.request.block_hashes if beside else b"".join(state.block_hashes)
        state.beside = beside
        self.states[request.id] = state
        self._queued.add(state)
        if group is None:
            self._route_and_send(state)
        else:
            state.group, state.held = group, True
            group.append(state)
            self._send_held(group)
        return state

    def cancel(self, state: RequestState) -> None:
        """Does nothing if it has ended."""
        self._withdraw(state)
        self._close(state)

    def pause(self, state: RequestState) -> None:
        """Frees its worker until `resume`, which recomputes whatever the caches have lost by then."""
        self._withdraw(state)
        self._queued.discard(state)
        state.paused = True

    def resume(self, state: RequestState) -> None:
        if state.paused and state.request.id in self.states:
            state.paused, state.heard_at, state.token_at = False, self._clock(), None
            if state.report is None:
                self._queued.add(state)
            self._send_when_possible(state)

    def redirect(self, state: RequestState, output: list[int], params: wire.SamplingParams) -> None:
        """Continues the request from another output, as a migration would. `on_tokens` may call it, even at the end."""
        self._withdraw(state)
        self.states[state.request.id] = state
        state.request, state.output = replace(state.request, params=params), array("q", output)
        self._send_when_possible(state)

    def fail_all(self, error: RequestError) -> None:
        for state in list(self.states.values()):
            self._fail(state, error)

    def set_members(self, members: list[Member]) -> None:
        gone = self.fleet.set_members(members)
        self._rescue()
        for worker in gone:
            self.fleet.index.remove_slot(worker.slot)

    def disconnected(self, worker_id: str) -> None:
        if worker := self.fleet.workers.get(worker_id):
            was_live = worker.live
            self.fleet.disconnected(worker)
            if was_live:
                self._rescue()

    def tick(self) -> None:
        """Sends heartbeats and applies timeouts. Call it several times a second."""
        self.fleet.tick()
        self._rescue()
        for state, route in self._moves.off_draining_workers(self.states.values()):
            self._move(state, route)

    def receive(self, worker_id: str, message: wire.Message) -> None:
        self.fleet.receive(worker := self.fleet.workers[worker_id], message)
        match message:
            case wire.Outputs(outputs):
                self._take_step(outputs, worker.heard_at)
            case wire.Isolated(key) if state := self._current(key):
                state.losses.is_isolated = True
            case wire.Queued(keys):
                for state, route in self._moves.out_of_queue(worker, map(self._current, keys), worker.heard_at):
                    if state.report is None:  # It has not begun, so all that it finds is a hit.
                        state.expected_hit = max(state.expected_hit, route.plan.tokens)
                    self._move(state, route)
            case wire.Progress(lengths):
                for key, length in lengths:
                    if (state := self._current(key)) is None:
                        self._send(worker_id, wire.Cancel(key))  # An earlier Cancel was lost, or the worker froze.
                    elif self._follows(state, length):
                        state.heard_at = self._clock()

    def _take_step(self, outputs: list[wire.Output], now: float) -> None:
        """Every token passes here. The usual one, the next of a stream that goes on, skips `_accept`."""
        earlier: list[float | None] = []
        for output in outputs:
            if (state := self._current(output.key)) is None:
                continue
            tokens, is_news = output.tokens, output.report or output.finish or output.error or state.bookings
            if is_news or len(tokens) != 1 or output.position != len(state.output):
                self._accept(state, output, now)
            else:
                earlier.append(state.token_at)
                state.token_at = now
                state.output.append(tokens[0].id)
                state.on_tokens(tokens, None)
        self.counts.add_tokens(earlier, now)

    def _current(self, key: wire.RequestKey) -> RequestState | None:
        """None for an attempt that has been given up, so that its worker's late messages are ignored."""
        state = self.states.get(key[0])
        return state if state and state.route and state.request.attempt == key[1] else None

    def _follows(self, state: RequestState, position: int) -> bool:
        if position > len(state.output):  # A connection broke, and took messages with it.
            self._migrate(state, f"Tokens from worker {state.decode_worker} were lost")
            return False
        return True

    def _accept(self, state: RequestState, output: wire.Output, now: float) -> None:
        tokens = output.tokens
        if output.position != len(state.output):
            if not self._follows(state, output.position):
                return
            tokens = tokens[len(state.output) - output.position :]
        if tokens:
            self.counts.add_burst(len(tokens), state.token_at, now)
            state.token_at = now
            state.output.extend([token.id for token in tokens])
        for relocation in state.relocations:
            relocation.resumed_at = relocation.resumed_at or now
        if report := output.report:
            if state.report or state.request.attempt:  # Its own earlier work in a cache is not a cache hit.
                before = state.report.cached_tokens if state.report else state.expected_hit
                report.cached_tokens = min(report.cached_tokens, before)
                report.fetched = (state.report or report).fetched.within(report.cached_tokens)
            if not (state.report or state.beside):
                self.counts.prompt_tokens += len(state.request.prompt)
                self.counts.cached_tokens += report.cached_tokens
                self.counts.fetched += report.fetched
            state.report = report
            if state.prompt_scores is None:
                state.prompt_scores = output.prompt_scores
            self._queued.discard(state)
        # The first token of a hand-off may come before its KV. A worker reports its cache before its outputs.
        if state.bookings and not (report and report.prefill_worker and tokens and not report.waited_for_kv):
            self._unbook(state)
        if output.finish:
            self.policy.note_holding_time(self._clock() - state.sent_at)
        if output.error:
            if tokens:
                state.on_tokens(tokens, None)
            if self._current(output.key):  # Otherwise those tokens ended this attempt, before it came to the error.
                self._close(state)
                state.on_error((InvalidRequestError if output.is_invalid else RequestError)(output.error))
        elif tokens or output.finish:
            if output.finish:
                self._close(state)
            state.on_tokens(tokens, output.finish)
        if report:
            self._send_held(state.group)

    def _send_held(self, group: list[RequestState]) -> None:
        share_s, work_s, tokens = _SHARE_S * sum(map(len, self.fleet.open.values())), 0.0, 0
        for state in filter(self._queued.__contains__, group):
            is_first, length = not tokens, len(state.request.prompt)
            files = sum(len(image.data) for image in state.request.images)
            tokens += length + len(state.request.prediction) + files // _FILE_BYTES
            work_s += 0 if state.beside else length * self.fleet.token_s
            if state.held:
                if not is_first and (tokens > _SHARE_TOKENS or (work_s > share_s and not state.beside)):
                    return
                state.held, state.heard_at = False, self._clock()
                self._send_when_possible(state)

    def _rescue(self) -> None:
        troubled = sorted(filter(self._is_in_trouble, self.states.values()), key=attrgetter("choice", "arrived_at"))
        shared = shared_workers(troubled)
        for state in troubled:
            if state.request.id not in self.states or not self._is_in_trouble(state):  # Changed by this loop.
                continue
            if (route := state.route) is None:
                self._send_when_possible(state)
            elif (lost := state.lost_worker) is None:
                self._migrate(state, f"Worker {state.decode_worker} does not have the request")
            elif not lost.is_draining:
                blame = Blame.UNSEEN if state.request.id in lost.unreported else Blame.SHARED
                self._migrate(state, f"Worker {lost.member.id} was lost", blame if lost in shared else Blame.ALONE)
            elif lost is route.decode:
                self._migrate(state, f"Worker {lost.member.id} was lost", Blame.NONE)
            else:  # It has probably confirmed the hand-off. If not, the decode worker copes.
                self._unbook(state)

    def _is_in_trouble(self, state: RequestState) -> bool:
        if (route := state.route) is None:
            return not state.paused
        # Timed to the worker's last message and not to now, or a frozen worker would cost the request two tries.
        return bool(state.lost_worker) or route.decode.heard_at - state.heard_at > self._config.worker_timeout_s

    def _migrate(self, state: RequestState, cause: str, blame: Blame = Blame.MESSAGES) -> None:
        self._withdraw(state)
        state.note_relocation("loss", self._clock())
        state.migrations += 1
        self.counts.migrations += 1
        if reason := state.losses.add(len(state.output), blame):
            error = UnavailableError(f"{cause}, {reason}.")
            error.should_retry = not (state.losses.is_isolated and blame is not Blame.MESSAGES)  # It kills workers.
            self._fail(state, error)
        else:
            self._send_when_possible(state)

    def _move(self, state: RequestState, route: Route) -> None:
        old, key, is_stream = state.decode_worker, state.request.key, not state.bookings
        is_donor = route.plan.donor is not None and route.plan.donor.id == old
        self._send(old, wire.HandOver(key) if is_donor else wire.Cancel(key))
        self._unbook(state)
        state.note_relocation("hand-over" if is_stream else "queue", self._clock())
        state.migrations += is_stream
        state.hand_overs += is_stream
        self.counts.hand_overs += is_stream
        self.counts.queue_moves += not is_stream
        self._send_on(state, route)
        state.handed_from = (old, key) if is_donor else None

    def _send_when_possible(self, state: RequestState) -> None:
        """With no worker to go to, the request waits for one that is starting, and `tick` tries again."""
        if state.held:
            self._send_held(state.group)
            return
        if any(self.fleet.open.values()):
            if not self._awaits_signs_of_life(state):
                self._route_and_send(state)
            return
        config = self._config
        coming = any(worker.is_starting for worker in self.fleet.workers.values())
        patience_s = config.migration_timeout_s if coming else min(config.migration_timeout_s, config.worker_timeout_s)
        if self._clock() - state.heard_at >= patience_s:
            self._fail(state, UnavailableError("A worker was lost, and none could take over."))

    def _awaits_signs_of_life(self, state: RequestState) -> bool:
        """Workers that die together are found dead one by one, and each would cost a try.

        So after two losses with no token between them, a request waits until each worker is heard from or is lost.
        """
        return (
            state.losses.lengths[-2:] == [len(state.output)] * 2
            and self._clock() - state.heard_at < self._config.migration_timeout_s
            and any(worker.heard_at < state.heard_at for pool in self.fleet.open.values() for worker in pool)
        )

    def _route_and_send(self, state: RequestState) -> None:
        beside = state.beside.last_route if state.beside and not state.last_route else None
        is_suspect = state.losses.is_suspect(len(state.output))
        self.fleet.weigh_for(state.flow)
        route = self.policy.choose(state.block_hashes, state.num_tokens, beside, state.needs, is_suspect=is_suspect)
        assert route is not None, "some worker is open"
        self._send_on(state, route)

    def _send_on(self, state: RequestState, route: Route) -> None:
        if state.last_route:
            state.request = replace(state.request, output=list(state.output), attempt=state.request.attempt + 1)
        request, num_tokens, adapter = state.request, state.num_tokens, state.needs.adapter
        blocks = -(-num_tokens // self.hasher.block_size)
        group = state.group[0].request.id if state.group else ""
        request.order = wire.Order(group, state.choice, self._clock() - state.arrived_at, state.flow)
        request.isolated_tokens = state.losses.begin_attempt(len(state.output))
        state.route = state.last_route = route
        state.decode_worker = route.decode.id
        if state.relocations:
            state.relocations[-1].target = state.relocations[-1].target or route.decode.id
        self.counts.add_decision(route.prefill is not None, route.depths[route.computer.slot], max(route.depths))
        if not request.attempt:
            state.expected_hit = route.plan.tokens
        state.sent_at = state.heard_at = self._clock()
        for worker in filter(None, (route.decode, route.prefill)):
            depth = route.depths[worker.slot]
            tokens = num_tokens - route.plan.tokens if worker is route.computer else 0
            booking = Booking(worker, request.id, tokens, blocks, state.block_hashes[depth:], state.flow, adapter)
            state.bookings.append(self.fleet.book(booking))
        self._send(state.decode_worker, wire.Submit(request, route.prefill.peer if route.prefill else None, route.plan))

    def _withdraw(self, state: RequestState) -> None:
        """Cancels the request on its decode worker, which tells the prefill worker."""
        if state.route:
            self._send(state.decode_worker, wire.Cancel(state.request.key))
            self._unbook(state)
            state.route, state.heard_at = None, self._clock()

    def _close(self, state: RequestState) -> None:
        self._unbook(state)
        state.route = None
        self.states.pop(state.request.id, None)
        self._queued.discard(state)

    def _fail(self, state: RequestState, error: RequestError) -> None:
        if state.request.id in self.states:
            self.cancel(state)
            state.on_error(error)

    def _unbook(self, state: RequestState) -> None:
        while state.bookings:
            self.fleet.unbook(state.bookings.pop())
        if state.handed_from:
            (donor, key), state.handed_from = state.handed_from, None
            self._send(donor, wire.HandedOver(key))
