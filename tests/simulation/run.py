"""One seed's run: clients and faults, then calm, in which the books must balance and a last request must succeed."""

import logging
from collections import Counter, defaultdict, deque

from tests.simulation import books
from tests.simulation.client import Client
from tests.simulation.controller import Controller
from tests.simulation.faults import Faults
from tests.simulation.network import Network
from tests.simulation.scenario import START_S, Scenario, has_inputs, runs_vllm, speculates
from tests.simulation.world import ViolationError, World

_LOOK_EVERY_S = 0.1
_HANG_S = 15  # With no fault in force and no token for anyone.
_LONGEST_RUN_S = 300
_CANCEL_S = 1.0
_STARVED_S = 8  # With no fault in force and no token for the oldest request. Each request comes to be that.
_STARVED_AMONG_FLOWS_S = 60  # A turn may take the whole of a tiny worker, and turns get an eighth of its time.


class Cluster:
    def __init__(self, seed, trace):
        self.world = world = World(seed, trace)
        self.scenario = Scenario(
            world.rng, is_vllm=runs_vllm(seed), has_drafts=speculates(seed), has_inputs=has_inputs(seed)
        )
        self.network = Network(world, self.scenario.latency_s)
        self.workers = {}  # By address, the dead too.
        self.frontends = {}  # By seat.
        self.disks = defaultdict(dict)  # By seat.
        self.controller = Controller(self)
        self.faults = Faults(self)
        self.progress_at = 0.0
        self._clients = {}  # By the id of each request.
        self._open = deque()  # The clients in their order of arrival, from the oldest that has not ended.
        self._oldest_since = 0.0
        self._kills = Counter()
        self._cancels_watched = 0

    def run(self):
        world, scenario = self.world, self.scenario
        world.log("scenario", scenario)
        self.controller.start()
        for order in scenario.orders:
            world.after(order.at, self._arrive, order)
        for _ in range(scenario.crowd):
            world.after(START_S, self._crowd_in, None)
        world.advance(max(self.faults.ends_at, *(order.at for order in scenario.orders)) + _LOOK_EVERY_S)
        self._settle()
        world.counts["seeds with no fault"] += not world.faults

        world.faults.clear()  # From here on, nothing excuses an error.
        self._arrive(scenario.order(world.now))
        self._settle()

    def live_workers(self):
        return list(self.network.listeners.values())

    def poisoned(self, worker, request_id):
        """A try can cost a prefill worker, and then the decode worker that steps in for it."""
        self.world.fault("poison", worker.seat, detail=request_id)
        self._kills[request_id] += 1
        kinds = Counter(fault.kind for fault in self.world.faults)
        tries = 4 if kinds.keys() <= {"poison", "outage"} else 8
        free_tries = kinds["drain"] + kinds["role change"] + self._clients[request_id].pauses
        if self._kills[request_id] > 2 * (tries + free_tries):
            raise ViolationError(f"poison: {request_id} has killed {self._kills[request_id]} workers")

    def watch_cancel(self, request_id, faults):
        self._cancels_watched += 1
        self.world.after(_LOOK_EVERY_S, self._check_cancel, request_id, faults, self.world.now)

    def _check_cancel(self, request_id, faults, cancelled_at):
        world = self.world
        if not faults():
            heard_by = cancelled_at + 2 * self.scenario.latency_s + 0.002
            left = {w.name: found for w in self.live_workers() if (found := w.books.remains(w, request_id, heard_by))}
            if not left:
                world.counts["a cancel freed both pools in time"] += 1
            elif world.now + _LOOK_EVERY_S <= cancelled_at + _CANCEL_S:
                world.after(_LOOK_EVERY_S, self._check_cancel, request_id, faults, cancelled_at)
                return
            else:
                raise ViolationError(f"slow cancel: a second later, {request_id} has left {left}")
        self._cancels_watched -= 1

    def _arrive(self, order):
        self.progress_at = self.world.now
        if frontends := [frontend for frontend in self.frontends.values() if frontend.alive]:
            self._open.append(client := Client(self, self.world.rng.choice(frontends), order))
            self._clients |= {request.id: client for request in order.requests}
            return client
        return None

    def _crowd_in(self, client):
        """One of the crowd. It never leaves the cluster a quiet moment in which a starving request could get in."""
        world, orders = self.world, self.scenario.orders
        if not (client and client.is_open):
            others = (self._clients.get(order.requests[0].id) for order in orders)
            if world.now > max(order.at for order in orders) and not any(it and it.is_open for it in others):
                return
            client = self._arrive(self.scenario.small_order(world.now))
            world.counts["a request of the crowd"] += 1
        world.after(self.scenario.step_s if client and client.is_open else _LOOK_EVERY_S, self._crowd_in, client)

    def _check_oldest_is_served(self):
        world = self.world
        while self._open and not self._open[0].is_open:
            self._open.popleft()
            self._oldest_since = world.now
        if self._open:
            oldest = self._open[0]
            waited_s = world.now - max(self._oldest_since, oldest.served_at, world.calm_at + self.scenario.echo_s)
            most_s = _STARVED_S if len(self.scenario.flows) == 1 else _STARVED_AMONG_FLOWS_S
            if waited_s > most_s and self.progress_at > world.now - 1:
                raise ViolationError(f"starved: {oldest.choices[0].id} has had no token for {waited_s:.0f} s")

    def _settle(self):
        world, scenario = self.world, self.scenario
        # A request that nobody wants is found by a timeout, and then its lease by another. A step may be long.
        patience_s = 2 * scenario.echo_s + 1.3 * scenario.config.worker_timeout_s
        while True:
            self._check_oldest_is_served()
            calm_at = world.calm_at
            quiet_s = world.now - max(calm_at, self.progress_at)
            waiting = [c.id for f in self.frontends.values() for it in f.clients for c in it.choices if not c.ended]
            if world.now > _LONGEST_RUN_S or (waiting and quiet_s > _HANG_S):
                raise ViolationError(f"hang: {waiting or 'the cluster'} never came to an end")
            if not waiting and not self._cancels_watched and world.now > calm_at + 2 * scenario.latency_s:
                if next(books.imbalances(self), None) is None:
                    return
                if quiet_s > patience_s:
                    raise ViolationError(f"books: {'; '.join(books.imbalances(self))}")
            world.advance(_LOOK_EVERY_S)


def simulate(seed, trace=None):
    """Returns how often each path was reached. Raises if a promise is broken, or if the product does."""
    logger = logging.getLogger("kvrelay.workers")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        cluster = Cluster(seed, trace)
        cluster.run()
    except Exception as error:
        error.add_note(f"Replay it with: python -m tests.simulation --seed {seed}")
        raise
    finally:
        logger.setLevel(level)
    return +cluster.world.counts
