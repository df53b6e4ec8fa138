"""Draws a seed's faults and deals them out.

A seed uses a few kinds of fault heavily, and the others not at all, which reaches corners that an even mix does not.
"""

from typing import get_args

from kvrelay.core.protocol import wire
from kvrelay.workers.vllm import messages
from tests.simulation.network import describe
from tests.simulation.scenario import START_S

_MESSAGES = get_args(wire.Message)
# A blow that waits for one of these lands in a phase too short to hit by chance.
_CUES = (wire.Submit, wire.Cancel, wire.Outputs, wire.Prefill, wire.Offer, wire.Offer, wire.Confirm, wire.Confirmed)
_CUES += (wire.Pull, wire.Pull, wire.HandOver)
_ON_TIME = (0.0,)


class Faults:
    def __init__(self, cluster):
        self._cluster, self._world, self._rng = cluster, cluster.world, cluster.world.rng
        rng, scenario = self._rng, cluster.scenario
        self._timeout_s = scenario.config.worker_timeout_s
        self.ends_at = 0.0  # No fault begins later, except by poison.
        self._mishaps = {}  # By type of message: the chance of one, and the kinds.
        self._cued = {}  # By type of message: a blow for the sender or the receiver of the next.
        self._stall_rate = self._tear_rate = 0.0
        self._late_rates, self._full_rate = {}, 0.0  # Of the tiers' copies.
        self._plugin_losses = {}  # By type of message between an adapter and its plug-in: the chance that it is lost.
        self._replay_s = 0.0  # If set, messages come again this much later, so whole conversations repeat.
        if rng.random() < 0.15 and not scenario.is_about_leases:
            return
        if rng.random() < 0.12:
            for _ in range(rng.choice([1, 1, 2, 3])):
                scenario.add_poison()
            if rng.random() < 0.5:
                return
        self.ends_at = START_S + scenario.span_s + rng.choice([0.2, self._timeout_s])
        cluster.network.meddle = self._meddle
        if rng.random() < 0.6:
            kinds = rng.sample(["lost", "late", "repeated"], rng.randint(1, 3))
            self._mishaps = dict.fromkeys(_MESSAGES, (rng.choice([0, 0.01, 0.05]), kinds))
            self._mishaps |= dict.fromkeys(rng.sample(_MESSAGES, rng.randint(1, 5)), (rng.choice([0.3, 0.8]), kinds))
        self._stall_rate, self._tear_rate = rng.choice([0, 0, 0.03, 0.2]), rng.choice([0, 0, 0, 0.1])
        if scenario.is_about_leases and rng.random() < 0.7:
            self._stall_rate, self._mishaps[wire.Revoked] = 0.15, (0.9, ["lost", "late"])
        elif scenario.is_about_leases or rng.random() < 0.05:
            self._replay_s = rng.uniform(0.2, 1) * self._timeout_s
            self._mishaps, self._stall_rate = dict.fromkeys(_MESSAGES, (0.8, ["repeated"])), 0
            self._mishaps[wire.Revoked] = 0.9, ["lost", "late"]
        kinds = [self._crash, self._freeze, self._freeze, self._disconnect, self._drain, self._change_role]
        if scenario.is_about_caches:
            kinds += [self._crash, self._drain, self._drain]
            if rng.random() < 0.3:  # A pull's lease ends unheard, and its reads go on.
                self._stall_rate, self._mishaps[wire.Revoked] = 0.15, (0.9, ["lost", "late"])
        if scenario.is_vllm:
            kinds += [self._crash_vllm, self._freeze_vllm, self._stall_vllm]
            if rng.random() < 0.5:
                self._plugin_losses = {messages.Step: rng.choice([0, 0.01, 0.1, 0.3])}
                self._plugin_losses |= dict.fromkeys((messages.Release, messages.Use), rng.choice([0, 0.3, 0.8]))
        blows = rng.choices(kinds, k=2)
        for _ in range(rng.choice([0, 1, 1, 2, 3, 6])):
            at = rng.choice(scenario.orders).at + rng.uniform(-0.05, 0.15)
            self._world.after(at, self._aim, rng.choice(blows))
        if rng.random() < 0.15:
            self._world.after(rng.uniform(0, self.ends_at), self._freeze, cluster.controller)
        if any(map(any, scenario.tier_blocks.values())):
            self._late_rates = {"copy": rng.choice([0, 0, 0.02, 0.1]), "disk": rng.choice([0, 0.02, 0.1])}
            self._full_rate = rng.choice([0, 0, 0.2, 1])
            for _ in range(rng.choice([0, 5, 40])):
                self._world.after(rng.uniform(START_S, self.ends_at), self._damage_file)

    def meddle_with_copy(self, worker):
        """How long the next block of a read stalls, and whether the read then fails."""
        stall_s, fails = 0.0, False
        if self._world.now < self.ends_at:
            if self._rng.random() < self._stall_rate:
                stall_s = self._a_while()
                self._world.fault("late read", worker.seat, stall_s)
            if fails := self._rng.random() < self._tear_rate:
                self._world.fault("failed read", worker.seat, stall_s)
        return stall_s, fails

    def meddle_with_tier(self, worker, kind):
        """How long the next block of a copy stalls."""
        if self._world.now < self.ends_at and self._rng.random() < self._late_rates.get(kind, 0):
            self._world.fault(f"late {kind}", worker.seat, stall_s := self._a_while())
            return stall_s
        return 0.0

    def is_disk_full(self, worker):
        """Like a damaged file, this is no fault that may excuse anything."""
        if is_full := self._world.now < self.ends_at and self._rng.random() < self._full_rate:
            self._world.reach("disk: a write fails", worker.name)
        return is_full

    def loses(self, worker, message):
        """Whether a message between an adapter and its plug-in is lost. It is said again, or missed, with a beat."""
        chance = self._plugin_losses.get(type(message))
        if is_lost := chance and self._world.now < self.ends_at and self._rng.random() < chance:
            self._world.fault(f"lost {type(message).__name__}", worker.seat, messages.BEAT_S)
        return is_lost

    def _meddle(self, message, sender, receiver):
        world, rng = self._world, self._rng
        if not START_S < world.now < self.ends_at:
            return _ON_TIME
        if blow := self._cued.pop(type(message), None):
            world.after(rng.uniform(0, 2 * self._cluster.scenario.latency_s), blow, rng.choice([sender, receiver]))
        chance, kinds = self._mishaps.get(type(message), (0, ()))
        if not chance or rng.random() >= chance:
            return _ON_TIME
        kind = rng.choice(kinds)
        delay = 0.0 if kind == "lost" else rng.choice([0.03, 0.3, 1]) * self._a_while()
        if kind == "repeated" and self._replay_s:
            delay = self._replay_s
        seat = (sender if sender.kind == "worker" else receiver).seat
        detail = world.trace and f"{sender.name} -> {receiver.name} {describe(message) or type(message).__name__}"
        world.fault(f"{kind} message", seat, delay, detail)
        return {"lost": (), "late": (delay,), "repeated": (0.0, delay)}[kind]

    def _aim(self, blow):
        cluster, rng = self._cluster, self._rng
        if rng.random() < 0.6:
            self._cued[rng.choice(_CUES)] = blow
        elif victims := [*cluster.live_workers(), *cluster.live_workers(), *cluster.frontends.values()]:
            blow(rng.choice(victims))

    def _damage_file(self):
        if workers := self._cluster.live_workers():
            self._rng.choice(workers).tiers.damage(self._rng)

    def _crash(self, process):
        if process.alive:
            self._world.fault(f"{process.kind} crash", process.seat)
            process.die()

    def _freeze(self, process):
        if not process.alive or process.frozen:
            return
        seconds = self._a_while()
        length = "long" if seconds > self._timeout_s else "short"
        self._world.fault(f"{length} {process.kind} freeze", process.seat, seconds, f"for {seconds:.3f} s")
        process.freeze(seconds)
        if process.kind == "worker" and seconds > self._timeout_s:
            if self._rng.random() < 0.6:  # Otherwise only the routers and its peers notice.
                self._cluster.controller.worker_froze(process.ranks[0])
            self._world.after(self._timeout_s + self._rng.random(), self._miss_pings, process)

    def _miss_pings(self, worker):
        for connection in list(self._cluster.network.connections.values()):
            if worker.frozen and connection.server in worker.ranks and connection.link.owner.kind == "worker":
                connection.cut()

    def _disconnect(self, process):
        if theirs := [c for c in self._cluster.network.connections.values() if process in (c.server, c.link.owner)]:
            connection = self._rng.choice(theirs)
            kind = f"broken {connection.link.owner.kind} connection"
            self._world.fault(kind, connection.server.seat, detail=connection.identity.decode())
            connection.cut()

    def _drain(self, process):
        if process.alive and process.kind == "worker":
            self._world.fault("drain", process.seat)
            self._cluster.controller.drain(process.ranks[0], self._rng.choice([0, 0.1, 5]))

    def _change_role(self, process):
        if process.alive and process.kind == "worker":
            self._cluster.controller.change_role(process.ranks[0])

    def _crash_vllm(self, process):
        if process.alive and process.kind == "worker":
            self._world.fault("vLLM crash", process.seat)
            process.lose_vllm()

    def _freeze_vllm(self, process):
        """Its beats stop too."""
        if process.alive and process.kind == "worker" and not process.vllm.frozen:
            self._world.fault("vLLM freeze", process.seat, seconds := self._a_while(), f"for {seconds:.3f} s")
            process.vllm.freeze(seconds)

    def _stall_vllm(self, process):
        if process.kind == "worker":
            process.vllm.stalls_until = self.ends_at

    def _a_while(self):
        return self._timeout_s * self._rng.uniform(*self._rng.choice([(0.02, 0.7), (0.7, 1.3), (1.1, 2.2)]))
