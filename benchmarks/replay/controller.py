"""What the controller does for the planner, in virtual time: it drains, re-roles, starts and removes workers."""

from dataclasses import dataclass
from functools import partial

from kvrelay.benchmarks.replay.cluster import VirtualCluster
from kvrelay.core.protocol import wire
from kvrelay.deploy.autoscaling.planner import Planner, keeps_workers
from kvrelay.deploy.autoscaling.resizing import Sizes, choose_moves

_PLAN_S = 1.0
_POLL_S = 0.25  # Also the shortest drain, in which the requests that were on their way arrive.


@dataclass(frozen=True, slots=True)
class Change:
    at_s: float  # From the first request.
    prefill: int
    decode: int


class VirtualController:
    def __init__(self, cluster: VirtualCluster) -> None:
        self.changes: list[Change] = []
        self._cluster = cluster
        self._config = config = cluster.config
        self._planner = Planner(config, cluster.clock)
        self._may_switch = keeps_workers(config)
        self._began_at = cluster.now
        self._since = dict.fromkeys(cluster.members, cluster.now)  # When each took its devices.
        self._spent = 0.0  # Device-seconds of those that have left.
        self._deadlines: dict[str, float] = {}  # Of those that drain.
        if config.planner:
            self._plan()

    def device_seconds(self) -> float:
        """A worker counts while it starts and while it drains."""
        cluster = self._cluster
        return self._spent + sum(cluster.members[name].devices * (cluster.now - at) for name, at in self._since.items())

    def _plan(self) -> None:
        cluster = self._cluster
        workers = [(member, cluster.workers[name].status()) for name, member in cluster.members.items()]
        if sizes := self._planner.observe(workers):
            self.changes.append(Change(round(cluster.now - self._began_at, 3), *sizes))
            self._resize(workers, sizes)
        cluster.at(cluster.now + _PLAN_S, self._plan)

    def _resize(self, workers: list[tuple[wire.Member, wire.Status]], sizes: Sizes) -> None:
        cluster = self._cluster
        moves = choose_moves(workers, sizes, lambda _member, _role: self._may_switch)
        for name, role in moves.switch.items():
            member = cluster.members[name]
            if member.state == "starting":
                member.role = role
            elif role == member.role:
                member.state, member.next_role = "ready", None
                del self._deadlines[name]
            else:
                self._drain(member, role)
        for name in moves.leave:
            if (member := cluster.members[name]).state == "starting":
                self._remove(name)
            else:
                self._drain(member, None)
        for role in moves.join:
            cluster.add_worker(role, "starting")
        self._place()
        cluster.publish()

    def _drain(self, member: wire.Member, next_role: wire.Role | None) -> None:
        member.state, member.next_role = "draining", next_role
        if member.id not in self._deadlines:
            self._deadlines[member.id] = deadline = self._cluster.now + self._config.drain_timeout_s
            self._cluster.at(self._cluster.now + _POLL_S, partial(self._poll, member, deadline))

    def _poll(self, member: wire.Member, deadline: float) -> None:
        cluster = self._cluster
        if self._deadlines.get(member.id) != deadline:
            return
        if cluster.now < deadline and not cluster.workers[member.id].engine.is_idle:
            cluster.at(cluster.now + _POLL_S, partial(self._poll, member, deadline))
            return
        del self._deadlines[member.id]
        if member.next_role:
            member.role, member.state, member.next_role = member.next_role, "ready", None
        else:
            self._remove(member.id)  # The routers move the streams that it still has.
            self._place()
        cluster.publish()

    def _remove(self, name: str) -> None:
        member = self._cluster.members.pop(name)
        self._spent += member.devices * (self._cluster.now - self._since.pop(name, self._cluster.now))

    def _place(self) -> None:
        """A new worker loads once its devices are free, which those that leave may have to make them."""
        cluster = self._cluster
        free = self._config.device_bounds[1] - sum(cluster.members[name].devices for name in self._since)
        for name, member in cluster.members.items():
            if name not in self._since and member.devices <= free:
                free -= member.devices
                self._since[name] = cluster.now
                cluster.at(cluster.now + cluster.hardware.start_s, partial(self._open, member))

    def _open(self, member: wire.Member) -> None:
        member.state = "ready"
        self._cluster.publish()
