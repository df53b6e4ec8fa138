"""Finds the requests that would be better off on another worker, although theirs is alive.

Each move must be carried out before the next is asked for, since it takes some of its new worker's room.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from math import inf

from kvrelay.router.fleet import Fleet, WorkerView
from kvrelay.router.policy import CROWDING, Policy, Route
from kvrelay.router.request_state import RequestState

_SHORTEST_WAIT_S = 0.5  # A queue that moves faster is no trouble.
# A stream stands still during its hand-over, so a worker's streams leave as many at a time as take this.
_PAUSE_S = 0.5
_FIRST_WAVE_TOKENS = 2**14  # For a link that has not been measured lately.

Move = tuple[RequestState, Route]


class Moves:
    def __init__(self, fleet: Fleet, policy: Policy) -> None:
        self._fleet = fleet
        self._policy = policy

    def off_draining_workers(self, states: Collection[RequestState]) -> Iterator[Move]:
        """As far as other workers have room. The rest go on where they are meanwhile."""
        if not (leaving := self._fleet.leaving):
            return
        under_way, moved = Counter[str](), Counter[WorkerView]()  # In tokens, from each worker and to each.
        for state in states:
            under_way[state.handed_from[0] if state.handed_from else ""] += state.num_tokens
        for state in [state for state in states if state.route and state.route.decode in leaving]:
            assert state.route is not None
            donor, route = state.route.decode, None
            if state.handed_from or state.losses.is_suspect(len(state.output)):
                continue
            if not state.bookings:
                route = self._to_heir(state, donor, under_way[donor.id])
            elif state.route.prefill is None:  # Its prompt is under way there. One that a peer computes ends first.
                route = self._sooner(state, donor, moved, inf)
            if route:
                under_way[donor.id] += state.num_tokens
                moved[route.computer] += state.num_tokens - route.plan.tokens
                yield state, route

    def out_of_queue(self, queue: WorkerView, states: Iterable[RequestState | None], now: float) -> Iterator[Move]:
        """Of the requests that wait on `queue`, those that another worker would begin in half their wait so far.

        A worker that drains gives them to any other that has room. None stands for another frontend's request.
        """
        moved, num_foreign, stuck = Counter[WorkerView](), 0, set[WorkerView]()
        for state in states:
            num_foreign += state is None
            if state is None or state.route is None or queue not in (state.route.decode, state.route.prefill):
                continue
            # A prompt in a prefill worker's queue would keep its draining decode worker from leaving.
            old = state.route.decode if state.route.decode.is_draining else queue
            # The choices of one request share their prefill, and a stream that was handed over is about to pull.
            may_move = old.is_draining or (not state.group and self._policy.mode in ("kv", "least-loaded"))
            waited_s = inf if old.is_draining else now - state.sent_at
            is_tied = state.handed_from or state.losses.is_suspect(len(state.output))
            if not may_move or is_tied or waited_s < _SHORTEST_WAIT_S or old in stuck:
                continue
            if route := self._sooner(state, old, moved, waited_s / 2, num_foreign):
                moved[route.computer] += state.num_tokens - route.plan.tokens
                yield state, route
            else:
                stuck.add(old)  # The later ones have waited less.

    def _to_heir(self, state: RequestState, donor: WorkerView, tokens_under_way: int) -> Route | None:
        """A route on which the stream takes its KV along. None if it should go on where it is for now."""
        policy, size, num_tokens = self._policy, self._policy.block_size, state.num_tokens
        heirs = [it for it in policy.pools()[0] if it.status.pulls and it.has_room(-(-num_tokens // size))]
        if not heirs:
            return None

        def token_s(heir: WorkerView) -> float:
            return heir.near_s if heir.member.node == donor.member.node else heir.far_s

        def cost(heir: WorkerView) -> tuple[float, bool]:
            seconds = heir.backlog_tokens * heir.token_s + heir.requests * CROWDING * self._fleet.step_s
            seconds += policy.wait_for_adapter(heir, adapter) if (adapter := state.needs.adapter) else 0.0
            return seconds + num_tokens * token_s(heir), heir.member.node != donor.member.node

        heir = min(heirs, key=cost)
        measured = sum(it.status.pulls.near.count + it.status.pulls.far.count for it in heirs if it.status.pulls)
        tokens, pull_s = tokens_under_way + num_tokens, num_tokens * token_s(heir)
        if tokens_under_way and (tokens > _FIRST_WAVE_TOKENS + 2 * measured or tokens * token_s(heir) > _PAUSE_S):
            return None
        if pull_s > max(_PAUSE_S, num_tokens * heir.bulk_s):  # It may end first, and computing it again is quicker.
            return None
        plan = policy.plan(heir, (num_tokens - 1) // size, donor, heir)
        return Route(heir, None, self._fleet.index.match(state.block_hashes).depths, plan)

    def _sooner(
        self, state: RequestState, queue: WorkerView, moved: Counter[WorkerView], most_s: float, num_foreign: int = 0
    ) -> Route | None:
        """Every frontend hears of a queue at once, so the `num_foreign` requests ahead count as if they had moved."""
        policy, old, blocks = self._policy, state.route, -(-state.num_tokens // self._policy.block_size)
        assert old is not None
        pools = all_decoders, all_prefillers = policy.pools()
        pool = pools[queue is not old.decode]
        ahead = num_foreign / max(1, sum(it is not queue and it.has_room(blocks) for it in pool))  # On each.

        def is_quick(worker: WorkerView, further_tokens: int = 0) -> bool:
            # Bookings are left out. A prefill worker's may wait for long at their decode workers, while it is idle.
            tokens = worker.status.backlog_tokens + moved[worker] + ahead * state.num_tokens + further_tokens
            return worker is not queue and tokens * worker.token_s < most_s

        decoders = [it for it in all_decoders if is_quick(it) and (it.has_room(blocks, 1 + ahead) or it is old.decode)]
        prefillers = list(filter(is_quick, all_prefillers))
        if not decoders or (all_prefillers and not prefillers and (policy.disagg == "always" or queue is old.prefill)):
            return None
        donors = self._fleet.donors + [queue] * (queue in self._fleet.leaving)
        self._fleet.weigh_for(state.flow)
        route = policy.cheapest(decoders, prefillers, state.block_hashes, state.num_tokens, donors, state.needs)
        return route if is_quick(route.computer, max(0, old.plan.tokens - route.plan.tokens)) else None
