"""Routers and workers, joined by a queue of timed events in place of sockets, threads and devices."""

import copy
import heapq
import math
import random
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import count

from kvrelay.benchmarks.replay.timing import Hardware, Timing
from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol import wire
from kvrelay.core.protocol.block_hashes import BlockHasher
from kvrelay.core.protocol.membership import Member, Role, State
from kvrelay.kvtransfer.handoff import Identity, Read
from kvrelay.router.dispatch import Dispatcher
from kvrelay.workers.engine.cache.block_pool import BlockPool
from kvrelay.workers.engine.engine import Engine
from kvrelay.workers.engine.scheduling.scheduler import Scheduler
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.step import Draft, Histories, SamplerOutput, Step, StepResult
from kvrelay.workers.engine.tiers.copies import Copy, FromDisk, ToDisk
from kvrelay.workers.engine.tiers.lower_tiers import TierSizes, batch_blocks
from kvrelay.workers.engine.turn import Turn
from kvrelay.workers.sim.worker import step_limits

_MESSAGE_S = 0.00025
_TICK_S = 0.25
_LOOKAHEAD = 63  # A step's time grows with its contexts, so it cannot stand for any number.
_FILLER = wire.Token(0)


class VirtualCluster:
    def __init__(self, config: ServeConfig, num_blocks: int, hardware: Hardware, *, fast_forward: bool = True) -> None:
        self.now = 0.0
        # Nothing fails here, and an overloaded worker must not pass for a lost one.
        self.config = config = config.model_copy(update={"worker_timeout_s": 1e9})
        self.hardware = hardware
        self.fast_forward = fast_forward
        self.hasher = BlockHasher(b"replay", config.block_size)
        self.routers = {
            name: Dispatcher(config, self.hasher, partial(self._to_worker, name), self.clock, random.Random(name))
            for name in (b"f%d" % index for index in range(config.frontends))
        }
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = count()
        self._num_blocks = num_blocks
        self.workers: dict[str, _Worker] = {}  # Also those that have left.
        self.members: dict[str, Member] = {}
        for _ in range(config.prefill):
            self.add_worker("prefill", "ready")
        for _ in range(config.decode):
            self.add_worker("decode", "ready")
        self.publish()
        self.run(until=lambda: not self._events)
        self._tick()

    def clock(self) -> float:
        return self.now

    def add_worker(self, role: Role, state: State) -> str:
        name = f"w{len(self.workers)}"
        blocks, timing = self._num_blocks, self.hardware.timing
        if role == "prefill":
            blocks, timing = self.hardware.prefill_blocks or blocks, self.hardware.prefill_timing or timing
        self.workers[name] = _Worker(self, name, blocks, timing)
        self.members[name] = Member(name, role, state, address=name, devices=self.config.devices_of(role))
        return name

    def publish(self) -> None:
        """Tells the routers of `members`."""
        for router in self.routers.values():
            router.set_members([copy.copy(member) for member in self.members.values()])

    def at(self, moment: float, action: Callable[[], None]) -> None:
        heapq.heappush(self._events, (moment, next(self._order), action))

    def post(self, deliver: Callable[[], None]) -> None:
        self.at(self.now + _MESSAGE_S, deliver)

    def run(self, until: Callable[[], bool]) -> None:
        while not until():
            self.now, _, action = heapq.heappop(self._events)
            action()

    def _to_worker(self, sender: bytes, name: str, message: wire.Message) -> None:
        self.post(partial(self.workers[name].receive, sender, message))

    def to_router(self, router: Dispatcher, sender: str, message: wire.Message) -> None:
        if sender in self.members:
            router.receive(sender, message)

    def _tick(self) -> None:
        for router in self.routers.values():
            router.tick()
        idle = self._events and not any(router.states for router in self.routers.values())
        self.at(max(self.now + _TICK_S, self._events[0][0] if idle else 0), self._tick)


