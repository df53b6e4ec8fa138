"""The side of a hand-off or a pull that has the blocks: leases on those that a peer is reading."""

import secrets
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count
from math import inf

from kvrelay.core.protocol import wire
from kvrelay.core.protocol.wire import RequestKey
from kvrelay.kvtransfer.handoff import NO_BLOCK, BlockHolds, Identity, Outbox


@dataclass(slots=True)
class _Lease:
    id: int
    reader: bytes
    first_block: int
    is_pull: bool
    num_offered: int = 0
    blocks: list[int] = field(default_factory=list)
    # It cannot expire while the prompt is queued or computed. The clock starts at the last offer.
    expires_at: float = inf


class Exporter:
    def __init__(
        self, pool: BlockHolds, identity: Identity, outbox: Outbox, lease_s: float, clock: Callable[[], float]
    ) -> None:
        self._pool = pool
        self._identity = identity
        self._outbox = outbox
        self._lease_s = lease_s
        self._clock = clock
        self._leases: dict[RequestKey, _Lease] = {}
        self._mismatches: dict[bytes, str | None] = {}  # By greeted peer. None: it is compatible.
        self._lease_ids = count(secrets.randbits(62))  # They rise, and a restarted worker reuses none.

    @property
    def has_leases(self) -> bool:
        return bool(self._leases)

    def pulls(self) -> list[RequestKey]:
        return [key for key, lease in self._leases.items() if lease.is_pull]

    def forget(self, reader: bytes) -> list[RequestKey]:
        """Ends its leases, and returns their keys. If that peer is alive after all, it gets no confirmation."""
        self._mismatches.pop(reader, None)
        keys = [key for key, lease in self._leases.items() if lease.reader == reader]
        for key in keys:
            self.close(key)
        return keys

    def greet(self, reader: bytes, hello: wire.Hello) -> None:
        identity = self._identity
        if reader not in self._mismatches:  # Only a message that cannot be sent shows that an idle peer has gone.
            self._outbox.replies.extend((known, wire.Holding([])) for known in self._mismatches)
        self._mismatches[reader] = identity.mismatch(hello.version, hello.fingerprint)
        self._outbox.replies.append((reader, wire.Welcome(wire.WIRE_VERSION, identity.fingerprint, identity.endpoint)))

    def open(self, reader: bytes, key: RequestKey, first_block: int, *, is_pull: bool = False) -> bool:
        """Starts an empty lease, and says whether the reader should be served."""
        if key in self._leases:
            return False
        if problem := self._mismatches.get(reader, "the workers have not compared fingerprints"):
            self._outbox.replies.append((reader, wire.Revoked(key, problem)))
            return False
        self._leases[key] = _Lease(next(self._lease_ids), reader, first_block, is_pull)
        return True

    def first_block(self, key: RequestKey) -> int:
        """The reader already has the request's blocks before this one."""
        return self._leases[key].first_block

    def offer(
        self, key: RequestKey, finished: Sequence[int], first_token: wire.FirstToken | None = None, depth: int = 0
    ) -> None:
        """Extends the lease over `finished`, the blocks that the reader lacks and that will not be written again."""
        lease = self._leases[key]
        start, blocks = lease.first_block + lease.num_offered, list(finished[lease.num_offered :])
        self._pool.retain(held := [block for block in blocks if block != NO_BLOCK])
        lease.blocks += held
        lease.num_offered += len(blocks)
        if first_token or lease.is_pull:
            lease.expires_at = self._clock() + self._lease_s
        if blocks or first_token:
            self._outbox.replies.append((lease.reader, wire.Offer(key, lease.id, start, blocks, first_token, depth)))

    def renew(self, key: RequestKey) -> None:
        if lease := self._leases.get(key):
            lease.expires_at = max(lease.expires_at, self._clock() + self._lease_s)

    def confirm(self, reader: bytes, key: RequestKey, lease_id: int) -> None:
        """A lease that still exists has held its blocks all along, so whatever was read from them is right."""
        lease = self._leases.get(key)
        if lease and lease.id == lease_id and lease.expires_at < inf:
            self.close(key)
            self._outbox.replies.append((reader, wire.Confirmed(key, lease_id)))
        else:
            self._outbox.replies.append((reader, wire.Revoked(key, "the lease ended before the reads did")))

    def revoke(self, key: RequestKey, reason: str) -> None:
        self._outbox.replies.append((self._leases[key].reader, wire.Revoked(key, reason)))
        self.close(key)

    def close(self, key: RequestKey) -> None:
        if lease := self._leases.pop(key, None):
            self._pool.release(lease.blocks)

    def tick(self) -> None:
        now = self._clock()
        holding = defaultdict(list)
        for key, lease in list(self._leases.items()):
            if now >= lease.expires_at:
                self.revoke(key, "the lease expired")
            else:
                holding[lease.reader].append(key)
        self._outbox.replies.extend((reader, wire.Holding(keys)) for reader, keys in holding.items())
