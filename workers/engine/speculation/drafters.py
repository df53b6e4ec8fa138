"""What a drafter is, and the two whose tokens are found elsewhere: a grammar's, and the runner's.

A drafter only guesses. Whatever it proposes, the output is the same, so a worker that takes a request over starts anew.
"""

from typing import NamedTuple, Protocol

from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.step import Chunk

_PRIOR_WEIGHT = 8  # In trials.
_MEMORY = 48  # Likewise.
# In each step with no draft, acceptance goes this far back to its prior. A useless source then gets one step in ten.
_RECOVERY = 0.0008


class Proposal(NamedTuple):
    source: str  # As `Status.drafts` names it.
    chances: list[float]  # Of each token's being accepted, if those before it are.
    tokens: tuple[int, ...] = ()  # Empty: the runner's own drafter finds them, in a pass for each.


class Drafter(Protocol):
    """Serves one sequence."""

    @property
    def chance(self) -> float:
        """That it would guess the next token."""

    def follow(self, chunk: Chunk, accepted: int, budget: int) -> int:
        """The sequence has the chunk's tokens. It may also index `budget` older tokens, and returns how many it did."""

    def propose(self, most: int) -> Proposal:
        """What follows the sequence's tokens. Only called while `chance` is above 0."""


class Acceptance:
    """The recent share of right guesses."""

    __slots__ = ("_prior", "_trials", "rate")

    def __init__(self, prior: float) -> None:
        self.rate = self._prior = prior
        self._trials = _PRIOR_WEIGHT

    def add(self, is_right: bool) -> None:
        self._trials += self._trials < _MEMORY
        self.rate += (is_right - self.rate) / self._trials

    def add_step(self, chunk: Chunk, accepted: int, source: str) -> None:
        """For a source that is measured only by its drafts. Without those it recovers, so that it is tried again."""
        if chunk.draft_source != source:
            self.rate += max(0.0, self._prior - self.rate) * _RECOVERY
            return
        for index in range(min(accepted + 1, chunk.lookahead)):
            self.add(index < accepted)


class GrammarDrafter:
    """The text that the grammar forces. The model may still spell it with other tokens."""

    def __init__(self, sequence: Sequence) -> None:
        assert sequence.matcher
        self._matcher = sequence.matcher
        self._acceptance = Acceptance(0.85)

    @property
    def chance(self) -> float:
        return self._acceptance.rate if self._matcher.forced else 0.0

    def follow(self, chunk: Chunk, accepted: int, budget: int) -> int:
        self._acceptance.add_step(chunk, accepted, "grammar")
        return 0

    def propose(self, most: int) -> Proposal:
        tokens = self._matcher.forced[:most]
        return Proposal("grammar", [self._acceptance.rate] * len(tokens), tokens)


class ModelDrafter:
    """Stands for the runner's `DeviceDrafter`, whose tokens the host does not see."""

    def __init__(self) -> None:
        self._acceptance = Acceptance(0.65)

    @property
    def chance(self) -> float:
        return self._acceptance.rate

    def follow(self, chunk: Chunk, accepted: int, budget: int) -> int:
        self._acceptance.add_step(chunk, accepted, "model")
        return 0

    def propose(self, most: int) -> Proposal:
        return Proposal("model", [self._acceptance.rate] * most)
