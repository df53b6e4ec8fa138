"""What every engine's worker does with its sockets: the work of `Endpoint`, and of the loop around it."""

from collections import deque
from functools import partial
from math import inf
from unittest import mock

from kvrelay.core.protocol import wire
from kvrelay.core.protocol.membership import Limits
from kvrelay.core.protocol.screening import fault_in
from kvrelay.kvtransfer import exporter, importer
from tests.simulation.network import Link, describe
from tests.simulation.scenario import VOCABULARY
from tests.simulation.world import Process, ViolationError

# By words of its reason: how a hand-off failed, and whether that takes a fault.
_FAILURES = {
    "could not be loaded": ("no adapter", False),
    "could not be encoded": ("no embeddings", False),
    "preempted": ("preempted", False),
    "hand-offs of its own": ("the peer has changed roles", True),
    "no token": ("no token to bring", False),
    "expired": ("lease expired", True),
    "ended before": ("confirmation refused", True),
    "silent": ("peer silent", True),
    "broke": ("connection broke", True),
    "lost or repeated": ("offers out of order", True),
    "fingerprints": ("not greeted", True),
    "read failed": ("read failed", True),
    "could not load": ("load failed", True),
    "refuses": ("refused by vLLM", False),
    "no more of the prefix": ("nothing to give", False),
    "its own requests": ("taken back", False),
    "no room": ("no room", False),
}


class Worker(Process):
    """One routing target. A subclass gives it an `engine`, a `publisher`, a `pool`, `books` and `_work`."""

    kind = "worker"

    def __init__(self, cluster, seat, name):
        super().__init__(cluster.world, seat, name)
        self.ranks = [self]  # Its worker's data-parallel ranks, which live and die together.
        self._cluster = cluster
        self._scenario = cluster.scenario
        self._links = {}
        self._calls, self._requests, self._replies = [], [], []
        self._is_woken = False
        self._alarm_at = None
        self._stop_at = inf
        cluster.network.listeners[self.address] = self
        self._wake()

    def freeze(self, seconds):
        for rank in self.ranks:
            Process.freeze(rank, seconds)

    def is_poisoned(self, request_id, end):
        """Whether computing the request up to `end` kills this worker. The cluster is told if so."""
        is_immune = self._scenario.poison_spares_decode and self.seat[0] == "d"
        if kills := end > self._scenario.poison.get(request_id, inf) and not is_immune:
            self._cluster.poisoned(self, request_id)
        return kills

    def draw_seconds(self):
        """For half of a step."""
        world, scenario = self.world, self._scenario
        if scenario.long_steps and world.rng.random() < 0.015:
            scenario.long_steps -= 1
            world.reach("a step outlasts the timeout", self.name)
            return 1.3 * self.engine.timeout_s
        return scenario.step_s * world.rng.random()

    def drain(self, timeout_s):
        for rank in self.ranks:
            rank._stop_at = min(rank._stop_at, self.world.now + timeout_s)
            rank._call_soon(rank.publisher.drain)

    def die(self, *, linger=False):
        if self.alive:
            for rank in self.ranks:
                rank.alive = False
                self.world.log(rank.name, "is gone")
                self._cluster.network.hang_up(rank, linger=linger)
            self._cluster.controller.worker_died(self.ranks[0])

    def take_request(self, identity, frame):
        self._requests.append((identity, wire.decode(frame)))
        self._wake()

    def _take_reply(self, peer, message=None):
        """No message: the link broke."""
        self._replies.append((peer, self._links[peer], message))
        self._wake()

    def _call_soon(self, action, *args):
        self._calls.append((action, args))
        self._wake()

    def _wake(self):
        if not self._is_woken:  # Whatever comes meanwhile is handled in the same turn.
            self._is_woken = True
            self.after(0.0005 * self.world.rng.random(), self._turn)

    def _ring(self, alarm_at):
        if alarm_at == self._alarm_at:
            self._wake()

    def _turn(self):
        self._is_woken = False
        now = self.world.now
        self._receive()
        self._work()
        if not self.alive:
            return
        if (drained := all(rank.publisher.is_drained for rank in self.ranks)) or now >= self._stop_at:
            self.world.reach("drain: finished" if drained else "drain: timed out", self.name)
            self.die(linger=drained)
        elif self.publisher.due_at != self._alarm_at:
            self._alarm_at = self.publisher.due_at
            self.after(max(0.0, self._alarm_at - now) + 0.001, self._ring, self._alarm_at)

    def _receive(self):
        calls, requests, replies = self._calls, self._requests, self._replies
        self._calls, self._requests, self._replies = [], [], []
        for action, args in calls:
            action(*args)
        for identity, message in requests:
            if self.world.trace and (text := describe(message)):
                self.world.log(self.name, f"<- {identity.decode()} {text}")
            self.publisher.receive(identity, self._screen(message))
        for peer, link, message in replies:
            if self._links.get(peer) is not link:
                continue
            if self.world.trace:
                self.world.log(self.name, f"<- {peer.id} {describe(message) if message else 'hung up'}")
            if message:
                self.engine.receive_from_peer(peer, self._screen(message))
            else:
                self._links.pop(peer).close()
                self.engine.peer_lost(peer)

    def _screen(self, message):
        limits = Limits(self._scenario.max_model_len, VOCABULARY, takes_adapters=True, takes_images=True)
        if fault := fault_in(message, limits, self.engine.block_size):
            raise ViolationError(f"no cause: {self.name} would drop {describe(message)} for its {fault}")
        return message

    def reply(self, receiver, message):
        return self._cluster.network.reply(receiver, message)

    def send(self, peer, message):
        if peer not in self._links:
            take = partial(self._take_reply, peer)
            self._links[peer] = Link(self._cluster.network, self, peer.address, take, take, reports_refusal=True)
        self._links[peer].send(message)

    def _seeded_leases(self):
        return mock.patch.object(exporter.secrets, "randbits", lambda _: self.world.rng.getrandbits(30))

    def _note_import(self, event):
        if isinstance(event, importer.Imported):
            self.world.reach("hand-off: confirmed", self.name, event.key)
        elif isinstance(event, importer.Failed):
            self._note_failure(event.key, event.reason)

    def _note_failure(self, key, reason, kind="hand-off"):
        path, takes_a_fault = next((it for words, it in _FAILURES.items() if words in reason), (None, True))
        self.world.reach(f"{kind}: {path}", self.name, key)
        # A lost greeting shows only at the next hand-off.
        if path is None or (takes_a_fault and not self.world.is_disturbed):
            raise ViolationError(f"no cause: the {kind} of {key} failed, as {reason}")


class Watched(deque):
    def __init__(self, watch):
        super().__init__()
        self._watch = watch

    def append(self, event):
        self._watch(event)
        super().append(event)
