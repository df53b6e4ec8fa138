"""What one router knows of the workers: who is alive, how busy and how fast they are, and what they have cached.

All of it is soft state that the workers' messages rebuild, so routers agree without talking to each other.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from math import inf

from kvrelay.core.protocol import wire
from kvrelay.core.protocol.block_hashes import BlockHash
from kvrelay.core.protocol.membership import Member, Role
from kvrelay.router.flows import share_ahead
from kvrelay.router.index import PrefixIndex

_MOST_HASHES = 2**14  # That the index takes at a time. A disk's snapshot at once would stall every stream.
_SAME_RATE = 1.3  # Rates within this factor differ by noise, which must not outweigh a cached prefix.


@dataclass(slots=True, eq=False)
class WorkerView:
    """A routing target: a worker, or one of its data-parallel ranks."""

    id: str
    address: str
    member: Member
    slot: int
    # All the targets of its worker, itself among them. They are live, drain and are lost together.
    ranks: "list[WorkerView]" = field(default_factory=list, repr=False)
    status: wire.Status = field(default_factory=wire.Status)
    live: bool = False
    heard_at: float = -inf
    event_number: int | None = None  # Of the last cache event that was applied. None: a snapshot is needed.
    # Changes that the index has yet to take, oldest first: those stored, those removed, and their tier.
    unindexed: deque[tuple[list[BlockHash], list[BlockHash], int]] = field(default_factory=deque)
    unreported: "dict[str, Booking]" = field(default_factory=dict)  # By request id: those not yet in `status`.
    dispatches: int = 0  # The requests that this router has booked on it.
    # Its last status, plus `unreported`.
    requests: int = 0
    backlog_tokens: int = 0
    free_blocks: int = 0
    ahead: float = 1.0  # The share of that load which the request that is being routed would have to wait for.
    # Seconds for a token: to compute it in a prompt, and to get it by a hand-off, a load or a pull.
    token_s: float = 0.0
    bulk_s: float = 0.0  # Without a step's fixed cost, which is most of `token_s` while nearly every prompt hits.
    link_s: float = 0.0
    host_s: float = 0.0
    disk_s: float = 0.0
    near_s: float = 0.0  # From its own node.
    far_s: float = 0.0

    @property
    def peer(self) -> wire.Peer:
        return wire.Peer(self.id, self.address)

    @property
    def is_starting(self) -> bool:
        """A ready worker counts as starting until this router has its first status."""
        state = self.member.state
        return state == "starting" or (state == "ready" and not all(it.status.total_blocks for it in self.ranks))

    @property
    def is_draining(self) -> bool:
        return self.member.state == "draining" or any(it.status.draining for it in self.ranks)

    def has_room(self, blocks: int, count: float = 1) -> bool:
        """For so many requests of that size."""
        return count * blocks <= self.free_blocks and self.requests + count <= self.status.max_running

    @property
    def encoder_s(self) -> float:
        """The time that its waiting images will take to encode."""
        images = self.status.images
        return images.waiting * images.encodes.seconds / images.encodes.done if images and images.encodes.done else 0.0

    def has_adapter(self, digest: str) -> bool:
        """It has a slot for it, or has just been sent a request that will get it one."""
        slots = self.status.adapters
        return bool(slots and digest in slots.resident) or any(it.adapter == digest for it in self.unreported.values())

    @property
    def all_requests(self) -> int:
        """On all the ranks of its worker."""
        return sum(it.requests for it in self.ranks)


@dataclass(slots=True, eq=False)
class Booking:
    """What a request will add to a worker. It counts at once, because bursts outrun the workers' reports."""

    worker: WorkerView
    request_id: str
    tokens: int
    blocks: int
    block_hashes: Sequence[BlockHash]
    flow: wire.Flow = wire.DEFAULT_FLOW
    adapter: str = ""  # Its digest.


