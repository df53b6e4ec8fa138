"""Counts the workers that a request has lost, and fails it if it may be what kills them.

A loss that it shared with other requests says little about it, and costs no try. After two in a row it is a suspect,
and its next worker runs it alone for a few tokens. A worker that dies just then was killed by it.
"""

from dataclasses import dataclass, field
from enum import Enum, auto

_PROGRESS_TOKENS = 16  # Losses with fewer between them are "in a row".
_MAX_TRIES_IN_A_ROW = 3
_MAX_TRIES = 8
_MAX_LOSSES = 32  # Of any kind. This stops a request that kills workers in a way that isolation does not show.
# A suspect runs alone for as long as it lasted before, and a little more: the router sees a token some steps late.
_FEWEST_ISOLATED_TOKENS = 4
_MOST_ISOLATED_TOKENS = 64


class Blame(Enum):
    NONE = auto()  # The worker was draining.
    MESSAGES = auto()  # The worker lives, and messages about this request were lost.
    ALONE = auto()  # The worker was lost, and had no other request.
    SHARED = auto()  # It had others.
    UNSEEN = auto()  # It had others, and never reported this one. It may have been dead already.


@dataclass(slots=True)
class Losses:
    lengths: list[int] = field(default_factory=list)  # Of its output, at each loss.
    is_isolated: bool = False  # Its worker has said that it runs alone.
    _tries: list[int] = field(default_factory=list)  # Its output's length at each loss that cost it a try.
    _deaths: list[int] = field(default_factory=list)  # And at each that counts towards making it a suspect.
    _suspect_until: int = 0  # The length of output that clears it.
    _was_excused: bool = False

    def begin_attempt(self, length: int) -> int:
        """How many tokens it must generate alone."""
        self.is_isolated = False
        return max(0, self._suspect_until - length)

    def is_suspect(self, length: int) -> bool:
        return length < self._suspect_until

    def add(self, length: int, blame: Blame) -> str | None:
        """Returns why the request must fail, if it must."""
        if blame is Blame.NONE:
            return None
        self.lengths.append(length)
        last = f"on the last of {len(self.lengths)} tries"
        if blame is not Blame.MESSAGES:
            if self.is_isolated and length < self._suspect_until:
                return f"{last}, while it ran this request alone"
            self._note_death(length, blame)
        if blame in (Blame.MESSAGES, Blame.ALONE):
            self._tries.append(length)
            if _is_run(self._tries, _MAX_TRIES_IN_A_ROW) or len(self._tries) >= _MAX_TRIES:
                return last
        return last if len(self.lengths) >= _MAX_LOSSES else None

    def _note_death(self, length: int, blame: Blame) -> None:
        # Workers that die together are found dead one by one. Isolating all their requests would take a long time.
        if blame is Blame.UNSEEN and self._deaths and not self._was_excused:
            self._was_excused = True
            return
        deaths = self._deaths
        deaths.append(length)
        if _is_run(deaths, _MAX_TRIES_IN_A_ROW - 1) or len(deaths) >= _MAX_TRIES - 1:
            self._suspect_until = length + min(length - deaths[-2] + _FEWEST_ISOLATED_TOKENS, _MOST_ISOLATED_TOKENS)


def _is_run(lengths: list[int], count: int) -> bool:
    return len(lengths) >= count and lengths[-1] - lengths[-count] < _PROGRESS_TOKENS
