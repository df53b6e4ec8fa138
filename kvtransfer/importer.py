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
        pull = self._ask(peer, order.request.key, order)
        pull.blocks, pull.groups = targets

    def pull(self, peer: Peer, order: wire.Pull, choose_targets: Callable[[int], Targets | None]) -> None:
        """`choose_targets` is given the depth of the prefix that `peer` offers. It returns None to do without."""
        self._ask(peer, order.key, order).choose_targets = choose_targets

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
            self._report_reads(pull)

    def tick(self) -> None:
        now = self._clock()
        for pull in list(self._imports.values()):
            if now - pull.heard_at > self._timeout_s:
                self._fail(pull, f"{pull.peer.id} was silent for {self._timeout_s:g} s")

    def _ask(self, peer: Peer, key: RequestKey, order: wire.Prefill | wire.Pull) -> _Import:
        if peer not in self._greeted:
            self._greeted.add(peer)
            self._outbox.to_peers.append((peer, wire.Hello(wire.WIRE_VERSION, self._identity.fingerprint)))
        self._imports[key] = _Import(key, peer, order.first_block, self._clock(), self._spent_leases.get(peer, -1))
        self._outbox.to_peers.append((peer, order))
        return self._imports[key]

    def _report_reads(self, pull: _Import) -> None:
        assert pull.lease is not None
        message = wire.Renew(pull.key) if pull.open_reads else wire.Confirm(pull.key, pull.lease)
        self._outbox.to_peers.append((pull.peer, message))
        self._spent_leases[pull.peer] = max(pull.lease, self._spent_leases.get(pull.peer, -1))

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
        if pull.choose_targets and pull.lease is None:
            if (chosen := pull.choose_targets(offer.depth)) is None:
                self._fail(pull, "there is no room for the prefix")
                return
            pull.blocks, pull.groups = chosen
        start, is_last = offer.first_block - pull.first_block, bool(pull.choose_targets or offer.first_token)
        end = start + len(offer.blocks)
        # The block that holds the prompt's last token comes with the last offer, and only with it.
        ends_right = end == len(pull.blocks) if is_last else end < len(pull.blocks)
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
        pull.all_offered = is_last
        if offer.first_token:
            self.events.append(FirstTokenArrived(pull.key, offer.first_token, pull.peer))
        if is_last and not pull.open_reads:  # All of it has reached this worker in another way.
            self._report_reads(pull)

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
