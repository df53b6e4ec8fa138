"""The one stream of events that every API encodes. A reply that is not streamed folds the same events."""

from collections.abc import Iterable
from dataclasses import dataclass

from kvrelay.core.wire import FinishReason, Token


@dataclass(frozen=True, slots=True)
class Timing:
    """The `kvrelay` object of a reply. The four times add up to the choice's time in the cluster."""

    prefill_worker: str | None
    decode_worker: str
    transport: str | None
    transferred_tokens: int
    migrations: int
    queue_ms: float
    prefill_ms: float
    transfer_ms: float
    decode_ms: float


@dataclass(frozen=True, slots=True)
class Finish:
    reason: FinishReason
    timing: Timing


@dataclass(slots=True)
class Delta:
    """More of one choice. Its text may lag behind its tokens."""

    index: int
    text: str
    tokens: list[Token]
    finish: Finish | None = None


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


def fold(deltas: Iterable[Delta]) -> list[Delta]:
    """One delta for each choice, in order."""
    by_choice: dict[int, list[Delta]] = {}
    for delta in deltas:
        by_choice.setdefault(delta.index, []).append(delta)
    return [
        Delta(index, "".join(d.text for d in parts), [t for d in parts for t in d.tokens], parts[-1].finish)
        for index, parts in sorted(by_choice.items())
    ]
