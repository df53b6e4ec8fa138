"""What `router/connections.py` does for a dispatcher."""

import random
from functools import partial

from kvrelay.core.protocol import wire
from kvrelay.core.protocol.screening import is_sound
from kvrelay.router.dispatch import Dispatcher
from tests.simulation.network import Link, describe
from tests.simulation.world import Process, ViolationError

_TICK_INTERVAL_S = 0.2


class Frontend(Process):
    kind = "frontend"

    def __init__(self, cluster, seat, name):
        super().__init__(cluster.world, seat, name)
        self._cluster = cluster
        scenario, rng = cluster.scenario, random.Random(self.world.rng.getrandbits(32))
        self.dispatcher = Dispatcher(scenario.config, scenario.hasher, self._send, self.world.clock, rng)
        self.clients = []  # Those that are still waiting for something.
        self._links = {}
        self._schedule_tick()

    def set_members(self, members):
        self.world.log(self.name, f"members {', '.join(f'{m.id} {m.state}' for m in members)}")
        serving = (member for member in members if member.state in ("ready", "draining"))
        wanted = {target: address for member in serving for target, address in member.targets.items()}
        for worker_id, link in list(self._links.items()):
            if wanted.get(worker_id) != link.address:
                self._links.pop(worker_id).close()
        for worker_id, address in wanted.items():
            if worker_id not in self._links:
                on_message, on_break = partial(self._receive, worker_id), partial(self._disconnected, worker_id)
                self._links[worker_id] = Link(self._cluster.network, self, address, on_message, on_break)
        self.dispatcher.set_members(members)

    def die(self):
        self.alive = False
        self._cluster.network.hang_up(self)
        for client in list(self.clients):
            client.lose_frontend()
        self._cluster.controller.frontend_died(self)

    def _send(self, worker_id, message):
        if worker_id in self._links:
            self._links[worker_id].send(message)

    def _receive(self, worker_id, message):
        if self.world.trace and (text := describe(message)):
            self.world.log(self.name, f"<- {worker_id} {text}")
        if isinstance(message, wire.Status) and not is_sound(message):
            raise ViolationError(f"no cause: {self.name} would drop {message}")
        view = self.dispatcher.fleet.workers[worker_id]
        was_in_step = view.event_number is not None
        if isinstance(message, wire.Outputs) and not all(self.dispatcher._current(o.key) for o in message.outputs):
            self.world.reach("tokens of an attempt that was given up", self.name)
        moves = self.dispatcher.counts.queue_moves
        self.dispatcher.receive(worker_id, message)
        self.world.counts["a queued request moves"] += self.dispatcher.counts.queue_moves - moves
        if was_in_step and view.event_number is None:
            self.world.reach("an index needs a new snapshot", self.name, worker_id)

    def _disconnected(self, worker_id):
        self.world.log(self.name, f"<- {worker_id} hung up")
        self.dispatcher.disconnected(worker_id)

    def _schedule_tick(self):
        self.after(_TICK_INTERVAL_S, self._tick, self.world.now + _TICK_INTERVAL_S)

    def _tick(self, due_at):
        self._schedule_tick()
        if self.world.now - due_at < self._cluster.scenario.config.worker_timeout_s / 4:
            self.dispatcher.tick()
            for client in self.clients:
                client.check_not_stranded()
        else:
            self.dispatcher.fleet.send_heartbeats()
