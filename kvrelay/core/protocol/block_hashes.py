"""Hashes of KV blocks, by which the prefix cache finds them.

A block's hash covers its tokens and, through its parent's hash, every token before them. It covers the adapter
and the images in the same way. A collision would serve one user's KV to another, so hashes have 128 bits and a
secret key.
"""

from array import array
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

from kvrelay.core.protocol.wire import Adapter, Image, Request

BlockHash = bytes
_HASH_BYTES = 16
# A model's first group of layers caches its blocks by their hash, and routers hear of those. Others add their number.
CacheKey = BlockHash | tuple[BlockHash, int]


def cache_key(block_hash: BlockHash, group: int) -> CacheKey:
    return (block_hash, group) if group else block_hash


def split_hashes(joined: bytes) -> list[BlockHash]:
    return [joined[at : at + _HASH_BYTES] for at in range(0, len(joined), _HASH_BYTES)]


def derive_key(secret: bytes, purpose: str) -> bytes:
    """A 32-byte key for one use of the cluster's secret, so that no use reveals another."""
    return blake2b(purpose.encode(), key=secret, digest_size=32).digest()


class HashInputs(NamedTuple):
    """All that a prompt's hashes depend on besides its tokens. A `Request` has the same fields."""

    cache_salt: str = ""
    adapter: Adapter | None = None
    images: tuple[Image, ...] = ()


_PLAIN = HashInputs()


class BlockHasher:
    def __init__(self, secret: bytes, block_size: int) -> None:
        self.block_size = block_size
        self._keyed = blake2b(key=derive_key(secret, "block hashes"), digest_size=_HASH_BYTES)

    def extend(self, hashes: list[BlockHash], tokens: Sequence[int], inputs: HashInputs | Request = _PLAIN) -> None:
        """Appends to `hashes` those of the full blocks of `tokens` that it lacks."""
        first = len(hashes) * self.block_size
        if len(tokens) - first >= self.block_size:
            hashes += self.chain(hashes[-1] if hashes else None, tokens[first:] if first else tokens, inputs, first)

    def chain(
        self, parent: BlockHash | None, tokens: Sequence[int], inputs: HashInputs | Request = _PLAIN, position: int = 0
    ) -> list[BlockHash]:
        """The hashes of the full blocks of `tokens`, which begin a prompt or follow `parent` at `position`."""
        data, width, hashes = array("I", tokens).tobytes(), self.block_size * array("I").itemsize, []
        pictured: dict[int, bytes] = {}  # By the offset of the block in which they begin.
        for image in inputs.images:
            offset = (image.start - position) // self.block_size * width
            pictured[offset] = pictured.get(offset, b"") + self._digest(
                b"\3%d %d " % (image.start, image.end) + image.digest
            )
        block_hash, fresh_state = parent or self._root(inputs), self._keyed.copy
        for start in range(0, len(data) - width + 1, width):
            state = fresh_state()
            state.update(b"\1" + block_hash + data[start : start + width])
            if start in pictured:
                state.update(pictured[start])
            hashes.append(block_hash := state.digest())
        return hashes

    def unpack(self, request: Request) -> list[BlockHash]:
        """The hashes that it carries, or none if they were made with another key or block size."""
        first: list[BlockHash] = []
        self.extend(first, request.prompt[: self.block_size], request)
        return split_hashes(request.block_hashes) if first == [request.block_hashes[:_HASH_BYTES]] else []

    def _root(self, inputs: HashInputs | Request) -> BlockHash:
        """Each kind of text that is hashed has its own leading byte, so that a chosen salt cannot pose as another."""
        salted = self._digest(b"\0" + inputs.cache_salt.encode())
        return self._digest(b"\2" + salted + inputs.adapter.digest.encode()) if inputs.adapter else salted

    def _digest(self, data: bytes) -> BlockHash:
        state = self._keyed.copy()
        state.update(data)
        return state.digest()
