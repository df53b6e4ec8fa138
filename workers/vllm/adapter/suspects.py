"""Decides when a request that is suspected of killing workers runs alone. `engine/suspects.py` has the reasons.

vLLM cannot suspend a request, so the others are aborted, and go on later from what its prefix cache has kept.
"""

from collections.abc import Callable

from kvrelay.core.protocol import wire
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.suspects import QUIET_S, is_cleared
from kvrelay.workers.vllm.adapter.jobs import place_of

_OTHERS_S = 0.5  # The other requests run for this long between two suspects.


class Isolation:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.waiting: dict[Sequence, None] = {}
        self.suspect: Sequence | None = None
        self.notices: list[tuple[bytes, wire.Message]] = []  # To be sent.
        self.quiet_until = 0.0  # No job is added before then.
        self._clock = clock
        self._others_until = 0.0

    def discard(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence, None)
        if sequence is self.suspect:
            self.suspect, self.quiet_until = None, self._clock() + QUIET_S
            self._others_until = self.quiet_until + _OTHERS_S

    def begins(self, *, has_others: bool) -> bool:
        """True: a new `suspect` has been chosen, and every job must be aborted."""
        if self.suspect and is_cleared(self.suspect):
            self.discard(self.suspect)
        if self.suspect or not self.waiting or self._clock() < (self._others_until if has_others else self.quiet_until):
            return False
        self.suspect = suspect = min(self.waiting, key=place_of)
        del self.waiting[suspect]
        self.notices.append((suspect.owner, wire.Isolated(suspect.request.key)))
        self.quiet_until = self._clock() + QUIET_S
        return True
