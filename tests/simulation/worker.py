"""An engine and the `Ports` of its turn, with a model and a transport that take virtual time."""

from collections import deque
from copy import deepcopy
from functools import partial
from math import inf
from unittest import mock

from kvrelay.core.protocol import wire
from kvrelay.core.protocol.screening import fault_in
from kvrelay.kvtransfer import decode_side, prefill_side
from kvrelay.kvtransfer.handoff import Identity
from kvrelay.workers.engine.engine import Engine
from kvrelay.workers.engine.scheduler import Scheduler
from kvrelay.workers.engine.turn import Turn
from tests.simulation import books
from tests.simulation.checked_kv import CheckedPool, CheckedRunner
from tests.simulation.network import Link, describe
from tests.simulation.scenario import VOCABULARY
from tests.simulation.world import Process, ViolationError
from tests.support.toy_model import make_matcher

# By words of its reason: how a hand-off failed, and whether that takes a fault.
_FAILURES = {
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
}


class Worker(Process):
    def __init__(self, cluster, seat, name):
        super().__init__(cluster.world, seat, name)
        self._cluster = cluster
        self._scenario = scenario = cluster.scenario
        config = scenario.config
        self._runner = CheckedRunner(scenario.num_blocks[seat], config.block_size, scenario.truths)
        self.pool = CheckedPool(self._runner, scenario.contents)
        scheduler = Scheduler(self.pool, scenario.hasher, config.max_num_seqs, config.max_num_batched_tokens)
        scheduler.queues.patience_s = scenario.patience_s
        block_bytes = decode_side._MAX_READ_BYTES // scenario.blocks_in_a_read
        identity = Identity({"transport": "toy"}, self.address.encode(), block_bytes)
        with mock.patch.object(prefill_side.secrets, "randbits", lambda _: self.world.rng.getrandbits(30)):
            self.engine = Engine(scheduler, identity, config.worker_timeout_s, self.world.clock)
        self.engine._importer.events = _Watched(self._note_import)
        self.turn = Turn(self.engine, self, async_scheduling=config.async_scheduling)
        self.publisher = self.turn.publisher
        self.scheduled_at = deque()  # Of the steps in flight.
        self._orders = deque()  # What the device has yet to finish, in order.
        self.reads = {}  # By id, those whose end the engine has not been told of.
        self._links = {}
        self._calls, self._requests, self._replies = [], [], []
        self._is_woken = False
        self._alarm_at = None
        self._stop_at = inf
        self._preemptions = 0
        cluster.network.listeners[self.address] = self
        self._wake()

    def drain(self, timeout_s):
        self._stop_at = min(self._stop_at, self.world.now + timeout_s)
        self._call_soon(self.publisher.drain)

    def die(self, *, linger=False):
        if self.alive:
            self.alive = False
            self.world.log(self.name, "is gone")
            self._cluster.network.hang_up(self, linger=linger)
            self._cluster.controller.worker_died(self)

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
        self.turn.take()
        if (drained := self.publisher.is_drained) or now >= self._stop_at:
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
        limits = wire.Limits(self._scenario.max_model_len, VOCABULARY)
        if fault := fault_in(message, limits, self.engine.scheduler.block_size):
            raise ViolationError(f"no cause: {self.name} would drop {describe(message)} for its {fault}")
        return message

    def reply(self, receiver, message):
        return self._cluster.network.reply(receiver, message)

    def send(self, peer, message):
        if peer not in self._links:
            take = partial(self._take_reply, peer)
            self._links[peer] = Link(self._cluster.network, self, peer.address, take, take, reports_refusal=True)
        self._links[peer].send(message)

    def forget(self, endpoint):
        pass

    def make_matcher(self, sequence):
        delay = self.world.rng.uniform(0, 3 * self._scenario.step_s)
        self.after(delay, self._call_soon, self.engine.matcher_made, sequence, make_matcher(sequence.request))

    def advance_matcher(self, sequence, token):
        self.world.reach("a mask is late for its step" if token is None else "a slow grammar sits out", self.name)
        delay = self.world.rng.uniform(0, 4 * self._scenario.step_s)
        self.after(delay, self._call_soon, self.engine.matcher_advanced, sequence)

    def drop_matcher(self, sequence):
        """It is always too late."""

    def forward(self, step):
        world, scheduler = self.world, self.engine.scheduler
        self.scheduled_at.append(world.now)
        if scheduler.preemptions > self._preemptions:
            self._preemptions = scheduler.preemptions
            world.reach("preemption", self.name)
        world.counts["steps while a request is suspended"] += bool(scheduler.queues.suspended)
        world.counts["steps while a preempted import's reads go on"] += bool(scheduler._admission.releasing)
        world.counts["steps of a suspect alone"] += scheduler._admission.isolated is not None
        if self.seat[0] == "p" and books.is_full(self):
            full = {worker.seat[0] for worker in self._cluster.live_workers() if books.is_full(worker)}
            world.counts["steps with both sides full"] += "d" in full
        world.counts["steps while a request waits for its prefix owner"] += any(
            it.prefix_owner for it in scheduler.waiting
        )
        world.counts["two steps in flight"] += len(scheduler.in_flight) == 2
        if world.trace:
            world.log(self.name, "step " + "; ".join(f"{c.request.key} {c.start}:{c.end} in {c.blocks}" for c in step))
        self._order(self._draw_seconds(), self._compute, step)

    def sample(self, step, histories):
        self.world.counts["a grammar's mask waits for the step before"] += any(
            chunk.row in histories and not chunk.tokens for chunk in step
        )
        self._order(self._draw_seconds(), self._conclude, step, deepcopy(histories))  # They must be right by now.

    def _draw_seconds(self):
        """For half of a step."""
        world, scenario = self.world, self._scenario
        if scenario.long_steps and world.rng.random() < 0.015:
            scenario.long_steps -= 1
            world.reach("a step outlasts the timeout", self.name)
            return 1.3 * self.engine.timeout_s
        return scenario.step_s * world.rng.random()

    def _order(self, seconds, action, *args):
        self._orders.append((seconds, action, args))
        if len(self._orders) == 1:
            self.after(seconds, self._carry_out)

    def _carry_out(self):
        _, action, args = self._orders.popleft()
        action(*args)
        if self._orders:
            self.after(self._orders[0][0], self._carry_out)

    def _compute(self, step):
        for chunk in step:
            is_immune = self._scenario.poison_spares_decode and self.seat[0] == "d"
            if chunk.end > self._scenario.poison.get(chunk.request.id, inf) and not is_immune:
                self._cluster.poisoned(self, chunk.request)
                return
            self.pool.compute(chunk)

    def _conclude(self, step, histories):
        late_rows = frozenset(row for row in histories if self.world.rng.random() < 0.1)
        self._call_soon(self._finish_step, self._runner.conclude(step, histories, late_rows))

    def _finish_step(self, result):
        self.scheduled_at.popleft()
        sequences = self.engine.scheduler.in_flight[0].sequences
        self.world.counts["a step ends after its request"] += any(it.queue is None for it in sequences)
        self.engine.finish_step(result)

    def read(self, read):
        self.world.log(self.name, f"read {read.id} of {read.endpoint.decode()} {read.remote} into {read.local}")
        self.reads[read.id] = read
        pairs = list(zip(read.remote, read.local, strict=True))
        self.world.rng.shuffle(pairs)
        self._schedule_copy(read, self._cluster.workers[read.endpoint.decode()], pairs)

    def _schedule_copy(self, read, source, pairs):
        # The world's timer and not the process's: a device goes on copying into a frozen process.
        stall_s, fails = self._cluster.faults.meddle_with_copy(self)
        delay = stall_s + self._scenario.copy_s * self.world.rng.random()
        self.world.after(delay, self._copy, read, source, pairs, fails)

    def _copy(self, read, source, pairs, fails):
        if not self.alive:
            return
        if source.alive and source.frozen and self._scenario.reads_need_source:
            self.world.after(0.05, self._copy, read, source, pairs, fails)
            return
        remote, local = pairs.pop()
        fails = fails or not source.alive
        self.world.log(self.name, f"read {read.id} {'tears' if fails else 'fills'} block {local}")
        self.pool.overwrite(local, ["torn"] * len(self.pool.memory[local]) if fails else source.pool.memory[remote])
        if pairs and not fails:
            self._schedule_copy(read, source, pairs)
        else:
            self.do(self._call_soon, self._end_read, read, "the read failed" if fails else None)

    def _end_read(self, read, error):
        del self.reads[read.id]
        importer = self.engine._importer
        pull, _ = importer._reads[read.id]
        if importer._imports.get(pull.key) is not pull:
            self.world.reach("a read ends after it was given up", self.name, read.id)
        self.engine.read_ended(read.id, error)

    def _note_import(self, event):
        if isinstance(event, decode_side.Imported):
            self.world.reach("hand-off: confirmed", self.name, event.key)
        elif isinstance(event, decode_side.Failed):
            path, takes_a_fault = next(value for words, value in _FAILURES.items() if words in event.reason)
            self.world.reach(f"hand-off: {path}", self.name, event.key)
            if takes_a_fault and not self.world.is_disturbed:  # A lost greeting shows only at the next hand-off.
                raise ViolationError(f"no cause: the hand-off of {event.key} failed, as {event.reason}")


class _Watched(deque):
    def __init__(self, watch):
        super().__init__()
        self._watch = watch

    def append(self, event):
        self._watch(event)
        super().append(event)
