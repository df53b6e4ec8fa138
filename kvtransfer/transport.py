"""The interface of a transport of KV blocks, and the checks that every transport makes."""

from collections.abc import Callable
from typing import Protocol

from kvrelay.kvtransfer.handoff import BlockPart, Read

ReadEnded = Callable[[str | None], None]


class Transport(Protocol):
    """Copies blocks from a peer's pool into ours. A pool is a contiguous tensor, blocks first."""

    name: str
    endpoint: bytes  # Plain data that lets a peer's transport read our pool.

    def read(self, read: Read, ended: ReadEnded) -> None:
        """Returns at once. `ended` is called once, from any thread, with None or the reason for a failure.

        Nothing is written to the target blocks after that call. Before it, anything may be.
        """

    def forget(self, endpoint: bytes) -> None:
        """Lets go of a peer's connection and mappings, once the reads from it have ended. A later read reconnects."""

    def close(self) -> None:
        """Stops serving the pool, and ends the open reads."""


def part_to_read(read: Read, remote_block_bytes: int, local_block_bytes: int) -> BlockPart:
    if read.part is None:
        if remote_block_bytes != local_block_bytes:
            raise ValueError("the peer's blocks have another size")
        return BlockPart(0, 0, local_block_bytes)
    check_run(read.part.remote_offset, read.part.size, remote_block_bytes)
    check_run(read.part.local_offset, read.part.size, local_block_bytes)
    return read.part


def check_run(offset: int, size: int, block_bytes: int) -> None:
    if not 0 <= offset < offset + size <= block_bytes:
        raise ValueError(f"a run of bytes lies outside the block of {block_bytes}")


def check_blocks(blocks: list[int], num_blocks: int) -> None:
    if not all(0 <= block < num_blocks for block in blocks):
        raise ValueError(f"a block lies outside the pool of {num_blocks}")
