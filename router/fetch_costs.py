"""Prices each way in which a worker can get a prompt's cached prefix: from its own tiers, or from a peer's.

Prices are seconds, from measured speeds. A way that nobody has measured lately looks fast, and so gets tried.
"""

from typing import NamedTuple

from kvrelay.router.fleet import Fleet, WorkerView
from kvrelay.router.index import Match

_NEAR_PULL = 0.1  # Decode steps, for the messages of a pull within a node.
_FAR_PULL = 0.2  # And between nodes.


class Way(NamedTuple):
    depth: int  # The blocks that the worker need not compute.
    own_depth: int = 0  # Those of them that it has itself.
    seconds: float = 0.0
    donor: WorkerView | None = None


class _Offer(NamedTuple):
    saving_s: float
    idleness: int  # Of equal donors, the least busy gives.
    depth: int
    loads: list[tuple[int, float]]  # From the prefix's end: how many blocks it must load first, and the time for each.
    donor: WorkerView


class FetchCosts:
    """For one prompt."""

    def __init__(
        self, fleet: Fleet, match: Match, block_size: int, compute_weight: float, donors: list[WorkerView]
    ) -> None:
        """Computing a token costs `compute_weight` times its duration, as others wait behind it. A copy delays none."""
        self._fleet = fleet
        self._match = match
        self._block_size = block_size
        self._compute_weight = compute_weight
        self._best: _Offer | None = None
        self._best_on: dict[str, _Offer] = {}  # By node.
        if any(match.stored):
            self._choose_donors(donors)

    def way_for(self, worker: WorkerView) -> Way:
        depth, seconds = self._match.depths[worker.slot], 0.0
        if worker.slot in self._match.lower:
            depth, loads = self._own(worker, depth)
            seconds = sum(count * each_s for count, each_s in loads)
        best = self._best
        if best is None or best.depth <= depth or worker.status.pulls is None:
            return Way(depth, depth, seconds)
        way, best_saving_s, block_s = Way(depth, depth, seconds), 0.0, self._block_size * worker.bulk_s
        for offer in (self._best_on.get(worker.member.node), best):
            if offer and offer.donor is not worker and (count := offer.depth - depth) > 0:
                is_near = offer.donor.member.node == worker.member.node
                copy_s = count * self._block_size * (worker.near_s if is_near else worker.far_s)
                copy_s += _load_s(offer.loads, count)
                pull_s = copy_s + (_NEAR_PULL if is_near else _FAR_PULL) * self._fleet.step_s
                saving_s = self._compute_weight * count * block_s - pull_s
                if copy_s < count * block_s and saving_s > best_saving_s:
                    way, best_saving_s = Way(offer.depth, depth, seconds + pull_s, offer.donor), saving_s
        return way

    def _choose_donors(self, donors: list[WorkerView]) -> None:
        stored, lower, block_s = self._match.stored, self._match.lower, self._block_size * self._fleet.token_s
        common = 0 if lower else min((stored[worker.slot] for worker in donors), default=0)  # On every device.
        for worker in donors:
            if (depth := stored[worker.slot]) > common:
                depth, loads = self._own(worker, depth) if worker.slot in lower else (depth, [])
                offer = _Offer(depth * block_s - _load_s(loads, depth), -worker.requests, depth, loads, worker)
                if (rival := self._best_on.get(worker.member.node)) is None or offer[:2] > rival[:2]:
                    self._best_on[worker.member.node] = offer
        self._best = max(self._best_on.values(), key=lambda offer: offer[:2], default=None)

    def _own(self, worker: WorkerView, depth: int) -> tuple[int, list[tuple[int, float]]]:
        """What is left of that depth without the tiers that are slower than computing, and the loads for it."""
        (on_host, on_disk), loads = self._match.lower[worker.slot], []
        for count, token_s in ((on_disk, worker.disk_s), (on_host, worker.host_s)):
            if token_s < worker.bulk_s:
                loads.append((count, token_s * self._block_size))
            else:
                depth = max(0, depth - count)
        return depth, loads


def _load_s(loads: list[tuple[int, float]], num_blocks: int) -> float:
    """For a prefix's last blocks, which are the ones in the slower tiers."""
    seconds = 0.0
    for count, each_s in loads:
        seconds += min(count, num_blocks) * each_s
        num_blocks -= min(count, num_blocks)
    return seconds
