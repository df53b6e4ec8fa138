"""Sets of tokens as `SamplingParams` carries them: a bit for each token of the model, lowest first."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np


@lru_cache(8)  # The checkpoint's own masks are the same for every request.
def token_mask(vocab_size: int, allowed: frozenset[int] | None, suppressed: frozenset[int]) -> bytes:
    """None allows every token that is not suppressed. Ids that the model lacks have no effect."""
    mask = np.full(vocab_size, allowed is None)
    mask[[token for token in allowed or () if 0 <= token < vocab_size]] = True
    mask[[token for token in suppressed if 0 <= token < vocab_size]] = False
    return np.packbits(mask, bitorder="little").tobytes()


def intersection(mask: bytes, other: bytes) -> bytes:
    both = int.from_bytes(mask, "little") & int.from_bytes(other, "little")
    return both.to_bytes(min(len(mask), len(other)), "little")


def allows(mask: bytes, token: int) -> bool:
    return token >> 3 < len(mask) and bool(mask[token >> 3] >> (token & 7) & 1)


def allows_other_than(mask: bytes, tokens: Iterable[int]) -> bool:
    return int.from_bytes(mask).bit_count() > sum(allows(mask, token) for token in tokens)
