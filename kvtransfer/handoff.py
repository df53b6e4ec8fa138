"""What both sides of a hand-off or a pull share.

    decode worker (importer.py)                     prefill worker (exporter.py)
    reserves blocks       ── Hello, Prefill ──▶     opens a lease, queues the prompt
    reads each offer      ◀── Welcome, Offer ──     the lease grows with each chunk
    emits the first token ◀── Offer (last) ──       samples the first token
    all reads have ended  ── Confirm ──▶            checks that the lease held, and ends it
    decodes               ◀── Confirmed ──

`Release` ends it early from the left, and `Revoked` from the right.

A pull of a cached prefix, or of a draining worker's stream, is the same talk between any two workers. It begins with
`Pull` in place of `Prefill`, and its one offer has no token.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from kvrelay.core.protocol import wire

NO_BLOCK = -1  # In a hand-off's list: one side does without this entry.


class BlockHolds(Protocol):
    """Keeps blocks out of the pool's free list."""

    def retain(self, blocks: Iterable[int]) -> None: ...

    def release(self, blocks: Sequence[int]) -> None: ...


@dataclass(frozen=True, slots=True)
class Identity:
    """What a worker tells its peers before their first transfer."""

    fingerprint: dict[str, str]  # Everything that must be equal for one worker's KV to serve another.
    endpoint: bytes
    block_bytes: int  # What all of its ranks together read for one block.

    def mismatch(self, version: int, fingerprint: dict[str, str]) -> str | None:
        ours = self.fingerprint | {"wire version": str(wire.WIRE_VERSION)}
        theirs = fingerprint | {"wire version": str(version)}
        differences = [
            f"{name} ({ours.get(name)} and {theirs.get(name)})"
            for name in sorted(ours | theirs)
            if ours.get(name) != theirs.get(name)
        ]
        return f"the workers differ in {', '.join(differences)}" if differences else None


class BlockPart(NamedTuple):
    """A run of bytes within a block: where it starts in the peer's, and where in ours."""

    remote_offset: int
    local_offset: int
    size: int


@dataclass(frozen=True, slots=True)
class Read:
    """Copy each block `remote[i]` of the pool at `endpoint` into our block `local[i]`."""

    id: int
    endpoint: bytes
    remote: list[int]
    local: list[int]
    part: BlockPart | None = None  # Between two ranks: only this much of each block.
    group: int = 0  # Of layers. It says how the ranks share the blocks' contents.


@dataclass(slots=True)
class Outbox:
    """The I/O that the state machines want done."""

    replies: deque[tuple[bytes, wire.ToImporter]] = field(default_factory=deque)
    to_peers: deque[tuple[wire.Peer, wire.ToExporter]] = field(default_factory=deque)
    reads: deque[Read] = field(default_factory=deque)
    lost_endpoints: deque[bytes] = field(default_factory=deque)  # For the transport to let go of.
