"""The decode worker's side of a hand-off: pulls blocks as they are offered, and trusts none unconfirmed."""

from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple

from kvrelay.core.protocol import wire
from kvrelay.core.protocol.wire import Peer, RequestKey
from kvrelay.kvtransfer.handoff import NO_BLOCK, BlockHolds, Identity, Outbox, Read

# Each read that ends renews the lease, so a read must be short even on a slow link.
_MAX_READ_BYTES = 128 * 2**20


class FirstTokenArrived(NamedTuple):
    key: RequestKey
    first_token: wire.FirstToken
    peer: Peer


class Imported(NamedTuple):
    key: RequestKey
    num_read: int  # Of its blocks.
    unfilled: set[int]  # Those that the peer had nothing for.


class Failed(NamedTuple):
    key: RequestKey
    reason: str


@dataclass(slots=True)
class _Import:
    key: RequestKey
    peer: Peer
    first_block: int
    blocks: list[int]
    groups: list[int]  # One for each of `blocks`.
    heard_at: float
    spent_lease: int  # A peer's lease ids rise, so one up to this belongs to an earlier hand-off.
    lease: int | None = None
    num_offered: int = 0
    num_read: int = 0
    unfilled: set[int] = field(default_factory=set)
    open_reads: int = 0
    all_offered: bool = False


