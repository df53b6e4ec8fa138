"""A request inside one worker, and the record of one engine step."""

from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import numpy.typing as npt

from kvrelay.core.hashing import BlockHash
from kvrelay.core.wire import FinishReason, Peer, Request, Token
from kvrelay.workers.tally import Tally


@dataclass(frozen=True, slots=True)
class Ending:
    finish: FinishReason
    error: str | None = None


STOP = Ending("stop")
LENGTH = Ending("length")

# What a step gives a sequence: its next token, an end in its place, or None if its scores were not finite.
Choice = Token | Ending | None


class Guide(Protocol):
    """A request's place in its grammar."""

    @property
    def accepting(self) -> bool:
        """The text so far is a whole match."""

    @property
    def complete(self) -> bool:
        """It is a whole match, and nothing can follow. `mask` also finds the cases that this misses."""

    def mask(self) -> npt.NDArray[np.uint8] | Ending:
        """A bit for each token of the model, lowest first, set if it may come next. An end if no text can."""

    def advance(self, token: int) -> Ending | None:
        """Takes a token as text, or returns the error."""


@dataclass(slots=True, eq=False)
class Sequence:
    """Lengths carry the state: `num_computed <= len(tokens) <= len(blocks) * block_size` while it runs."""

    request: Request
    owner: bytes  # The connection that its results go to.
    arrived_at: float
    source: Peer | None = None  # The worker that computes its prompt, if not this one.

    tokens: list[int] = field(init=False)  # The prompt, then the output so far.
    num_computed: int = 0  # Tokens whose KV is in `blocks`.
    num_published: int = 0  # Blocks that have been offered to the prefix cache.
    blocks: list[int] = field(default_factory=list)
    hashes: list[BlockHash] = field(default_factory=list)
    order: int = 0  # Of arrival. The oldest is served first and preempted last.
    cached_tokens: int = field(init=False)  # Prompt tokens that no worker has computed for it.
    expected_hit: int = 0  # Its tokens that were in the cache when it came.
    started_at: float | None = None  # When its first step began.
    guide: Guide | None = None  # If it has a grammar, this is set before it is scheduled.
    all_seen: Tally = field(default_factory=Tally)  # For the repetition penalty.
    output_seen: Tally = field(default_factory=Tally)  # For the other two.
    prompt_scores: list[Token] = field(default_factory=list)  # Entry i is of prompt token i + 1.
    # A sequence that is about to cache most of this one's prompt, and a block of it to wait for.
    leader: "tuple[Sequence, int] | None" = None

    def __post_init__(self) -> None:
        self.tokens = self.request.prompt + self.request.output
        self.cached_tokens = len(self.request.prompt)

    @property
    def num_output(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def unscored(self) -> range:
        """The positions whose logits are still wanted for the prompt's log probabilities."""
        if not self.request.params.score_prompt or self.num_output:
            return range(0)
        return range(len(self.prompt_scores), len(self.request.prompt) - 1)

    def append(self, token: int) -> Ending | None:
        """Returns the request's end, if this is it. With an error, the token must not reach the client."""
        params = self.request.params
        self.tokens.append(token)
        if token in params.stop_token_ids:
            return STOP
        if self.guide and (failure := self.guide.advance(token)):
            return failure
        if self.exhausted:
            return self.conclude()
        return LENGTH if self.num_output >= params.max_tokens else None

    @property
    def exhausted(self) -> bool:
        """Its script or its grammar leaves nothing more to generate."""
        # A script goes on past a complete grammar, so that what it holds beyond is refused and not dropped.
        if (script := self.request.params.sim_output) is not None:
            return self.num_output >= len(script)
        return self.guide is not None and self.guide.complete

    def conclude(self) -> Ending:
        """How it ends once it is exhausted."""
        if self.guide is None or self.guide.accepting:
            return STOP
        return Ending("error", "The grammar forbids the output to end where sim_output does.")


@dataclass(slots=True)
class Chunk:
    """Compute `sequence.tokens[start:end]`, and choose the next token if that reaches the end."""

    sequence: Sequence
    start: int
    end: int
    samples: bool
    scored: range = range(0)  # The positions whose logits give the log probability of the prompt's next token.
    scores: tuple[Token, ...] = ()  # One for each of those, once the step has run.


# One-token chunks come first. The sequences in a step do not change until its result is back,
# which lets another thread run it.
Step = list[Chunk]
