"""Uses a dispatcher as `frontend/generation/generation.py` does, and holds it to what a client is promised."""

from copy import copy
from dataclasses import dataclass, field
from functools import partial

from kvrelay.core.errors import OverloadedError, UnavailableError
from kvrelay.router.request_state import RequestState
from tests.simulation import books
from tests.simulation.world import ViolationError
from tests.support.toy_model import Truth

_FEWEST_TRIES = 3
_COUNTED_AS_OUTAGES = ("worker crash", "frontend crash", "vLLM crash", "vLLM stall", "poison", "drain")


@dataclass(slots=True)
class _Choice:
    id: str
    truth: Truth
    state: RequestState | None = None
    tokens: list[int] = field(default_factory=list)
    ended: bool = False
    stranded_at: float | None = None  # Since when no worker has had it.


class Client:
    def __init__(self, cluster, frontend, order):
        self._cluster, self._frontend, self._order = cluster, frontend, order
        self._world, self._scenario, self._dispatcher = cluster.world, cluster.scenario, frontend.dispatcher
        self.came_at = self.served_at = self._world.now
        self.choices = [_Choice(request.id, self._scenario.truths[request.id]) for request in order.requests]
        self.flow = order.requests[0].order.flow
        self.pauses = 0
        self._is_paused = False
        frontend.clients.append(self)
        frontend.do(self._submit)

    @property
    def is_open(self):
        return not all(choice.ended for choice in self.choices)

    def lose_frontend(self):
        for choice in self._open_choices():
            self._end(choice, "died with its frontend")

    def check_not_stranded(self):
        now = self._world.now
        for choice in self.choices:
            if choice.ended or self._is_paused or not choice.state or choice.state.route or choice.state.held:
                choice.stranded_at = None
            elif choice.stranded_at is None or choice.state.sent_at > choice.stranded_at:
                choice.stranded_at = now
                self._world.reach("a request waits for a worker", choice.id)
            elif now - choice.stranded_at > self._scenario.config.migration_timeout_s:
                raise ViolationError(f"hang: {choice.id} has no worker, and no error")

    def _submit(self):
        order, frontend = self._order, self._frontend
        if not self._is_admitted():
            return
        group, firsts = [] if len(self.choices) > 1 else None, {}
        for choice, request in zip(self.choices, order.requests, strict=True):
            on_tokens, on_error = partial(self._on_tokens, choice), partial(self._on_error, choice)
            beside = firsts.get(tuple(request.prompt))
            choice.state = self._dispatcher.submit(copy(request), on_tokens, on_error, None, beside, group)
            firsts.setdefault(tuple(request.prompt), choice.state)
            self._world.log(choice.id, f"is sent by {frontend.name} to {choice.state.decode_worker}")
        if order.cancel_after_s is not None:
            frontend.after(order.cancel_after_s, self._close)
        for after_s, seconds in order.pauses:
            frontend.after(after_s, self._pause, seconds)

    def _is_admitted(self):
        bound = self._scenario.config.max_queued_requests
        # One that has been paused may or may not count.
        queued = [
            (it.pauses, it.flow)
            for it in self._frontend.clients
            for c in it._open_choices()
            if c.state and not c.tokens and (len(self.choices) > 1 or c is it.choices[0])
        ]
        try:
            self._dispatcher.check_room(len(self.choices), self.flow)
        except OverloadedError:
            outcome = "refused with 429"
            if len(queued) < bound:
                raise ViolationError(f"no cause: a 429 with {len(queued)} requests in the queue") from None
            if not any(it.flow == self.flow and it is not self for it in self._frontend.clients):
                raise ViolationError("no cause: a 429 for a flow that has nothing in the queue") from None
        except UnavailableError as error:
            outcome = "refused with 503"
            self._check_no_worker_was_well(error)
        else:
            if queued.count((0, self.flow)) >= bound:
                raise ViolationError(f"overload: a request was let into a queue of {len(queued)}")
            self._world.counts["a full queue takes a flow under its share"] += sum(not it for it, _ in queued) >= bound
            return True
        for choice in self.choices:
            self._end(choice, outcome)
        return False

    def _on_tokens(self, choice, tokens, finish):
        truth, order = choice.truth, self._order
        if choice.ended or self._is_paused:
            raise ViolationError(f"ends once: {choice.id} got tokens after its end, or in a pause")
        choice.tokens += [token.id for token in tokens]
        if choice.tokens != truth.tokens[: len(choice.tokens)]:
            raise ViolationError(f"wrong tokens: {choice.id} got {choice.tokens}, and not {truth.tokens}")
        self._check_report(choice)
        self._cluster.progress_at = self.served_at = self._world.now
        if finish:
            self._check_whole(choice, finish, None)
            self._end(choice, "finished")
            self._dispatcher.cancel(choice.state)
        elif len(choice.tokens) == order.stop_string_at:
            self._cancel(choice)
        elif len(choice.tokens) == order.backs_up_at:
            self._pause(self._scenario.step_s)

    def _on_error(self, choice, error):
        self._world.log(choice.id, f"fails: {error}")
        if not isinstance(error, UnavailableError):
            self._check_whole(choice, "error", str(error))
            self._end(choice, "refused by vLLM" if "refuses" in str(error) else "failed by its grammar")
        elif "tries" in str(error):
            faults = [fault for fault in self._faults() if fault.kind not in _COUNTED_AS_OUTAGES]
            if len(faults) < _FEWEST_TRIES:
                raise ViolationError(f"no cause: {choice.id} failed with '{error}' after only {faults}")
            kinds = {fault.kind for fault in self._faults()}
            if choice.id not in self._scenario.poison and kinds <= {"poison", "outage"}:
                raise ViolationError(f"innocent: {choice.id} failed with '{error}', by another request's doing")
            self._end(choice, "stopped as poison" if choice.id in self._scenario.poison else "out of tries")
        else:
            self._check_no_worker_was_well(error)
            self._end(choice, "no worker could take over")
        self._close()

    def _check_report(self, choice):
        state = choice.state
        request = state.request
        if state.report is None or not 0 <= state.report.cached_tokens <= len(request.prompt):
            raise ViolationError(f"wrong usage: {choice.id} has {state.report}")
        if state.report.fetched.within(state.report.cached_tokens) != state.report.fetched:
            raise ViolationError(f"wrong usage: {choice.id} has {state.report}")
        if state.prompt_scores != (choice.truth.scores if request.params.score_prompt else None):
            raise ViolationError(f"wrong scores: {choice.id} has {state.prompt_scores}")

    def _check_whole(self, choice, finish, error):
        truth = choice.truth
        if (choice.tokens, finish, error) != (truth.tokens, truth.finish.reason, truth.finish.error):
            raise ViolationError(f"wrong tokens: {choice.id} ended with {error or finish} after {choice.tokens}")

    def _check_no_worker_was_well(self, error):
        hit = {fault.seat for fault in self._faults()}
        if self._frontend.seat not in hit and not hit.issuperset(self._scenario.roles):
            raise ViolationError(f"no cause: {self.choices[0].id} got '{error}', and faults hit only {sorted(hit)}")

    def _faults(self):
        return self._world.faults_since(self.came_at - self._scenario.echo_s)

    def _pause(self, seconds):
        if self._is_paused:
            return
        for choice in self._open_choices():
            self._world.reach(f"pause: {books.phase(self._cluster, choice.state)}", choice.id)
        self._is_paused, self.pauses = True, self.pauses + 1
        for choice in self.choices:
            self._dispatcher.pause(choice.state)
        self._frontend.after(seconds, self._resume)

    def _resume(self):
        self._is_paused = False
        self._cluster.progress_at = self.served_at = self._world.now
        for choice in self.choices:
            choice.stranded_at = None
            self._dispatcher.resume(choice.state)

    def _close(self):
        for choice in self.choices:
            if choice.ended:
                self._dispatcher.cancel(choice.state)
            else:
                self._cancel(choice)

    def _cancel(self, choice):
        self._world.reach(f"cancel: {books.phase(self._cluster, choice.state)}", choice.id)
        self._end(choice, "cancelled")
        self._dispatcher.cancel(choice.state)
        self._cluster.watch_cancel(choice.id, self._faults)

    def _open_choices(self):
        return [choice for choice in self.choices if not choice.ended]

    def _end(self, choice, outcome):
        if choice.ended:
            raise ViolationError(f"ends once: {choice.id} had ended, and now: {outcome}")
        choice.ended = True
        world, state = self._world, choice.state
        world.reach(f"end: {outcome}", choice.id)
        self._cluster.progress_at = world.now
        if state and state.migrations:
            if not self._faults():
                raise ViolationError(f"no cause: {choice.id} migrated")
            if outcome == "finished":
                params = state.request.params
                world.counts["migrated and finished"] += 1
                world.counts["migrated and finished: in mid-stream"] += bool(state.request.output)
                world.counts["migrated and finished: with a grammar"] += bool(params.grammar and state.request.output)
                world.counts["migrated and finished: with scores"] += params.score_prompt
                world.counts["migrated and finished: on a prefill worker"] += state.decode_worker[0] == "p"
        if outcome == "finished":
            for source, tokens in state.report.fetched.by_source(state.report.cached_tokens).items():
                world.counts[f"prefix hit: {source}"] += tokens > 0
            world.counts["handed over and finished"] += state.hand_overs > 0
        if not self._open_choices():
            self._frontend.clients.remove(self)
