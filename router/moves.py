"""Finds the requests that would be better off on another worker, although theirs is alive.

Each move must be carried out before the next is asked for, since it takes some of its new worker's room.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from math import inf

from kvrelay.router.fleet import WorkerView
from kvrelay.router.policy import Policy, Route
from kvrelay.router.request_state import RequestState

_SHORTEST_WAIT_S = 0.5  # A queue that moves faster is no trouble.

Move = tuple[RequestState, Route]


def hand_overs(policy: Policy, leaving: list[WorkerView], states: Iterable[RequestState]) -> Iterator[Move]:
    """The streams of draining workers, as far as others have room. The rest go on where they are meanwhile."""
    theirs = [state for state in states if state.route and state.route.decode in leaving] if leaving else []
    for state in theirs:
        assert state.route is not None
        is_arriving = state.handed_from or (state.bookings and state.route.prefill)  # Its KV is not there yet.
        if is_arriving or state.losses.is_suspect(len(state.output)):
            continue
        if route := policy.choose_heir(state.block_hashes, state.num_tokens, state.route.decode):
            yield state, route


def queue_moves(policy: Policy, queue: WorkerView, states: Iterable[RequestState | None], now: float) -> Iterator[Move]:
    """Of the requests that wait on `queue`, those that another worker would begin in half the time they have waited.

    A worker that drains gives them to any other that has room.
    """
    if not queue.is_draining and policy.mode not in ("kv", "least-loaded"):
        return
    moved = Counter[WorkerView]()  # Prompt tokens.
    for state in states:
        if state is None or state.route is None or queue not in (state.route.decode, state.route.prefill):
            continue
        # The choices of one request share their prefill, and a stream that was handed over is about to pull its KV.
        is_tied = state.handed_from or (state.group and not queue.is_draining)
        waited_s = inf if queue.is_draining else now - state.sent_at
        if is_tied or state.losses.is_suspect(len(state.output)) or waited_s < _SHORTEST_WAIT_S:
            continue
        if (route := _sooner(policy, state, queue, moved, waited_s / 2)) is None:
            return
        moved[route.computer] += state.num_tokens - route.plan.tokens
        yield state, route


def _sooner(
    policy: Policy, state: RequestState, queue: WorkerView, moved: Counter[WorkerView], most_s: float
) -> Route | None:
    def is_quick(worker: WorkerView, further_tokens: int = 0) -> bool:
        # Bookings are left out. A prefill worker's may wait for long at their decode workers, while it stands idle.
        tokens = worker.status.backlog_tokens + moved[worker] + further_tokens
        return worker is not queue and tokens * worker.token_s < most_s

    old, blocks = state.route, -(-state.num_tokens // policy.block_size)
    assert old is not None
    all_decoders, all_prefillers = policy.pools()
    decoders = [it for it in all_decoders if is_quick(it) and (it.has_room(blocks) or it is old.decode)]
    prefillers = list(filter(is_quick, all_prefillers))
    if not decoders or (all_prefillers and not prefillers and (policy.disagg == "always" or queue is old.prefill)):
        return None
    route = policy.cheapest(decoders, prefillers, state.block_hashes, state.num_tokens)
    return route if is_quick(route.computer, max(0, old.plan.tokens - route.plan.tokens)) else None
