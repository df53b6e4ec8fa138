"""Reads between two workers whose ranks may split the KV heads differently.

Each of our ranks reads its own heads straight from the peer's ranks that hold them. A block's heads lie one
after another, so what one rank wants of another is one run of bytes in each block.
"""

import threading
from collections.abc import Iterator
from contextlib import suppress

import msgspec

from kvrelay.kvtransfer.handoff import BlockPart, Read
from kvrelay.kvtransfer.transport import ReadEnded, Transport


class _Holder(msgspec.Struct):
    first_head: int
    end_head: int
    endpoint: bytes


class _Pools(msgspec.Struct):
    head_bytes: int  # In one block.
    ranks: list[_Holder]


class ShardedTransport:
    """One `Transport` for a worker's ranks. A block has the same number in all of their pools."""

    def __init__(self, ranks: list[Transport], heads: list[tuple[int, int]], head_bytes: int) -> None:
        """`heads` has each rank's first KV head, and the one after its last."""
        self.name = ranks[0].name
        self._ranks = ranks
        holders = [_Holder(*bounds, rank.endpoint) for rank, bounds in zip(ranks, heads, strict=True)]
        self._ours = _Pools(head_bytes, holders)
        self.endpoint = msgspec.msgpack.encode(self._ours)

    def read(self, read: Read, ended: ReadEnded) -> None:
        try:
            parts = list(self._parts(read.endpoint))
        except (msgspec.DecodeError, ValueError) as error:
            ended(f"the peer's pool cannot be read: {error}")
            return
        part_ended = _after_all(len(parts), ended)
        for rank, endpoint, part in parts:
            rank.read(Read(read.id, endpoint, read.remote, read.local, part), part_ended)

    def forget(self, endpoint: bytes) -> None:
        with suppress(msgspec.DecodeError, ValueError):  # Then nothing was read from it.
            for rank, source, _ in self._parts(endpoint):
                rank.forget(source)

    def close(self) -> None:
        for rank in self._ranks:
            rank.close()

    def _parts(self, endpoint: bytes) -> Iterator[tuple[Transport, bytes, BlockPart]]:
        ours, theirs = self._ours, msgspec.msgpack.decode(endpoint, type=_Pools)
        size = ours.head_bytes
        if theirs.head_bytes != size or not theirs.ranks or theirs.ranks[-1].end_head != ours.ranks[-1].end_head:
            raise ValueError("its blocks have another size")
        for index, (rank, wanted) in enumerate(zip(self._ranks, ours.ranks, strict=True)):
            head = wanted.first_head
            while head < wanted.end_head:
                if not (holders := [holder for holder in theirs.ranks if holder.first_head <= head < holder.end_head]):
                    raise ValueError(f"none of its ranks holds KV head {head}")
                source = holders[index % len(holders)]  # The copies of a replicated head share the load.
                count = min(wanted.end_head, source.end_head) - head
                offsets = (head - source.first_head) * size, (head - wanted.first_head) * size
                yield rank, source.endpoint, BlockPart(*offsets, count * size)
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
