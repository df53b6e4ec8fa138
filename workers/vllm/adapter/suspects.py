"""Decides when a request that is suspected of killing workers runs alone. `engine/suspects.py` has the reasons.

vLLM cannot suspend a request, so the others are aborted, and go on later from what its prefix cache has kept. The
router is told only once every data-parallel rank has ended them, or one of them might still kill the worker.
"""

from collections.abc import Callable

from kvrelay.core.protocol import wire
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.suspects import QUIET_S, is_cleared
from kvrelay.workers.vllm.adapter.jobs import Jobs
from kvrelay.workers.vllm.adapter.places import place_of

_OTHERS_S = 0.5  # The other requests run for this long between two suspects.


class Isolation:
    def __init__(self, jobs: Jobs, clock: Callable[[], float]) -> None:
        self.ranks = [self]  # Those of all the worker's data-parallel ranks.
        self.waiting: dict[Sequence, None] = {}
        self.suspect: Sequence | None = None
        self.notices: list[tuple[bytes, wire.Message]] = []  # To be sent.
        self.quiet_until = 0.0  # No job is added before then.
        self._jobs = jobs
        self._clock = clock
        self._others_until = 0.0
        self._is_announced = False

    @property
    def is_on(self) -> bool:
        """Some rank has a suspect, so every other job must be aborted."""
        return any(rank.suspect for rank in self.ranks)

    def discard(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence, None)
        if sequence is self.suspect:
            self.suspect, self._is_announced, until = None, False, self._clock() + QUIET_S
            for rank in self.ranks:
                rank.quiet_until, rank._others_until = until, until + _OTHERS_S

    def choose(self, *, has_others: bool) -> None:
        """Lets go of a suspect that is cleared, and takes the next one when its time has come."""
        if self.suspect and is_cleared(self.suspect):
            self.discard(self.suspect)
        due_at = self._others_until if has_others or len(self.ranks) > 1 else self.quiet_until
        if self.waiting and not self.is_on and self._clock() >= due_at:
            self.suspect = min(self.waiting, key=place_of)
            del self.waiting[self.suspect]

    def admit(self) -> Sequence | None:
        """Returns the suspect, if vLLM is to be given it now."""
        if self.suspect is None or not all(rank._jobs.are_all_over for rank in self.ranks):
            return None
        if not self._is_announced:
            self.notices.append((self.suspect.owner, wire.Isolated(self.suspect.request.key)))
            self._is_announced, self.quiet_until = True, self._clock() + QUIET_S
        return self.suspect if self._clock() >= self.quiet_until else None