class Fleet:
    def __init__(self, send: Callable[[str, wire.Message], None], clock: Callable[[], float], timeout_s: float) -> None:
        self.workers: dict[str, WorkerView] = {}  # By the target's id.
        self.whole_workers: list[list[WorkerView]] = []  # Each one's ranks.
        self.index = PrefixIndex()
        self.open: dict[Role, list[WorkerView]] = {"prefill": [], "decode": []}  # Those that take requests.
        self.donors: list[WorkerView] = []  # Those of them that peers can pull from.
        self.leaving: list[WorkerView] = []  # Those that drain, and can hand their streams over.
        # Over all workers. These first guesses last only until one has run a step.
        self.token_s = 1e-4
        self.step_s = 0.01
        self.is_measured = False  # `token_s` is no longer the guess.
        self.bulk_s = inf
        self._send = send
        self._clock = clock
        self._timeout_s = timeout_s
        self._next_greeting = 0.0
        self._has_flows = False  # Some request has been of another flow than the default one.

    def set_members(self, members: list[Member]) -> list[WorkerView]:
        """Returns the workers that are no more. Remove each one's index slot once its requests have moved."""
        gone, self.workers, self.whole_workers = self.workers, {}, []
        for member in members:
            ranks: list[WorkerView] = []
            for target, address in member.targets.items():
                # A restarted worker keeps its id, and nothing else.
                known = gone.get(target)
                if known and (known.address, known.member.pid) == (address, member.pid):
                    worker = gone.pop(target)
                else:
                    worker = WorkerView(target, address, member, self.index.add_slot())
                    worker.token_s, worker.bulk_s = self.token_s, min(self.token_s, self.bulk_s)
                worker.member, worker.ranks, self.workers[target] = member, ranks, worker
                ranks.append(worker)
            self.whole_workers.append(ranks)
        for worker in gone.values():
            worker.live = False
        self._update_liveness()
        self._greet(worker for worker in self.workers.values() if not worker.live)
        return list(gone.values())

    def receive(self, worker: WorkerView, message: wire.Message) -> None:
        worker.heard_at = self._clock()
        if isinstance(message, wire.Status):
            changed = not worker.live or worker.status.draining != message.draining
            self._take_status(worker, message)
            if changed:
                self._update_liveness()
        elif isinstance(message, wire.CacheEvents):
            self._take_events(worker, message)

    def disconnected(self, worker: WorkerView) -> None:
        worker.heard_at = -inf
        self._update_liveness()

    def tick(self) -> None:
        self._update_liveness()
        statuses = [worker.status for worker in self.workers.values() if worker.live]
        if token_s := _pooled([status.prefill for status in statuses]):
            self.token_s, self.is_measured = token_s, True
        self.bulk_s = _pooled([status.bulk for status in statuses]) or self.bulk_s
        self.step_s = _pooled([status.decode for status in statuses]) or self.step_s
        for worker in self.workers.values():
            own, evidence = (status := worker.status).prefill, wire.EVIDENCE_TOKENS
            token_s = (own.seconds + evidence * self.token_s) / (own.count + evidence)
            worker.token_s = self.token_s if 1 / _SAME_RATE < token_s / self.token_s < _SAME_RATE else token_s
            worker.bulk_s, worker.link_s = min(worker.token_s, self.bulk_s), status.link.per_token
            if self.is_measured:  # Or a tier could lose against the guess.
                worker.host_s, worker.disk_s = (it.speed.per_token if it else 0.0 for it in (status.host, status.disk))
                if pulls := status.pulls:
                    worker.near_s, worker.far_s = pulls.near.per_token, max(pulls.near.per_token, pulls.far.per_token)
        if behind := next((worker for worker in self.workers.values() if worker.unindexed), None):
            self._index_some(behind)
        self.index.sweep()
        self.send_heartbeats()

    def send_heartbeats(self) -> None:
        if self._clock() >= self._next_greeting:
            self._next_greeting = self._clock() + wire.heartbeat_s(self._timeout_s)
            self._greet(self.workers.values())

    def weigh_for(self, flow: wire.Flow) -> None:
        """Sets each worker's `ahead`. Call it before a request of that flow is routed."""
        self._has_flows = self._has_flows or flow != wire.DEFAULT_FLOW
        for worker in self.workers.values() if self._has_flows else ():
            status = worker.status
            counts = dict(status.flows)
            if not counts and (unnamed := status.running + status.waiting):
                counts[wire.DEFAULT_FLOW] = unnamed
            for booking in worker.unreported.values():
                counts[booking.flow] = counts.get(booking.flow, 0) + 1
            worker.ahead = share_ahead(flow, counts) if len(counts) > (flow in counts) else 1.0

    def book(self, booking: Booking) -> Booking:
        booking.worker.unreported[booking.request_id] = booking
        booking.worker.dispatches += 1
        self._count(booking, 1)
        self.index.book(booking.worker.slot, booking.block_hashes)
        return booking

    def unbook(self, booking: Booking) -> None:
        if booking.worker.unreported.pop(booking.request_id, None):
            self._count(booking, -1)
        self.index.unbook(booking.worker.slot, booking.block_hashes)

    @staticmethod
    def _count(booking: Booking, sign: int) -> None:
        worker = booking.worker
        worker.requests += sign
        worker.backlog_tokens += sign * booking.tokens
        worker.free_blocks -= sign * booking.blocks

    def _take_status(self, worker: WorkerView, status: wire.Status) -> None:
        worker.status = status
        if status.flows:
            self._has_flows = True
        worker.requests = status.running + status.waiting
        worker.backlog_tokens = status.backlog_tokens
        worker.free_blocks = status.total_blocks - status.pinned_blocks - status.wanted_blocks
        for request_id in status.arrived:
            worker.unreported.pop(request_id, None)
        for booking in worker.unreported.values():
            self._count(booking, 1)
        if worker.event_number is not None and status.event_number > worker.event_number:
            self._resynchronise(worker)

    def _take_events(self, worker: WorkerView, events: wire.CacheEvents) -> None:
        if worker.event_number is not None and events.number <= worker.event_number:
            return
        if events.snapshot:
            self.index.clear(worker.slot)
            worker.unindexed.clear()
        elif worker.event_number != events.number - 1:
            if worker.event_number is not None:
                self._resynchronise(worker)
            return
        self.index.update(worker.slot, events.stored, events.removed)
        for tier, (stored, removed) in zip((wire.HOST, wire.DISK), events.lower, strict=False):
            pieces = [stored[at : at + _MOST_HASHES] for at in range(0, max(1, len(stored)), _MOST_HASHES)]
            worker.unindexed += [(piece, [] if at else removed, tier) for at, piece in enumerate(pieces)]
        if worker.unindexed:
            self._index_some(worker)
        worker.event_number = events.number

    def _index_some(self, worker: WorkerView) -> None:
        count = 0
        while worker.unindexed and count < _MOST_HASHES:
            stored, removed, tier = worker.unindexed.popleft()
            self.index.update(worker.slot, stored, removed, tier)
            count += len(stored) + len(removed)

    def _resynchronise(self, worker: WorkerView) -> None:
        worker.event_number = None
        self._greet([worker])

    def _greet(self, workers: Iterable[WorkerView]) -> None:
        for worker in workers:
            if worker.member.state in ("ready", "draining"):
                self._send(worker.id, wire.Subscribe(cache_events=True, snapshot=worker.event_number is None))

    def _update_liveness(self) -> None:
        oldest = self._clock() - self._timeout_s
        self.open, self.leaving = {"prefill": [], "decode": []}, []
        for ranks in self.whole_workers:
            member = ranks[0].member
            is_heard = all(it.heard_at >= oldest and it.status.total_blocks > 0 for it in ranks)
            is_live = is_heard and member.state in ("ready", "draining")
            for worker in ranks:
                worker.live = is_live
            if is_live and not ranks[0].is_draining:
                self.open[member.role] += ranks
            elif is_live and ranks[0].status.pulls:
                self.leaving += ranks
        self.donors = [worker for pool in self.open.values() for worker in pool if worker.status.pulls]


def _pooled(samples: list[wire.Sample]) -> float | None:
    count = sum(sample.count for sample in samples)
    return sum(sample.seconds for sample in samples) / count if count > 1e-9 else None
