"""Prices each way in which a worker can get a prompt's cached prefix: from its own tiers, or from a peer's.

Prices are seconds, from measured speeds. A way that nobody has measured lately looks fast, and so gets tried.
"""

from typing import NamedTuple

from kvrelay.router.fleet import Fleet, WorkerView
from kvrelay.router.index import Match

_NEAR_PULL = 0.1  # Decode steps, for the messages of a pull within a node.
_FAR_PULL = 0.2  # And between nodes.

# The blocks that a worker need not compute, those of them that it has itself, the seconds to get them, and the donor.
Way = tuple[int, int, float, WorkerView | None]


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
        """This runs for every worker and every request."""
        depth, seconds = self._match.depths[worker.slot], 0.0
        if worker.slot in self._match.lower:
            depth, loads = self._own(worker, depth)
            seconds = sum(count * each_s for count, each_s in loads)
        way: Way = depth, depth, seconds, None
        if (best := self._best) is None or best.depth <= depth or worker.status.pulls is None:
            return way
        near, block_s = self._best_on.get(worker.member.node), self._block_size * worker.bulk_s
        best_saving_s = 0.0
        for offer in (best,) if near is None or near is best else (near, best):
            _, _, offered, loads, donor = offer
            if donor is not worker and (count := offered - depth) > 0:
                token_s, steps = (worker.near_s, _NEAR_PULL) if offer is near else (worker.far_s, _FAR_PULL)
                copy_s = count * self._block_size * token_s + (_load_s(loads, count) if loads else 0.0)
                pull_s = copy_s + steps * self._fleet.step_s
                saving_s = self._compute_weight * count * block_s - pull_s
                if copy_s < count * block_s and saving_s > best_saving_s:
                    way, best_saving_s = (offered, depth, seconds + pull_s, donor), saving_s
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
