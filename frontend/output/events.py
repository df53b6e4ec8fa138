"""The one stream of events that every API encodes. A reply that is not streamed folds the same events."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter
from typing import Literal

from kvrelay.core.protocol.wire import FinishReason, Token
from kvrelay.frontend.parsing.reasoning import Thought
from kvrelay.frontend.parsing.tools import Text


@dataclass(frozen=True, slots=True)
class Call:
    """More of a tool call. Its first part has the id and the name."""

    index: int
    arguments: str
    id: str | None = None
    name: str | None = None


class ScoredText(Text, frozen=True, gc=False):
    """Content with the tokens that wrote it, in a chat that asks for log probabilities."""

    tokens: list[Token]


Part = Thought | Text | Call


@dataclass(frozen=True, slots=True)
class Timing:
    """The `kvrelay` object of a reply. The five times add up to the whole, from the request's first byte."""

    prefill_worker: str | None
    decode_worker: str
    transport: str | None
    transferred_tokens: int
    migrations: int
    cached_from: dict[str, int]  # The whole request's cached tokens, by source. The other fields are one choice's.
    frontend_ms: float
    queue_ms: float
    prefill_ms: float
    transfer_ms: float
    decode_ms: float


@dataclass(frozen=True, slots=True)
class Finish:
    reason: FinishReason | Literal["tool_calls"]
    timing: Timing
    stop_string: str | None = None  # The one that ended it.


@dataclass(frozen=True, slots=True)
class Echo:
    text: str
    tokens: list[Token]  # Empty unless log probabilities were asked for. The first has none.


@dataclass(slots=True)
class Delta:
    """More of one choice. Its parts may lag behind its tokens."""

    index: int
    parts: list[Part]
    tokens: list[Token]
    finish: Finish | None = None
    echo: Echo | None = None  # The prompt, on a choice's first delta, if it was asked for.
    reasoning_tokens: int = 0  # How many of `tokens` are reasoning.

    @property
    def text(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def text_tokens(self) -> list[Token]:
        return [token for part in self.parts if isinstance(part, ScoredText) for token in part.tokens]

    @property
    def reasoning(self) -> str:
        return "".join(part.text for part in self.parts if isinstance(part, Thought))

    @property
    def calls(self) -> list[Call]:
        """With each call's parts joined."""
        by_index: dict[int, list[Call]] = {}
        for part in self.parts:
            if isinstance(part, Call):
                by_index.setdefault(part.index, []).append(part)
        return [
            Call(index, "".join(part.arguments for part in parts), parts[0].id, parts[0].name)
            for index, parts in by_index.items()
        ]


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int
    reasoning_tokens: int
    predicted: tuple[int, int] | None = None  # A prediction's accepted and rejected tokens, once the reply has ended.

    def after(self, delta: Delta) -> "Usage":
        completion = self.completion_tokens + len(delta.tokens)
        reasoning = self.reasoning_tokens + delta.reasoning_tokens
        return Usage(self.prompt_tokens, self.cached_tokens, completion, reasoning)


def fold(deltas: Iterable[Delta]) -> list[Delta]:
    """One delta for each choice, in order, with its parts joined."""
    choices: dict[int, Delta] = {}
    for delta in deltas:
        choice = choices.setdefault(delta.index, Delta(delta.index, [], [], echo=delta.echo))
        choice.parts += delta.parts
        choice.tokens += delta.tokens
        choice.finish = delta.finish
    for choice in choices.values():
        choice.parts = joined(choice.parts)
    return [choices[index] for index in sorted(choices)]


def joined(parts: list[Part]) -> list[Part]:
    """With each run of text, of reasoning or of a call's arguments as one part. A call's first part stays apart."""
    result: list[Part] = []
    for kind, run in groupby(parts, type):
        if kind is ScoredText:
            whole = Delta(0, list(run), [])
            result.append(ScoredText(whole.text, whole.text_tokens))
        elif kind is Call:
            for (index, name), pieces in groupby(run, attrgetter("index", "name")):
                calls = list(pieces)
                result += [Call(index, "".join(map(attrgetter("arguments"), calls)))] if name is None else calls
        else:
            result.append(kind("".join(map(attrgetter("text"), run))))
    return result
