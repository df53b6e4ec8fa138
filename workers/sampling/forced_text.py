"""Finds the text that a grammar forces next, as tokens for a draft.

It walks the masks on a copy of the matcher. llguidance's own search for forced bytes has no bound, and holds the GIL.
"""

import time
from collections.abc import Callable

import numpy as np
from llguidance import LLMatcher

from kvrelay.workers.engine.step import CHEAP_MASK_S, MOST_DRAFTS

_MOST_PREFIXES = 32  # A mask with more tokens than this is not looked into.
_MOST_TOKENS = 2 * MOST_DRAFTS + 1  # For the step in flight, and the next.


class ForcedText:
    def __init__(self, spelling: Callable[[int], bytes]) -> None:
        """`spelling` is empty for a token that is not text."""
        self.tokens: tuple[int, ...] = ()
        self._spelling = spelling
        self._scout: LLMatcher | None = None  # At the end of `tokens`, if more may be forced there.

    def take(self, token: int) -> None:
        if self.tokens[:1] == (token,):
            self.tokens = self.tokens[1:]
        else:
            self.tokens, self._scout = (), None

    def extend(self, matcher: LLMatcher, bits: bytes) -> None:
        """Looks a little further each time. `bits` is the matcher's mask."""
        until = time.thread_time() + CHEAP_MASK_S
        if not self.tokens:
            self._scout = None if self._longest_token(bits) is None else matcher.deep_copy()
        while (scout := self._scout) and len(self.tokens) < _MOST_TOKENS:
            token = None if scout.is_stopped() else self._longest_token(scout.compute_bitmask())
            if token is None or not scout.consume_token(token):
                self._scout = None
                return
            self.tokens += (token,)
            if time.thread_time() > until:
                return

    def _longest_token(self, bits: bytes) -> int | None:
        """The mask's longest token, if every other is a prefix of it."""
        mask = np.frombuffer(bits, np.uint8)
        if not 0 < np.count_nonzero(mask) <= _MOST_PREFIXES:
            return None
        allowed = [8 * at + bit for at in np.flatnonzero(mask).tolist() for bit in range(8) if bits[at] >> bit & 1]
        spellings = {self._spelling(token): token for token in allowed}
        longest = max(spellings, key=len)
        return spellings[longest] if all(it and longest.startswith(it) for it in spellings) else None
