"""Which workers get a request: the route that is predicted to cost the least time, to it and to everyone else."""

import random
from collections import OrderedDict
from collections.abc import Callable, Sequence
from itertools import count
from math import inf
from typing import Literal, NamedTuple

from kvrelay.core.protocol.block_hashes import BlockHash
from kvrelay.core.protocol.wire import FetchPlan
from kvrelay.router.fetch_costs import FetchCosts
from kvrelay.router.fleet import Fleet, WorkerView

Mode = Literal["kv", "least-loaded", "round-robin", "random"]
Disagg = Literal["auto", "always", "never"]

# Each weight multiplies a time that the workers measure, so none depends on the model or the hardware.
_COMPUTE = 3.0  # A computed token delays its own request, and those that will queue behind it.
_QUEUE = 1.0  # For each request on its prefill worker, since about as many will arrive and wait behind it.
_STORE = 1.0  # A token that its decode worker lacks pushes another out of that cache.
_STALL = 0.25  # For each stream that stands still while its worker computes a prompt.
CROWDING = 0.25  # Decode steps, for each request that it would share a worker with.
_HAND_OFF = 0.25  # Decode steps, for the messages of a hand-off.
_LOAD = 2.0  # Decode steps: the least that an adapter's load counts for, as it may push out one that is needed again.
_COMING_STREAMS = 2  # An idle decode worker is about to have some, so a long prompt should leave it free.
_TOGETHER = 4  # Further choices stay on the first one's worker until it has this many more requests than another.

_POPULARITY_HALF_LIFE_S = 10.0
_POPULAR_PREFIXES = 4096


class Needs(NamedTuple):
    """What a request needs of a worker besides its tokens' time and blocks."""

    adapter: str = ""  # Its digest.
    has_images: bool = False


NOTHING = Needs()


class Route(NamedTuple):
    decode: WorkerView
    prefill: WorkerView | None
    depths: list[int]  # By slot, the prompt's blocks that the worker has.
    plan: FetchPlan

    @property
    def computer(self) -> WorkerView:
        """The one that computes the prompt."""
        return self.prefill or self.decode