class _Worker:
    """An engine, and the `Ports` of its turn.

    Its host takes no time, so there is nothing to overlap, and it runs one step at a time. With nothing else to do,
    one decode step stands for a run of them, and returns a token for each. Any message cuts the run short at the end
    of the step that would then be running, so no request waits longer than it would have.
    """

    def __init__(self, cluster: VirtualCluster, name: str, num_blocks: int, timing: Timing) -> None:
        self._cluster = cluster
        self._timing = timing
        self._name = name
        scheduler = Scheduler(
            BlockPool(num_blocks), cluster.hasher, *step_limits(cluster.config), cluster.hardware.groups
        )
        self._tiers = tiers = cluster.hardware.tiers
        identity = Identity({"transport": "sim"}, name.encode(), tiers.block_bytes)
        batch = batch_blocks(tiers.block_bytes, cluster.hardware.groups.state_blocks)
        sizes = TierSizes(tiers.host_blocks, tiers.disk_blocks, batch)
        self.engine = Engine(scheduler, identity, cluster.config.worker_timeout_s, cluster.clock, tier_sizes=sizes)
        self._turn = Turn(self.engine, self, async_scheduling=False)
        if cluster.fast_forward:
            scheduler.lookahead = partial(_lookahead, scheduler)
        self._step: Step = ()
        self._began_at = self._step_s = 0.0
        self._run_length = 0
        self._free_at: defaultdict[type, float] = defaultdict(float)  # By the kind of read or copy.

    def receive(self, sender: bytes, message: wire.Message) -> None:
        self._turn.publisher.receive(sender, message)
        self._take_turn(interrupts=not isinstance(message, wire.Subscribe))

    def status(self) -> wire.Status:
        """A run of steps is counted when it ends, so this cuts it short for the next status."""
        self._take_turn(interrupts=True)
        return self.engine.status()

    def _receive_from_peer(self, peer: wire.Peer, message: wire.Message) -> None:
        self.engine.receive_from_peer(peer, message)
        self._take_turn(interrupts=not isinstance(message, wire.Holding))

    def _read_ended(self, read_id: int) -> None:
        self.engine.read_ended(read_id, None)
        self._take_turn(interrupts=True)

    def _copy_ended(self, copy_id: int) -> None:
        importing = len(self.engine.scheduler.importing)
        self.engine.copy_ended(copy_id, [])
        self._take_turn(interrupts=len(self.engine.scheduler.importing) < importing)

    def _take_turn(self, *, interrupts: bool) -> None:
        if self._step and interrupts and self._run_length > 1:
            done = math.floor((self._cluster.now - self._began_at) / self._step_s) if self._step_s else 0
            if done + 1 < self._run_length:
                self._queue_end(done + 1)
        self._turn.take()

    def forward(self, step: Step) -> None:
        self._step, self._began_at, self._step_s = step, self._cluster.now, self._timing.step_seconds(step)

    def sample(self, step: Step, histories: Histories) -> None:
        self._queue_end(1 + step[0].lookahead)

    def reply(self, receiver: bytes, message: wire.Message) -> bool:
        cluster = self._cluster
        if router := cluster.routers.get(receiver):
            cluster.post(partial(cluster.to_router, router, self._name, message))
        else:
            us = wire.Peer(self._name, self._name)
            cluster.post(partial(cluster.workers[receiver.decode()]._receive_from_peer, us, message))
        return True

    def send(self, peer: wire.Peer, message: wire.Message) -> None:
        self._cluster.post(partial(self._cluster.workers[peer.id].receive, self._name.encode(), message))

    def read(self, read: Read) -> None:
        if (block_s := self._tiers.link_s) is None:
            block_s = self._timing.transfer_seconds(self.engine.block_size)
        self._occupy(Read, len(read.local) * block_s, partial(self._read_ended, read.id))

    def copy(self, copy: Copy) -> None:
        if isinstance(copy, ToDisk | FromDisk):
            seconds = sum(len(file.slots) for file in copy.files) * self._tiers.disk_s
        else:
            seconds = len(copy.slots) * self._tiers.host_s
        self._occupy(type(copy), seconds, partial(self._copy_ended, copy.id))

    def forget(self, endpoint: bytes) -> None:
        """Nothing is connected."""

    def make_matcher(self, sequence: Sequence, token: int | None = None) -> None:
        raise AssertionError("a trace has no grammars")

    advance_matcher = drop_matcher = make_matcher

    def load_adapter(self, *_: object) -> None:
        raise AssertionError("a trace has no adapters and no images")

    encode_image = stop_encoding = load_adapter

    def _occupy(self, kind: type, seconds: float, then: Callable[[], None]) -> None:
        self._free_at[kind] = max(self._free_at[kind], self._cluster.now) + seconds
        self._cluster.at(self._free_at[kind], then)

    def _queue_end(self, length: int) -> None:
        self._run_length = length
        self._cluster.at(self._began_at + length * self._step_s, partial(self._end_step, self._step, length))

    def _end_step(self, step: Step, length: int) -> None:
        if step is self._step and length == self._run_length:  # Otherwise the run was cut short.
            self._step, filler = (), SamplerOutput((_FILLER,) * length)
            self.engine.finish_step(StepResult(tuple(filler if chunk.samples else SamplerOutput() for chunk in step)))
            if length <= step[0].lookahead:
                for sequence in self.engine.scheduler.running:
                    self.engine.scheduler.cache.trim(sequence)
            self._take_turn(interrupts=False)


def _lookahead(scheduler: Scheduler, sequences: list[Sequence]) -> dict[Sequence, Draft]:
    """The second token's time is reported, so its step runs alone. So does the last, which frees its blocks."""
    if not scheduler.cache.is_plain or any(sequence.num_output < 2 for sequence in sequences):
        return {}
    room = scheduler.pool.num_free // len(sequences) * scheduler.block_size
    length = min(_LOOKAHEAD, room, *(sequence.max_length - len(sequence.tokens) - 2 for sequence in sequences))
    return dict.fromkeys(sequences, Draft(length)) if length > 0 else {}
