"""Encodes with `fastokens`, which gives the ids of `tokenizers` several times as fast on byte-level BPE."""

import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import fastokens

Encode = Callable[[str], list[int] | None]

MOST_SALTS = 8  # An encoder takes about 500 bytes for each token of the vocabulary.
_IDLE_S = 300.0
_SAMPLE = "It's 2048 o'clock,  isn't it?\r\n\n\tdef f(x):  # 潮水 e\u0301 ✓ "


def fast_encoder(backend: Any) -> Encode | None:
    """None for a `tokenizers.Tokenizer` that it cannot stand in for. The encoder returns None for a text it refuses."""
    os.environ.setdefault("FASTOKENS_BPE_THREADS", "1")  # As with `tokenizers`, one request takes one core.
    try:
        fast = fastokens.Tokenizer.from_json_str(backend.to_str())
    except ValueError:
        return None

    def encode(text: str) -> list[int] | None:
        with suppress(ValueError):  # Its regex engine runs out of stack on a million blanks in a row.
            ids: list[int] = fast.encode(text, add_special_tokens=False).ids
            return ids
        return None

    sample = _SAMPLE + " a ".join(token.content for token in backend.get_added_tokens_decoder().values())
    return encode if encode(sample) == backend.encode(sample, add_special_tokens=False).ids else None


class FastEncoders:
    """`fastokens` caches words, so its speed tells what others have sent. Each salt thus needs an encoder of its own.

    Safe to share between threads.
    """

    def __init__(self, backend: Any, clock: Callable[[], float] = time.monotonic) -> None:
        self._backend = backend
        self._clock = clock
        self.by_salt = {"": fast_encoder(backend)}
        self._wanted_at: dict[str, float] = {}
        self._lock = threading.Lock()
        self._maker = ThreadPoolExecutor(1, "fast-encoder")

    def want(self, salt: str) -> None:
        """Has one made in the background, if there is room for it or another has long been idle."""
        now, wanted = self._clock(), self._wanted_at
        with self._lock:
            if salt not in wanted:
                if self.by_salt[""] is None:
                    return
                if len(wanted) >= MOST_SALTS:
                    if now - wanted[idlest := min(wanted, key=wanted.__getitem__)] < _IDLE_S:
                        return
                    del wanted[idlest]
                    self.by_salt.pop(idlest, None)
                self._maker.submit(self._make, salt)
            wanted[salt] = now

    def _make(self, salt: str) -> None:
        self.by_salt[salt] = fast_encoder(self._backend)
