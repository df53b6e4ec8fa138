"""Hashes of KV blocks, by which the prefix cache finds them.

A block's hash covers its tokens and, through its parent's hash, every token before them. A
collision would serve one user's KV to another, so hashes have 128 bits and a secret key.
"""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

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


class BlockHasher:
    def __init__(self, secret: bytes, block_size: int) -> None:
        self.block_size = block_size
        self._keyed = blake2b(key=derive_key(secret, "block hashes"), digest_size=_HASH_BYTES)

    def extend(self, hashes: list[BlockHash], tokens: Sequence[int], salt: str = "") -> None:
        """Appends to `hashes` those of the full blocks of `tokens` that it lacks."""
        first = len(hashes) * self.block_size
        if len(tokens) - first >= self.block_size:
            hashes += self.chain(hashes[-1] if hashes else None, tokens[first:] if first else tokens, salt)

    def chain(self, parent: BlockHash | None, tokens: Sequence[int], salt: str = "") -> list[BlockHash]:
        """The hashes of the full blocks of `tokens`, which follow the block `parent`, or begin a prompt."""
        data, width, hashes = array("I", tokens).tobytes(), self.block_size * array("I").itemsize, []
        # The leading byte keeps a chosen salt from posing as a parent and its tokens.
        block_hash, fresh_state = parent or self._digest(b"\0" + salt.encode()), self._keyed.copy
        for start in range(0, len(data) - width + 1, width):
            state = fresh_state()
            state.update(b"\1" + block_hash + data[start : start + width])
            hashes.append(block_hash := state.digest())
        return hashes

    def unpack(self, joined: bytes, tokens: Sequence[int], salt: str) -> list[BlockHash]:
        """The hashes in `joined`, or none if they were made with another key or block size."""
        first: list[BlockHash] = []
        self.extend(first, tokens[: self.block_size], salt)
        return split_hashes(joined) if first == [joined[:_HASH_BYTES]] else []

    def _digest(self, data: bytes) -> BlockHash:
        state = self._keyed.copy()
        state.update(data)
        return state.digest()
