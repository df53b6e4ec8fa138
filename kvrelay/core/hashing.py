"""Names for KV blocks.

A block's name covers its tokens and, through its parent's name, every token before them. A
collision would serve one user's KV to another, so names have 128 bits and are keyed per cluster.
"""

from array import array
from collections.abc import Sequence
from hashlib import blake2b

BlockHash = bytes


def derive_key(secret: bytes, purpose: str) -> bytes:
    """A 32-byte key for one use of the cluster's secret, so that no use reveals another."""
    return blake2b(purpose.encode(), key=secret, digest_size=32).digest()


class BlockHasher:
    def __init__(self, secret: bytes, block_size: int) -> None:
        self.block_size = block_size
        self._keyed = blake2b(key=derive_key(secret, "block names"), digest_size=16)

    def extend(self, hashes: list[BlockHash], tokens: Sequence[int], salt: str = "") -> None:
        """Appends to `hashes` the names of the full blocks of `tokens` that it lacks."""
        size = self.block_size
        for start in range(len(hashes) * size, len(tokens) - size + 1, size):
            # The leading byte keeps a chosen salt from posing as a parent and its tokens.
            parent = hashes[-1] if hashes else self._digest(b"\0" + salt.encode())
            hashes.append(self._digest(b"\1" + parent + array("I", tokens[start : start + size]).tobytes()))

    def _digest(self, data: bytes) -> BlockHash:
        state = self._keyed.copy()
        state.update(data)
        return state.digest()