class Importer:
    def __init__(
        self, pool: BlockHolds, identity: Identity, outbox: Outbox, timeout_s: float, clock: Callable[[], float]
    ) -> None:
        self.events: deque[FirstTokenArrived | Imported | Failed] = deque()
        self._pool = pool
        self._identity = identity
        self._outbox = outbox
        self._timeout_s = timeout_s
        self._clock = clock
        self._imports: dict[RequestKey, _Import] = {}
        self._reads: dict[int, tuple[_Import, list[int]]] = {}
        self._read_ids = count()
        self._endpoints: dict[Peer, bytes] = {}  # Of the peers whose pools may be read.
        self._greeted: set[Peer] = set()
        self._spent_leases: dict[Peer, int] = {}  # The highest that each peer may have confirmed.

    def start(self, peer: Peer, request: wire.Request, first_block: int, blocks: list[int], groups: list[int]) -> None:
        """Asks `peer` to compute the request's tokens, and fills `blocks` with their KV from `first_block` on."""
        if peer not in self._greeted:
            self._greeted.add(peer)
            self._outbox.to_peers.append((peer, wire.Hello(wire.WIRE_VERSION, self._identity.fingerprint)))
        spent_lease = self._spent_leases.get(peer, -1)
        self._imports[request.key] = _Import(request.key, peer, first_block, blocks, groups, self._clock(), spent_lease)
        self._outbox.to_peers.append((peer, wire.Prefill(request, first_block)))

    def cancel(self, key: RequestKey) -> bool:
        """Says whether there was such an import."""
        if pull := self._imports.pop(key, None):
            self._outbox.to_peers.append((pull.peer, wire.Release(key)))
        return pull is not None

    def note_endpoint(self, peer: Peer, endpoint: bytes) -> None:
        self._endpoints[peer] = endpoint

    def forget(self, peer: Peer) -> None:
        self._greeted.discard(peer)
        self._spent_leases.pop(peer, None)
        self._drop_endpoint(peer)
        for key in [key for key, pull in self._imports.items() if pull.peer == peer]:
            del self._imports[key]
            self.events.append(Failed(key, f"the connection to {peer.id} broke"))

    def receive(self, peer: Peer, message: wire.Message) -> None:
        match message:
            case wire.Welcome(version, fingerprint, endpoint):
                if self._identity.mismatch(version, fingerprint):
                    self._drop_endpoint(peer)
                else:
                    self.note_endpoint(peer, endpoint)
            case wire.Holding(keys):
                for key in keys:
                    if not self._heard(peer, key):  # The first release may have been lost.
                        self._outbox.to_peers.append((peer, wire.Release(key)))
            case wire.Offer(key) if pull := self._heard(peer, key):
                self._accept(pull, message)
            case wire.Confirmed(key, lease) if (pull := self._heard(peer, key)) and lease == pull.lease:
                if pull.all_offered and not pull.open_reads:  # Otherwise we have not asked for it yet.
                    del self._imports[key]
                    self.events.append(Imported(key, pull.num_read, pull.unfilled))
            case wire.Revoked(key, reason) if pull := self._heard(peer, key):
                self._fail(pull, reason)

    def read_ended(self, read_id: int, error: str | None) -> None:
        pull, blocks = self._reads.pop(read_id)
        self._pool.release(blocks)
        pull.open_reads -= 1
        if self._imports.get(pull.key) is not pull:
            return
        if error:
            self._fail(pull, error)
        elif pull.all_offered:
            assert pull.lease is not None
            message = wire.Renew(pull.key) if pull.open_reads else wire.Confirm(pull.key, pull.lease)
            self._outbox.to_peers.append((pull.peer, message))
            self._spent_leases[pull.peer] = max(pull.lease, self._spent_leases.get(pull.peer, -1))

    def tick(self) -> None:
        now = self._clock()
        for pull in list(self._imports.values()):
            if now - pull.heard_at > self._timeout_s:
                self._fail(pull, f"{pull.peer.id} was silent for {self._timeout_s:g} s")

    def _drop_endpoint(self, peer: Peer) -> None:
        if (endpoint := self._endpoints.pop(peer, None)) is not None:
            self._outbox.lost_endpoints.append(endpoint)

    def _heard(self, peer: Peer, key: RequestKey) -> _Import | None:
        pull = self._imports.get(key)
        if pull is None or pull.peer != peer:
            return None
        pull.heard_at = self._clock()
        return pull

    def _accept(self, pull: _Import, offer: wire.Offer) -> None:
        start = offer.first_block - pull.first_block
        end = start + len(offer.blocks)
        # The block that holds the prompt's last token comes with the last offer, and only with it.
        ends_right = end == len(pull.blocks) if offer.first_token else end < len(pull.blocks)
        in_order = start == pull.num_offered < end and pull.lease in (None, offer.lease)
        is_fresh = offer.lease > pull.spent_lease
        if not (ends_right and in_order and is_fresh and pull.peer in self._endpoints):
            self._fail(pull, f"a message from {pull.peer.id} was lost or repeated")
            return
        pull.lease, pull.num_offered = offer.lease, end
        by_group: defaultdict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for remote, local, group in zip(offer.blocks, pull.blocks[start:end], pull.groups[start:end], strict=True):
            if remote == NO_BLOCK:
                pull.unfilled.add(local)
            elif local != NO_BLOCK:
                by_group[group][0].append(remote)
                by_group[group][1].append(local)
        size = max(1, _MAX_READ_BYTES // self._identity.block_bytes)
        for group, (sources, targets) in by_group.items():
            for index in range(0, len(targets), size):
                self._read(pull, group, sources[index : index + size], targets[index : index + size])
        if offer.first_token:
            pull.all_offered = True
            self.events.append(FirstTokenArrived(pull.key, offer.first_token, pull.peer))

    def _read(self, pull: _Import, group: int, remote: list[int], local: list[int]) -> None:
        # A read cannot be cancelled, so it holds its target blocks until the transport reports its end.
        self._pool.retain(local)
        read = Read(next(self._read_ids), self._endpoints[pull.peer], remote, local, group=group)
        self._reads[read.id] = pull, local
        pull.open_reads += 1
        pull.num_read += len(local)
        self._outbox.reads.append(read)

    def _fail(self, pull: _Import, reason: str) -> None:
        self._greeted.discard(pull.peer)  # It may have restarted and forgotten us.
        self.cancel(pull.key)
        self.events.append(Failed(pull.key, reason))