class Policy:
    def __init__(
        self, fleet: Fleet, mode: Mode, disagg: Disagg, block_size: int, clock: Callable[[], float], rng: random.Random
    ) -> None:
        self._fleet = fleet
        self.mode = mode
        self.disagg = disagg
        self.block_size = block_size
        self._clock = clock
        self._rng = rng
        self._turns = count(), count()
        self._holding_s = 1.0  # How long a request keeps its place on a decode worker.
        self._popularity: OrderedDict[BlockHash, tuple[float, float]] = OrderedDict()  # A count, and its time.

    def note_holding_time(self, seconds: float) -> None:
        self._holding_s += (seconds - self._holding_s) / 32

    def choose(
        self,
        block_hashes: Sequence[BlockHash],
        num_tokens: int,
        beside: Route | None = None,
        needs: Needs = NOTHING,
        *,
        is_suspect: bool = False,
    ) -> Route | None:
        """None if no worker takes requests. `beside` is the route of another choice for the same prompt.

        A request that is suspected of killing workers gets only one, and the one with the fewest others.
        """
        decoders, prefillers = self.pools()
        if not decoders:
            return None
        if is_suspect:
            decoders, prefillers = [decoders[self._lowest([worker.all_requests for worker in decoders])]], []
        elif beside and beside.decode in decoders and beside.prefill in (None, *prefillers):
            decode, has_prompt = self._for_further_choice(decoders, beside.decode, block_hashes, num_tokens)
            if has_prompt:
                prefill = beside.prefill if self.disagg == "always" else None
                slots, depth = max(len(beside.depths), decode.slot + 1), (num_tokens - 1) // self.block_size
                return Route(decode, prefill, [depth] * slots, self.plan(decode, depth, None, decode))
            decoders = [decode]
        if self.mode != "kv":
            decoders, prefillers = self._by_baseline(decoders, 0), self._by_baseline(prefillers, 1)

        donors = [] if is_suspect else self._fleet.donors
        route = self.cheapest(decoders, prefillers, block_hashes, num_tokens, donors, needs)
        if (deepest := max(route.depths)) and any(worker.requests < route.decode.requests for worker in decoders):
            last = block_hashes[deepest - 1]
            self._popularity[last] = self._popularity_of(last) + 1, self._clock()
            self._popularity.move_to_end(last)
            if len(self._popularity) > _POPULAR_PREFIXES:
                self._popularity.popitem(last=False)
        return route

    def pools(self) -> tuple[list[WorkerView], list[WorkerView]]:
        """Those that may decode, and those that may compute prompts for them."""
        pools = self._fleet.open
        prefillers = pools["prefill"] if pools["decode"] and self.disagg != "never" else []
        return pools["decode"] or pools["prefill"], prefillers

    def plan(self, worker: WorkerView, depth: int, donor: WorkerView | None, decode: WorkerView) -> FetchPlan:
        """For the worker that computes the prompt."""
        tokens, token_s = depth * self.block_size, worker.bulk_s if self._fleet.is_measured else 0.0
        if donor is None:
            return FetchPlan(tokens, token_s)
        return FetchPlan(tokens, token_s, donor.peer, donor.member.node == worker.member.node, donor is decode)

    def _for_further_choice(
        self, decoders: list[WorkerView], first: WorkerView, block_hashes: Sequence[BlockHash], num_tokens: int
    ) -> tuple[WorkerView, bool]:
        """Its decode worker, and whether that has the prompt or is getting it. `first` has the first choice."""
        fewest = min(worker.requests for worker in decoders)
        if first.requests == fewest or first.requests < min(fewest + _TOGETHER, first.status.max_running):
            return first, True
        full = (num_tokens - 1) // self.block_size
        depths, crowding_s = self._fleet.index.match(block_hashes[:full]).depths, CROWDING * self._fleet.step_s

        def has_prompt(worker: WorkerView) -> bool:
            return worker is first or depths[worker.slot] == full > 0

        def cost(worker: WorkerView) -> tuple[bool, float]:
            work_s = (num_tokens - depths[worker.slot] * self.block_size) * worker.token_s
            copy_s = 0.0 if has_prompt(worker) else max(_COMPUTE * work_s, _TOGETHER * crowding_s)
            return worker.requests >= worker.status.max_running, worker.requests * crowding_s + copy_s

        return (best := min(decoders, key=cost)), has_prompt(best)

    def cheapest(
        self,
        decoders: list[WorkerView],
        prefillers: list[WorkerView],
        block_hashes: Sequence[BlockHash],
        num_tokens: int,
        donors: list[WorkerView],
        needs: Needs = NOTHING,
    ) -> Route:
        """Costs are in seconds. These loops run for every worker and every request, so they are written out."""
        step_s, size, (adapter, has_images) = self._fleet.step_s, self.block_size, needs
        match = self._fleet.index.match(block_hashes[: (num_tokens - 1) // size])
        depths, deepest = match.depths, max(match.depths)
        way_for = FetchCosts(self._fleet, match, size, _COMPUTE, donors).way_for
        # A popular prefix is worth a second copy, since every later request for it shares the cost of that.
        share = 1 / (1 + self._popularity_of(block_hashes[deepest - 1])) if deepest else 1.0
        # A worker is charged for the tokens that no worker has, and at a discount for popular blocks that others have.
        new_tokens, tokens_per_block = num_tokens - deepest * size, size * share
        crowding_s, blocks = CROWDING * step_s, -(-num_tokens // size)
        prefill, remote_s, remote_depth = None, inf, deepest
        if prefillers:
            costs = []
            for worker in prefillers:
                depth, _, fetch_s, _ = way_for(worker)
                tokens = new_tokens + (deepest - depth) * tokens_per_block
                requests = worker.requests * worker.ahead
                work = worker.backlog_tokens * worker.ahead + tokens * (_COMPUTE + _QUEUE * requests)
                costs.append(work * worker.token_s + fetch_s * share + requests * crowding_s)
            for at, worker in enumerate(prefillers) if adapter or has_images else ():
                if adapter:  # A prompt keeps its slot only while it is computed.
                    costs[at] += self.wait_for_adapter(worker, adapter, worker.backlog_tokens * worker.token_s)
                costs[at] += has_images * worker.encoder_s
            prefill = prefillers[self._lowest(costs)]
            remote_s, remote_depth = min(costs) + _HAND_OFF * step_s, way_for(prefill)[0]

        may_stay = not prefillers or self.disagg == "auto"
        costs, stays = [], []
        for worker in decoders:
            (depth, own_depth, fetch_s, _), requests = way_for(worker), worker.requests
            lacking = new_tokens + (deepest - own_depth) * tokens_per_block
            stall_s = work_s = (new_tokens + (deepest - depth) * tokens_per_block) * worker.token_s
            if depth > remote_depth:  # A stall of under a step is not worth computing cached blocks again.
                stall_s = max(0, work_s - step_s)
            here = worker.backlog_tokens * worker.ahead * worker.token_s + _COMPUTE * work_s + fetch_s * share
            here += _STALL * stall_s * (requests + _COMING_STREAMS)
            if has_images:
                here += worker.encoder_s
            there = remote_s + lacking * worker.link_s
            stay = may_stay and here <= there
            cost = (here if stay else there) + _STORE * lacking * worker.token_s + requests * worker.ahead * crowding_s
            if blocks > worker.free_blocks or requests >= worker.status.max_running:
                cost += self._wait_for_room(worker, blocks)
            costs.append(cost + self.wait_for_adapter(worker, adapter) if adapter else cost)
            stays.append(stay)
        best = self._lowest(costs)
        decode, prefill = decoders[best], None if stays[best] else prefill
        depth, _, _, donor = way_for(prefill or decode)
        return Route(decode, prefill, depths, self.plan(prefill or decode, depth, donor, decode))

    def _wait_for_room(self, worker: WorkerView, blocks: int) -> float:
        """In seconds. A worker frees all of its blocks and batch slots in about one holding time."""
        total, ahead = worker.status.total_blocks, worker.ahead
        used = (blocks + (total - worker.free_blocks) * ahead) / total
        return self._holding_s * max(0, used - 1, (worker.requests * ahead + 1) / worker.status.max_running - 1)

    def wait_for_adapter(self, worker: WorkerView, digest: str, holding_s: float | None = None) -> float:
        """In seconds: its load, and the wait for a slot if all are in use."""
        if (slots := worker.status.adapters) is None or worker.has_adapter(digest):
            return 0.0
        load_s = slots.loads.seconds / slots.loads.done if slots.loads.done else 0.0
        slot_s = 0.0 if slots.in_use < slots.slots else self._holding_s if holding_s is None else holding_s
        return max(load_s, _LOAD * self._fleet.step_s) + slot_s

    def _popularity_of(self, block_hash: BlockHash) -> float:
        """Lately, how many requests for this prefix went to a worker although another had fewer."""
        times, at = self._popularity.get(block_hash, (0.0, self._clock()))
        return float(times * 0.5 ** ((self._clock() - at) / _POPULARITY_HALF_LIFE_S))

    def _by_baseline(self, workers: list[WorkerView], pool: int) -> list[WorkerView]:
        if not workers:
            return []
        if self.mode == "round-robin":
            return [workers[next(self._turns[pool]) % len(workers)]]
        return [workers[self._lowest([0 if self.mode == "random" else worker.requests for worker in workers])]]

    def _lowest(self, costs: Sequence[float]) -> int:
        """Ties break at random, or several routers would all pick the same worker."""
        lowest = min(costs)
        return self._rng.choice([index for index, cost in enumerate(costs) if cost == lowest])
