"""The side of a hand-off or a pull that wants the blocks: reads each offer, and trusts none unconfirmed."""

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

Targets = tuple[list[int], list[int]]  # Our block for each of the peer's, and each one's group of layers.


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
    heard_at: float
    spent_lease: int  # A peer's lease ids rise, so one up to this belongs to an earlier hand-off.
    blocks: list[int] = field(default_factory=list)
    groups: list[int] = field(default_factory=list)  # One for each of `blocks`.
    choose_targets: Callable[[int], Targets | None] | None = None  # A pull has no `blocks` until its offer.
    lease: int | None = None
    num_offered: int = 0
    num_read: int = 0
    num_arrived: int = 0  # Those whose reads have ended.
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

    def prefill(self, peer: Peer, order: wire.Prefill, targets: Targets) -> None:
        """Asks `peer` to compute the request's tokens, and fills the targets with their KV."""
        entry = self._ask(peer, order.request.key, order)
        entry.blocks, entry.groups = targets

    def pull(self, peer: Peer, order: wire.Pull, choose_targets: Callable[[int], Targets | None]) -> None:
        """`choose_targets` is given the depth of the prefix that `peer` offers. It returns None to do without."""
        self._ask(peer, order.key, order).choose_targets = choose_targets

    def cancel(self, key: RequestKey) -> bool:
        """Says whether there was such an import."""
        if entry := self._imports.pop(key, None):
            self._outbox.to_peers.append((entry.peer, wire.Release(key)))
        return entry is not None

    def num_arrived(self, key: RequestKey) -> int:
        return self._imports[key].num_arrived

    def note_endpoint(self, peer: Peer, endpoint: bytes) -> None:
        self._endpoints[peer] = endpoint

    def forget(self, peer: Peer) -> None:
        self._greeted.discard(peer)
        self._spent_leases.pop(peer, None)
        self._drop_endpoint(peer)
        for key in [key for key, entry in self._imports.items() if entry.peer == peer]:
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
            case wire.Offer(key) if entry := self._heard(peer, key):
                self._accept(entry, message)
            case wire.Confirmed(key, lease) if (entry := self._heard(peer, key)) and lease == entry.lease:
                if entry.all_offered and not entry.open_reads:  # Otherwise we have not asked for it yet.
                    del self._imports[key]
                    self.events.append(Imported(key, entry.num_read, entry.unfilled))
            case wire.Revoked(key, reason) if entry := self._heard(peer, key):
                self._fail(entry, reason)

    def read_ended(self, read_id: int, error: str | None) -> None:
        entry, blocks = self._reads.pop(read_id)
        self._pool.release(blocks)
        entry.open_reads -= 1
        entry.num_arrived += len(blocks)
        if self._imports.get(entry.key) is not entry:
            return
        if error:
            self._fail(entry, error)
        elif entry.all_offered:
            self._report_reads(entry)

    def tick(self) -> None:
        now = self._clock()
        for entry in list(self._imports.values()):
            if now - entry.heard_at > self._timeout_s:
                self._fail(entry, f"{entry.peer.id} was silent for {self._timeout_s:g} s")

    def _ask(self, peer: Peer, key: RequestKey, order: wire.Prefill | wire.Pull) -> _Import:
        if peer not in self._greeted:
            self._greeted.add(peer)
            self._outbox.to_peers.append((peer, wire.Hello(wire.WIRE_VERSION, self._identity.fingerprint)))
        self._imports[key] = _Import(key, peer, order.first_block, self._clock(), self._spent_leases.get(peer, -1))
        self._outbox.to_peers.append((peer, order))
        return self._imports[key]

    def _report_reads(self, entry: _Import) -> None:
        assert entry.lease is not None
        message = wire.Renew(entry.key) if entry.open_reads else wire.Confirm(entry.key, entry.lease)
        self._outbox.to_peers.append((entry.peer, message))
        self._spent_leases[entry.peer] = max(entry.lease, self._spent_leases.get(entry.peer, -1))

    def _drop_endpoint(self, peer: Peer) -> None:
        if (endpoint := self._endpoints.pop(peer, None)) is not None:
            self._outbox.lost_endpoints.append(endpoint)

    def _heard(self, peer: Peer, key: RequestKey) -> _Import | None:
        entry = self._imports.get(key)
        if entry is None or entry.peer != peer:
            return None
        entry.heard_at = self._clock()
        return entry

    def _accept(self, entry: _Import, offer: wire.Offer) -> None:
        if entry.choose_targets and entry.lease is None:
            if (chosen := entry.choose_targets(offer.depth)) is None:
                self._fail(entry, "there is no room for the prefix")
                return
            entry.blocks, entry.groups = chosen
        start, is_last = offer.first_block - entry.first_block, bool(entry.choose_targets or offer.first_token)
        end = start + len(offer.blocks)
        # The block that holds the prompt's last token comes with the last offer, and only with it.
        ends_right = end == len(entry.blocks) if is_last else end < len(entry.blocks)
        in_order = start == entry.num_offered < end and entry.lease in (None, offer.lease)
        is_fresh = offer.lease > entry.spent_lease
        if not (ends_right and in_order and is_fresh and entry.peer in self._endpoints):
            self._fail(entry, f"a message from {entry.peer.id} was lost or repeated")
            return
        entry.lease, entry.num_offered = offer.lease, end
        by_group: defaultdict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for remote, local, group in zip(offer.blocks, entry.blocks[start:end], entry.groups[start:end], strict=True):
            if remote == NO_BLOCK:
                entry.unfilled.add(local)
            elif local != NO_BLOCK:
                by_group[group][0].append(remote)
                by_group[group][1].append(local)
        size = max(1, _MAX_READ_BYTES // self._identity.block_bytes)
        for group, (sources, targets) in by_group.items():
            for index in range(0, len(targets), size):
                self._read(entry, group, sources[index : index + size], targets[index : index + size])
        entry.all_offered = is_last
        if offer.first_token:
            self.events.append(FirstTokenArrived(entry.key, offer.first_token, entry.peer))
        if is_last and not entry.open_reads:  # All of it has reached this worker in another way.
            self._report_reads(entry)

    def _read(self, entry: _Import, group: int, remote: list[int], local: list[int]) -> None:
        # A read cannot be cancelled, so it holds its target blocks until the transport reports its end.
        self._pool.retain(local)
        read = Read(next(self._read_ids), self._endpoints[entry.peer], remote, local, group=group)
        self._reads[read.id] = entry, local
        entry.open_reads += 1
        entry.num_read += len(local)
        self._outbox.reads.append(read)

    def _fail(self, entry: _Import, reason: str) -> None:
        self._greeted.discard(entry.peer)  # It may have restarted and forgotten us.
        self.cancel(entry.key)
        self.events.append(Failed(entry.key, reason))
