"""Reads between two workers whose ranks may split the KV heads differently.

Each of our ranks reads its own heads straight from the peer's ranks that hold them. A block's heads lie one
after another, so what one rank wants of another is one run of bytes in each block. Each group of layers has
heads of its own.
"""

import threading
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from kvrelay.kvtransfer.handoff import BlockPart, Read
from kvrelay.kvtransfer.transport import ReadEnded, Transport


class HeadSplit(msgspec.Struct):
    """How a worker's ranks share one group's heads."""

    head_bytes: int  # In one block.
    ranges: list[tuple[int, int]]  # By rank: its first head, and the one after its last.


class _Pools(msgspec.Struct):
    endpoints: list[bytes]  # By rank.
    groups: list[HeadSplit]
    draft: tuple[int, int]


class ShardedTransport:
    """One `Transport` for a worker's ranks. A block has the same number in all of their pools."""

    def __init__(self, ranks: list[Transport], groups: list[HeadSplit], draft: tuple[int, int] = (0, 0)) -> None:
        """`draft` is the offset and size of a draft model's KV, which only rank 0 has, in the first group's blocks."""
        self.name = ranks[0].name
        self._ranks = ranks
        self._groups = groups
        self._draft = draft
        self.endpoint = msgspec.msgpack.encode(_Pools([rank.endpoint for rank in ranks], groups, draft))

    def read(self, read: Read, ended: ReadEnded) -> None:
        try:
            parts = self._parts(read.endpoint, read.group)
        except (msgspec.DecodeError, ValueError) as error:
            ended(f"the peer's pool cannot be read: {error}")
            return
        part_ended = _after_all(len(parts), ended)
        for rank, endpoint, part in parts:
            rank.read(Read(read.id, endpoint, read.remote, read.local, part), part_ended)

    def forget(self, endpoint: bytes) -> None:
        with suppress(msgspec.DecodeError, ValueError):  # Then nothing was read from it.
            sources = [part[:2] for group in range(len(self._groups)) for part in self._parts(endpoint, group)]
            for rank, source in dict.fromkeys(sources):
                rank.forget(source)

    def close(self) -> None:
        for rank in self._ranks:
            rank.close()

    def _parts(self, endpoint: bytes, group: int) -> list[tuple[Transport, bytes, BlockPart]]:
        peer = msgspec.msgpack.decode(endpoint, type=_Pools)
        (offset, size), (their_offset, their_size) = self._draft, peer.draft
        if list(map(_geometry, peer.groups)) != list(map(_geometry, self._groups)) or size != their_size:
            raise ValueError("its blocks have another size")
        parts = list(self._head_parts(peer, group))
        if group or not size:
            return parts
        rank, source, heads = parts[0]
        if source == peer.endpoints[0] and heads == (0, 0, offset) and offset == their_offset:  # One run has both.
            return [(rank, source, BlockPart(0, 0, offset + size)), *parts[1:]]
        return [*parts, (self._ranks[0], peer.endpoints[0], BlockPart(their_offset, offset, size))]

    def _head_parts(self, peer: _Pools, group: int) -> Iterator[tuple[Transport, bytes, BlockPart]]:
        size, theirs = self._groups[group].head_bytes, list(zip(peer.groups[group].ranges, peer.endpoints, strict=True))
        for index, (rank, (first, end)) in enumerate(zip(self._ranks, self._groups[group].ranges, strict=True)):
            head = first
            while head < end:
                if not (holders := [holder for holder in theirs if head in range(*holder[0])]):
                    raise ValueError(f"none of its ranks holds KV head {head}")
                # The copies of a replicated head share the load.
                (held_from, held_to), source = holders[index % len(holders)]
                count = min(end, held_to) - head
                yield rank, source, BlockPart((head - held_from) * size, (head - first) * size, count * size)
                head += count


def _after_all(count: int, ended: ReadEnded) -> ReadEnded:
    """A part that fails does not end the read, since the others may still be writing to its blocks."""
    results: list[str | None] = []
    lock = threading.Lock()

    def part_ended(error: str | None) -> None:
        with lock:
            results.append(error)
            last = len(results) == count
        if last:
            ended(next((result for result in results if result is not None), None))

    return part_ended


def _geometry(group: HeadSplit) -> tuple[int, int]:
    """What does not depend on the number of ranks."""
    return group.head_bytes, max((end for _, end in group.ranges), default=0)
