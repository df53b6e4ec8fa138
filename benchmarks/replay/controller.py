"""What the controller does for the planner, in virtual time: it switches, starts and removes workers."""

from dataclasses import dataclass
from functools import partial

from kvrelay.benchmarks.replay.cluster import VirtualCluster
from kvrelay.core.protocol import wire
from kvrelay.core.protocol.membership import Member
from kvrelay.deploy.autoscaling.planner import OBSERVE_INTERVAL_S, Planner, keeps_workers
from kvrelay.deploy.autoscaling.resizing import Sizes, begin_switch, choose_moves, finish_switch, is_drain_over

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
        self._drains: dict[str, float] = {}  # When each began.
        if config.planner:
            self._observe()

    def device_seconds(self) -> float:
        """A worker counts while it starts and while it drains."""
        cluster = self._cluster
        return self._spent + sum(cluster.members[name].devices * (cluster.now - at) for name, at in self._since.items())

    def _observe(self) -> None:
        cluster = self._cluster
        workers = [(member, cluster.workers[name].status()) for name, member in cluster.members.items()]
        if sizes := self._planner.observe(workers):
            self.changes.append(Change(round(cluster.now - self._began_at, 3), *sizes))
            self._resize(workers, sizes)
        cluster.at(cluster.now + OBSERVE_INTERVAL_S, self._observe)

    def _resize(self, workers: list[tuple[Member, wire.Status]], sizes: Sizes) -> None:
        cluster = self._cluster
        moves = choose_moves(workers, sizes, lambda _member, _role: self._may_switch)
        for name, role in moves.switch.items():
            begin_switch(cluster.members[name], role)
            self._follow_drain(cluster.members[name])
        for name in moves.leave:
            if (member := cluster.members[name]).state == "starting":
                self._remove(name)
            else:
                member.state, member.next_role = "draining", None
                self._follow_drain(member)
        for role in moves.join:
            cluster.add_worker(role, "starting")
        self._place()
        cluster.publish()

    def _follow_drain(self, member: Member) -> None:
        if member.state != "draining":
            self._drains.pop(member.id, None)
        elif member.id not in self._drains:
            self._drains[member.id] = now = self._cluster.now
            self._cluster.at(now + _POLL_S, partial(self._poll, member, now))

    def _poll(self, member: Member, began_at: float) -> None:
        cluster = self._cluster
        if self._drains.get(member.id) != began_at:  # That drain was called off.
            return
        is_idle = cluster.workers[member.id].engine.is_idle
        if not is_drain_over(began_at, cluster.now, self._config.drain_timeout_s, is_idle=is_idle):
            cluster.at(cluster.now + _POLL_S, partial(self._poll, member, began_at))
            return
        del self._drains[member.id]
        if member.next_role:
            finish_switch(member)
        else:
            self._remove(member.id)  # The routers move the streams that it still has.
            self._place()
        cluster.publish()

    def _remove(self, name: str) -> None:
        member = self._cluster.members.pop(name)
        self._spent += member.devices * (self._cluster.now - self._since.pop(name, self._cluster.now))

    def _place(self) -> None:
        """A new worker starts to load once there are free devices for it, so it may wait for others to leave."""
        cluster = self._cluster
        free = self._config.device_bounds[1] - sum(cluster.members[name].devices for name in self._since)
        for name, member in cluster.members.items():
            if name not in self._since and member.devices <= free:
                free -= member.devices
                self._since[name] = cluster.now
                cluster.at(cluster.now + cluster.hardware.start_s, partial(self._open, member))

    def _open(self, member: Member) -> None:
        member.state = "ready"
        self._cluster.publish()
