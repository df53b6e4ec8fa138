"""The decode side of a hand-off whose blocks vLLM's connector moves.

Our own `Importer` holds the talk with the peer. To it, the prompt is one block, and vLLM's load is that block's read.

    asked ── Offer, with the ticket ──▶ loading ── vLLM has loaded ──▶ confirming ── Confirmed, Use ──▶ first token

Until `Use`, vLLM neither computes on the loaded blocks nor caches them.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from kvrelay.core.protocol import wire
from kvrelay.kvtransfer.handoff import Identity, Outbox
from kvrelay.kvtransfer.importer import Failed, FirstTokenArrived, Imported, Importer
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.vllm import messages
from kvrelay.workers.vllm.adapter.jobs import Jobs

# vLLM tells nothing of a load until it ends, so its lease is renewed for this many timeouts, and then left to expire.
_RENEWED_FOR = 3


@dataclass(slots=True)
class Import:
    sequence: Sequence
    peer: wire.Peer
    offer: wire.FirstToken | None = None
    offered_at: float = 0.0
    job: int | None = None
    read_id: int | None = None  # While vLLM loads.
    confirmed_at: float | None = None


class _HeldByVllm:
    """vLLM keeps a load's target blocks until the load ends, even after an abort."""

    def retain(self, blocks: Iterable[int]) -> None: ...

    def release(self, blocks: Iterable[int]) -> None: ...


class Imports:
    def __init__(
        self, jobs: Jobs, identity: Identity, outbox: Outbox, timeout_s: float, clock: Callable[[], float]
    ) -> None:
        self.open: dict[wire.RequestKey, Import] = {}  # Until its first token.
        self.failures: deque[tuple[Sequence, str]] = deque()  # These have no job now, and must be computed here.
        self._jobs = jobs
        self._outbox = outbox
        self._timeout_s = timeout_s
        self._clock = clock
        self._importer = Importer(_HeldByVllm(), identity, outbox, timeout_s, clock)

    def asked(self) -> list[Sequence]:
        """Those whose peers have made no offer yet."""
        return [pull.sequence for pull in self.open.values() if pull.job is None]

    def start(self, sequence: Sequence, peer: wire.Peer) -> None:
        request = sequence.request
        self.open[request.key] = Import(sequence, peer)
        order = replace(request.order, age_s=self._clock() - sequence.key.arrival)
        params = wire.SamplingParams(request.params.max_tokens)
        self._importer.prefill(peer, wire.Prefill(replace(request, params=params, order=order), 0), ([0], [0]))

    def close(self, sequence: Sequence) -> Import | None:
        """Ends its import, whatever has become of that. Its job is left alone."""
        if pull := self.open.pop(key := sequence.request.key, None):
            self._importer.cancel(key)
            if pull.read_id is not None:
                self._importer.read_ended(pull.read_id, "it was given up")
        return pull

    def fail(self, sequence: Sequence, reason: str) -> None:
        self.close(sequence)
        self._jobs.abort(sequence)
        self.failures.append((sequence, reason))

    def receive(self, peer: wire.Peer, message: wire.Message) -> None:
        self._importer.receive(peer, message)
        self._follow()

    def peer_lost(self, peer: wire.Peer) -> None:
        self._importer.forget(peer)
        self._follow()

    def loaded(self, number: int) -> None:
        """vLLM says so with every step until it has the `Use`, so a lost one is sent again."""
        job = self._jobs.by_number.get(number)
        if job is None or (pull := self.open.get(job.sequence.request.key)) is None:
            return
        if (read_id := pull.read_id) is not None:
            pull.read_id = None
            self._importer.read_ended(read_id, None)
        elif pull.confirmed_at is not None:
            self._jobs.orders.append(messages.Use(number))

    def tick(self) -> None:
        self._importer.tick()
        self._follow()
        earliest = self._clock() - _RENEWED_FOR * self._timeout_s
        for key, pull in self.open.items():
            if pull.read_id is not None and pull.offered_at > earliest:
                self._outbox.to_peers.append((pull.peer, wire.Renew(key)))

    def _follow(self) -> None:
        self._outbox.lost_endpoints.clear()  # vLLM drops its connections by itself.
        while self._importer.events:
            pull = self.open[(event := self._importer.events.popleft()).key]
            match event:
                case FirstTokenArrived(_, offer, _):
                    pull.offer, pull.offered_at, pull.read_id = offer, self._clock(), self._outbox.reads.popleft().id
                    pull.job = self._jobs.add(pull.sequence, ticket=offer.ticket).number
                case Imported():
                    assert pull.job is not None
                    pull.confirmed_at = self._clock()
                    self._jobs.orders.append(messages.Use(pull.job))
                case Failed(_, reason):
                    self.fail(pull.sequence, reason)
