"""The records between the engine and a model runner. They are frozen, so a step can run while the next is scheduled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import msgspec
import numpy as np
import numpy.typing as npt

from kvrelay.core.protocol.wire import FinishReason, Image, Request, Token

MAX_SCORED = 256  # The most prompt log probabilities in a step. Each needs logits for the whole vocabulary.
NO_ADAPTER = -1  # In place of a slot.
MOST_DRAFTS = 31  # For one sequence in one step.
DRAFT_MASKS_S = 0.003  # The time in a step for a grammar's masks along its drafts.
CHEAP_MASK_S = 0.00025  # An ordinary schema's masks take less.

# A block table for each attention group. A window's entries before its first visible key are stale, and must not be
# read. A recurrent model has one table more: for each block of its state, the one to read and then the one to write.
Tables = tuple[tuple[int, ...], ...]
CountedIds = tuple[npt.NDArray[np.int64], npt.NDArray[np.int64]]  # Distinct ids, and how often each came.


def state_table(source: Sequence[int], target: Sequence[int]) -> tuple[int, ...]:
    """The last of a recurrent model's `Tables`, for a chunk that reads one state and writes another."""
    table = [0] * (2 * len(target))
    table[::2], table[1::2] = source, target
    return tuple(table)


@dataclass(frozen=True, slots=True)
class Finish:
    reason: FinishReason
    error: str | None = None
    is_invalid: bool = False  # The error is the request's own fault.


STOP = Finish("stop")
LENGTH = Finish("length")
NOT_FINITE = Finish("error", "The model's scores for the next token were not finite numbers.")


class GrammarState(Protocol):
    """What a grammar allows after some text."""

    @property
    def accepting(self) -> bool:
        """The text so far is a whole match."""

    def mask(self) -> npt.NDArray[np.uint8] | Finish:
        """A bit for each token of the model, lowest first, set if it may come next. A `Finish` if no text can."""


class GrammarMatcher(GrammarState, Protocol):
    """Follows a request's output through its grammar."""

    seconds: float  # Its recent time for one token, mask included.

    @property
    def forced(self) -> tuple[int, ...]:
        """Tokens of the only text that can come next, as far as that is known. It may be read during a step."""

    @property
    def complete(self) -> bool:
        """The text is a whole match, and nothing can follow. This may miss such a case, which `mask` then finds."""

    def advance(self, token: int) -> Finish | None:
        """Accepts the next token, or returns the error."""

    def along(self, drafts: tuple[int, ...]) -> Sequence[GrammarState]:
        """The state after each of the leading drafts. It may stop at any, and the rest are then rejected."""


class Draft(NamedTuple):
    """The positions that a chunk is to have after its own. See the fields of `Chunk`."""

    length: int
    tokens: tuple[int, ...] = ()
    source: str = ""


class EncodedImage(NamedTuple):
    image: Image
    embeddings: object  # What the worker's image encoder made of it.


class Chunk(msgspec.Struct, frozen=True, gc=False):
    """One sequence's part of a step: its positions from `start` up to `end`."""

    request: Request
    row: int  # In the runner's persistent arrays. A sequence keeps it while it runs.
    start: int
    end: int
    tokens: tuple[int, ...]  # At those positions. Empty: the one that the step before samples for this row.
    tables: Tables
    samples: bool  # Whether the next token is sampled after it.
    scored: range = range(0)  # The positions whose logits give the log probability of the prompt's next token.
    lookahead: int = 0  # This many extra tokens may be returned. `tables` have room for the KV of all but the last.
    drafts: tuple[int, ...] = ()  # The tokens to verify at those positions. Empty: the runner proposes its own.
    # The step before has this many drafts for the row. Its positions are lower by as many as that step rejects.
    slack: int = 0
    draft_source: str = ""  # As `Status.drafts` names it.
    adapter_slot: int = NO_ADAPTER  # It holds the request's adapter.
    images: tuple[EncodedImage, ...] = ()  # Those that have some of its positions.

    @property
    def num_rows(self) -> int:
        return self.end - self.start + self.lookahead

    @property
    def lacks_drafts(self) -> bool:
        return self.lookahead > len(self.drafts)

    @property
    def num_output(self) -> int:
        """The output tokens before the one that it samples."""
        return self.end - len(self.request.prompt)

    @property
    def decodes(self) -> bool:
        return self.samples and self.end - 1 == self.start >= len(self.request.prompt)


Step = tuple[Chunk, ...]  # One-row chunks come first. If any has lookahead, all have one token of their own and sample.


class History(msgspec.Struct, frozen=True):
    """What a chunk's sampling needs to know of the tokens before it. Its forward pass does not wait for this."""

    matcher: GrammarMatcher | None = None  # The runner may read it until the step's result is back.
    seen: CountedIds | None = None  # In the prompt and the output, for the repetition penalty.
    generated: CountedIds | None = None  # In the output, for the presence and frequency penalties.


Histories = Mapping[int, History]  # By row, for those that have a grammar or a penalty.


def needs_runners_drafts(step: Step, histories: Histories) -> bool:
    """Whether a mask or a penalty depends on drafts that only the device has."""
    return bool(histories) and any(chunk.lacks_drafts and chunk.row in histories for chunk in step)


class SamplerOutput(msgspec.Struct, frozen=True, gc=False):
    """What a step gives one chunk."""

    tokens: tuple[Token, ...] = ()  # The drafts that were accepted, and one more.
    finish: Finish | None = None  # In place of that last token.
    scores: tuple[Token, ...] = ()  # One for each of `Chunk.scored`.


class StepResult(msgspec.Struct, frozen=True):
    outcomes: tuple[SamplerOutput, ...]  # One for each chunk.
    seconds: float = 0.0  # On the device, where the runner measures that.
    late_rows: frozenset[int] = frozenset()  # Their masks were not ready in time, so their outcomes mean nothing.
    draft_seconds: float = 0.0  # The part of `seconds` in which the runner proposed drafts.


class PendingResult(Protocol):
    def wait(self) -> StepResult:
        """Returns when the device has finished the step, and so has written its KV. Any thread may call it."""


class StepRunner(Protocol):
    """One thread calls `forward` and then `sample` for each step. Neither waits for a GPU.

    By `sample`, the step before has ended if this one had slack, and the chunks have their true positions.
    """

    def forward(self, step: Step) -> object: ...

    def sample(self, step: Step, histories: Histories) -> PendingResult: ...


class DraftingRunner(StepRunner, Protocol):
    def with_drafts(self, step: Step) -> Step:
        """Between `forward` and `sample`: fills in the drafts that the runner proposed. It waits only for those."""
