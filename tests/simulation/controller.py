"""A controller that is never prompt: it notices, publishes, kills and restarts, each after a delay of its own."""

from copy import copy
from itertools import count
from math import inf

from kvrelay.core.protocol.membership import Member
from tests.simulation.frontend import Frontend
from tests.simulation.workers.adapted import start_vllm_worker
from tests.simulation.workers.native import NativeWorker
from tests.simulation.world import Process


class Controller(Process):
    kind = "controller"

    def __init__(self, cluster):
        super().__init__(cluster.world, "controller", "controller")
        self._cluster = cluster
        self._members = {}  # By seat.
        self._pids = count(1)
        self._outages = {}  # By process. Each lasts until the routers have been told of its replacement.
        self._told_at = {}  # By frontend.
        self._slowness_s = self.world.rng.choice([0.01, 0.1, 0.5])

    def start(self):
        for seat in self._cluster.scenario.roles:
            self._start_worker(seat, seat)
        for index in range(self._cluster.scenario.config.frontends):
            self._start_frontend(f"f{index}").set_members(self._copy_members())

    def open_outage(self, process):
        if process not in self._outages:
            self._outages[process] = self.world.fault("outage", process.seat, inf)

    def worker_died(self, worker):
        self.open_outage(worker)
        self.after(self._delay(), self._lose, worker)

    def worker_froze(self, worker):
        self.after(worker.engine.timeout_s + self._delay(), self._check_on, worker)

    def frontend_died(self, frontend):
        self.open_outage(frontend)
        self.after(self._delay(), self._replace_frontend, frontend)

    def drain(self, worker, timeout_s):
        """A signal reaches the worker alone. A scale-in is published as well."""
        self.open_outage(worker)
        worker.do(worker.drain, timeout_s)
        if self.world.rng.random() < 0.5:
            self.after(self._delay(), self._mark, worker, "draining")

    def change_role(self, worker):
        """As `kvrelay scale` does it: the worker drains at the routers' word alone, and is then listed anew."""
        member, roles = self._members[worker.seat], self._cluster.scenario.roles
        decoders = [it for it in self._members.values() if it.role == "decode" and not it.next_role]
        if member.address != worker.address or member.state != "ready" or decoders == [member]:
            return
        member.next_role = roles[worker.seat] = "prefill" if member.role == "decode" else "decode"
        if self._cluster.scenario.is_vllm:
            self.world.fault("role change", worker.seat)
            self.world.reach("role change: by a restart", worker.name)
            self._mark(worker, "draining")
            self.drain(worker, self.world.rng.choice([0, 0.1, 5]))
            return
        change = self.world.fault("role change", worker.seat, inf)
        self._mark(worker, "draining")
        self.after(self._delay(), self._take_role, worker, member, change, self.world.rng.choice([0, 3, 20]))

    def _take_role(self, worker, member, change, polls_left):
        """When the polls run out, it takes the role with requests of the old one still on it."""
        if worker.alive and not worker.engine.is_idle and polls_left:
            self.after(0.05, self._take_role, worker, member, change, polls_left - 1)
            return
        member.role, member.next_role = member.next_role, None
        if member.state == "draining" and worker not in self._outages:
            member.state = "ready"
            self.world.reach(f"role change: to {member.role}", worker.name)
            self.world.counts["role change: with requests left"] += not worker.engine.is_idle
        change.end = self._publish()

    def _check_on(self, worker):
        if worker.frozen and worker.alive:
            self.open_outage(worker)
            self._lose(worker)

    def _lose(self, worker):
        if self._mark(worker, "lost"):
            self.after(self._delay() * self.world.rng.choice([0, 3]), self._kill, worker)

    def _kill(self, worker):
        if worker.alive and not worker.frozen:
            self.world.reach("a worker ran on after it was declared lost", worker.name)
        worker.die()
        self.after(self._delay(), self._announce_start, worker)

    def _announce_start(self, old):
        # Mostly it keeps its id. Otherwise one worker leaves the list and another joins it.
        worker_id = self._members[old.seat].id if self.world.rng.random() < 0.8 else f"{old.seat}+{next(self._pids)}"
        self._members[old.seat] = Member(worker_id, self._cluster.scenario.roles[old.seat])
        self._publish()
        self.after(self._delay() * self.world.rng.choice([1, 1, 4]), self._replace_worker, old, worker_id)

    def _replace_worker(self, old, worker_id):
        self.world.reach("restart: worker", old.seat)
        self._start_worker(old.seat, worker_id)
        self._outages[old].end = self._publish()

    def _replace_frontend(self, old):
        self.world.reach("restart: frontend", old.seat)
        self._start_frontend(old.seat)
        self._outages[old].end = self._publish()

    def _start_worker(self, seat, worker_id):
        cluster, pid = self._cluster, next(self._pids)
        worker = (start_vllm_worker if cluster.scenario.is_vllm else NativeWorker)(cluster, seat, f"{seat}.{pid}")
        cluster.workers |= {rank.address: rank for rank in worker.ranks}
        self._members[seat] = member = Member(worker_id, cluster.scenario.roles[seat], "ready", pid=pid)
        member.node = cluster.scenario.nodes[seat]
        member.address, *member.further_addresses = (rank.address for rank in worker.ranks)

    def _start_frontend(self, seat):
        frontend = self._cluster.frontends[seat] = Frontend(self._cluster, seat, f"{seat}.{next(self._pids)}")
        return frontend

    def _mark(self, worker, state):
        member = self._members[worker.seat]
        if member.address != worker.address or member.state == "lost":
            return False
        member.state = state
        self.world.log(self.name, f"{worker.name} is {state}")
        self._publish()
        return True

    def _publish(self):
        """Returns when the last frontend will have heard."""
        now = self.world.now
        for frontend in self._cluster.frontends.values():
            self._told_at[frontend] = max(self._told_at.get(frontend, 0.0) + 1e-6, now + self._delay() / 2)
            frontend.after(self._told_at[frontend] - now, frontend.set_members, self._copy_members())
        return max(self._told_at.values())

    def _copy_members(self):
        return [copy(member) for member in self._members.values()]

    def _delay(self):
        return self._slowness_s * self.world.rng.random()
