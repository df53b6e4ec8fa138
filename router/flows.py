"""How flows share a frontend's queues, and how much of a worker's load comes before a request."""

from collections.abc import Mapping

from kvrelay.core.protocol.wire import Flow

_CLASS_FACTOR = 8.0  # In a frontend, a class weighs this much more than the next, which thus never starves.
_PASSED_SHARE = 1 / 8  # Passing a request delays it, and may preempt it. So an idle worker is still the best.


def queue_weight(flow: Flow) -> float:
    return flow.weight / _CLASS_FACTOR**flow.priority


def is_under_share(flow: Flow, counts: Mapping[Flow, int], places: int) -> bool:
    """Whether it has fewer of a queue's places than it is due, among the flows that have any."""
    return counts.get(flow, 0) < places * (queue_weight(flow) / sum(map(queue_weight, {flow, *counts})))


def share_ahead(flow: Flow, counts: Mapping[Flow, int]) -> float:
    """Of a worker's requests, which are counted by flow, the share that a new one of this flow waits for.

    That is all those of its own flow and of better classes, and of each other flow in its class as many as the weights
    let through meanwhile.
    """
    turns, ahead = (counts.get(flow, 0) + 1) / flow.weight, 0.0
    for other, count in counts.items():
        if other.priority <= flow.priority:
            ahead += count if other.priority < flow.priority else min(count, turns * other.weight)
    return 1 - (1 - _PASSED_SHARE) * (1 - ahead / sum(counts.values()))
