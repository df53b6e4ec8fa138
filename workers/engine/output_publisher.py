"""Sends a worker's outputs, status and cache events to its frontends, and drops a frontend that falls silent."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

from kvrelay.core.protocol import wire
from kvrelay.workers.engine.cache.changes import CacheChanges
from kvrelay.workers.engine.outbox import EngineOutbox
from kvrelay.workers.engine.sequence import Sequence

_BUSY_INTERVAL_S = 0.1
_IDLE_INTERVAL_S = 0.2
_DRAIN_GRACE_S = 0.5  # For requests that were sent before their frontends heard of the drain.
_MOST_QUEUED = 256  # In one `Queued`.


class _Pool(Protocol):
    changes: CacheChanges

    @property
    def num_pinned(self) -> int: ...


class _Isolation(Protocol):
    notices: list[tuple[bytes, wire.Message]]
    quiet_until: float


class WireEngine(Protocol):
    """What speaks the wire protocol for one scheduler: an `Engine`, or the adapter of another program's."""

    outbox: EngineOutbox
    clock: Callable[[], float]
    timeout_s: float
    block_size: int
    milestones: int

    @property
    def pool(self) -> _Pool: ...

    @property
    def isolation(self) -> _Isolation: ...

    @property
    def is_idle(self) -> bool: ...

    def streams(self) -> Iterator[Sequence]: ...

    def queued(self) -> Iterator[Sequence]:
        """The streams and the peers' prompts that have not begun, in about the order of their arrival."""

    def status(self) -> wire.Status: ...

    def snapshot(self) -> wire.CacheEvents: ...

    def receive(self, sender: bytes, message: wire.Message) -> None: ...

    def receive_from_peer(self, peer: wire.Peer, message: wire.Message) -> None: ...

    def forget(self, connection: bytes) -> None: ...

    def peer_lost(self, peer: wire.Peer) -> None: ...

    def tick(self) -> None: ...


class Links(Protocol):
    def reply(self, receiver: bytes, message: wire.Message) -> bool:
        """Sends on the worker's own socket. False: the receiver is gone."""

    def send(self, peer: wire.Peer, message: wire.Message) -> None: ...


@dataclass(slots=True)
class _Frontend:
    heard_at: float
    subscription: wire.Subscribe | None = None


class OutputPublisher:
    def __init__(self, engine: WireEngine) -> None:
        self.due_at = 0.0  # When `flush` must be called next, even if nothing happens.
        self.engine = engine
        self._clock = engine.clock
        self._frontends: dict[bytes, _Frontend] = {}
        self._answers: list[tuple[bytes, wire.Message]] = []
        self._announced = (-1, False)
        self._next_progress = 0.0
        self._draining_since: float | None = None

    @property
    def is_draining(self) -> bool:
        return self._draining_since is not None

    @property
    def is_drained(self) -> bool:
        since = self._draining_since
        return since is not None and self._clock() - since >= _DRAIN_GRACE_S and self.engine.is_idle

    def drain(self) -> None:
        """Asks the frontends to send no more. What they have sent is still served."""
        self._draining_since, self.due_at = self._draining_since or self._clock(), 0.0
        self._next_progress = 0.0  # So that its queue moves at once.

    def receive(self, sender: bytes, message: wire.Message) -> None:
        """Takes any message from a frontend, or from a worker that wants a prompt computed."""
        if isinstance(message, wire.Subscribe | wire.Submit):
            frontend = self._frontends.setdefault(sender, _Frontend(0.0))
            frontend.heard_at = self._clock()
            if isinstance(message, wire.Subscribe):
                is_new, frontend.subscription = frontend.subscription is None, message
                if message.cache_events and (is_new or message.snapshot):
                    self._answers.append((sender, self.engine.snapshot()))
                if is_new:
                    self.due_at = 0.0
                return
        self.engine.receive(sender, message)

    def forget(self, connection: bytes) -> None:
        """The frontend or worker at its other end is gone."""
        self._frontends.pop(connection, None)
        self.engine.forget(connection)

    def send(self, links: Links) -> None:
        """Sends all that is due to frontends and to other workers."""
        gone = [receiver for receiver, message in self.flush() if not links.reply(receiver, message)]
        for receiver in dict.fromkeys(gone):
            self.forget(receiver)
        while to_peers := self.engine.outbox.to_peers:
            links.send(*to_peers.popleft())

    def flush(self) -> list[tuple[bytes, wire.Message]]:
        """Applies timeouts, and returns all that is to be sent on the worker's own socket, in order."""
        engine, now = self.engine, self._clock()
        messages, self._answers = self._answers, []
        if is_due := now >= self.due_at:
            self.due_at = now + (_IDLE_INTERVAL_S if engine.is_idle else _BUSY_INTERVAL_S)
            engine.tick()
            for connection, frontend in list(self._frontends.items()):
                if now - frontend.heard_at > engine.timeout_s:
                    self.forget(connection)
        # The status precedes the outputs, so a router that sees a request begin or end already knows the new load.
        if (state := (engine.milestones, engine.pool.num_pinned == 0)) != self._announced or is_due:
            self._announced = state
            messages += self._announce()
        outbox = engine.outbox
        messages += [(owner, wire.Outputs(outputs)) for owner, outputs in outbox.outputs.items()]
        messages += outbox.replies
        if notices := engine.isolation.notices:
            messages += notices
            notices.clear()
        if engine.isolation.quiet_until > now:
            self.due_at = min(self.due_at, engine.isolation.quiet_until)
        outbox.outputs.clear()
        outbox.replies.clear()
        if now >= self._next_progress:
            self._next_progress = now + wire.heartbeat_s(engine.timeout_s)
            messages += self._progress() + self._queued()
        return messages

    def _announce(self) -> list[tuple[bytes, wire.Message]]:
        engine = self.engine
        events, status = engine.pool.changes.take_events(), engine.status()
        status.draining = self.is_draining
        status.arrived, engine.outbox.arrived = engine.outbox.arrived, []
        subscribed = {owner: it.subscription for owner, it in self._frontends.items() if it.subscription}
        messages: list[tuple[bytes, wire.Message]] = []
        if events:
            messages += [(owner, events) for owner, subscription in subscribed.items() if subscription.cache_events]
        return messages + [(owner, status) for owner in subscribed]

    def _progress(self) -> list[tuple[bytes, wire.Message]]:
        lengths = defaultdict(list)
        for sequence in self.engine.streams():
            lengths[sequence.owner].append((sequence.request.key, sequence.num_output))
        return [(owner, wire.Progress(theirs)) for owner, theirs in lengths.items()]

    def _queued(self) -> list[tuple[bytes, wire.Message]]:
        """For every frontend, since a prefill worker does not know whose its prompts are."""
        keys = [sequence.request.key for sequence in islice(self.engine.queued(), _MOST_QUEUED)]
        return [(owner, wire.Queued(keys)) for owner, it in self._frontends.items() if keys and it.subscription]
