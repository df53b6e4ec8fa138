"""What a reasoning parser declares, and the splitter that most of them share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec import Struct

from kvrelay.frontend.parsing.scanner import Reading, StreamParser
from kvrelay.frontend.parsing.tools import Text


class Thought(Struct, frozen=True, gc=False):
    """Reasoning."""

    text: str


@dataclass(frozen=True, slots=True)
class ReasoningState:
    """The one resolved value that drives the splitter, the grammar and the keep-alive."""

    on: bool  # The model may reason in this reply.
    inside: bool  # The reply's first character is already reasoning.


@dataclass(frozen=True, slots=True)
class Gate:
    """A switch that replaces the declared mode. It is given the kwargs, with the effort among them."""

    kwarg: str
    is_on: Callable[[Any], bool]


@dataclass(frozen=True, slots=True)
class ModelFacts:
    name: str
    model_type: str | None
    template: str | None
    added_tokens: tuple[str, ...] = ()


class Splitter(StreamParser[Thought | Text]):
    """Divides output into reasoning and content: one block of reasoning, then the rest.

    With `constrained`, content follows a grammar, so a marker in the middle of it is data.
    """

    # A format with structure around its content needs its splitter even when reasoning is off.
    always_runs = False
    call_markers: tuple[str, ...] = ()  # Set for a reply with tools. After one, reasoning's markers are arguments.

    def __init__(
        self, parser: "ReasoningParser", state: ReasoningState, *, constrained: bool = False, with_tools: bool = True
    ) -> None:
        super().__init__()
        self.parser = parser
        self.inside = state.inside
        self.constrained = constrained
        self.with_tools = with_tools  # Whether a tool parser reads the content.
        self._may_open_later = state.on or self.always_runs  # Otherwise only an opener that begins the reply counts.

    def read(self) -> Reading[None]:
        scanner, parser = self.scanner, self.parser
        # The model may write the opener although the prompt has, or a closer although nothing is open.
        space = yield from scanner.spaces()
        opening = yield from scanner.accept(parser.start, *([] if self.inside else [parser.end]))
        if opening is None:
            self.emit(space)
        if opening == parser.start or self.inside or (opening is None and (yield from self.opens_later())):
            yield from self.read_reasoning()
        yield from scanner.until(emit=self.emit)

    def opens_later(self) -> Reading[bool]:
        """Reads content up to an opener, or else to the end. A closer with nothing to close is dropped."""
        start, end = self.parser.start, self.parser.end
        openers = (start,) if self._may_open_later else ()
        markers = () if self.constrained else (*openers, end, *self.call_markers)
        while marker := (yield from self.scanner.until(*markers, emit=self.emit)):
            if marker == start:
                return True
            if marker != end:
                self.emit(marker)
                markers = ()
        return False

    def read_reasoning(self) -> Reading[None]:
        self.inside = True
        marker = yield from self.scanner.until(self.parser.end, *self.parser.also_ends, emit=self.emit)
        self.inside = marker is None
        if marker in self.parser.also_ends:
            self.emit(marker)
        if marker == self.parser.end and self.constrained:  # The blank line is layout, and no part of the data.
            yield from self.scanner.accept("\n", "\n\n")
        while marker == self.parser.end and not self.constrained:  # Models sometimes close the block twice.
            space = yield from self.scanner.spaces()
            if (marker := (yield from self.scanner.accept(self.parser.end))) is None:
                self.emit(space)

    def read_data(self, *endings: str) -> Reading[None]:
        """The rest is constrained content. Only at its very end is one of `endings` a marker."""
        self.inside = False
        while marker := (yield from self.scanner.until(*endings, emit=self.emit)):
            if (yield from self.scanner.peek()):
                self.emit(marker)

    def emit(self, text: str) -> None:
        if text:
            self.events.append(Thought(text) if self.inside else Text(text))


@dataclass(frozen=True, slots=True, kw_only=True)
class ReasoningParser:
    """A family's reasoning markup. The resolver reads only this."""

    name: str
    aliases: tuple[str, ...] = ()
    start: str = "<think>"
    end: str = "</think>"
    also_ends: tuple[str, ...] = ()  # These end reasoning too, and stay in the content.
    other_markers: tuple[str, ...] = ()  # Any more that its splitter reads.
    splitter: type[Splitter] = Splitter

    mode: str = "always"  # When reasoning is on: a key of `thinking.MODES`.
    gate: Gate | None = None
    # Whether output starts inside reasoning although the prompt has no opener, because the model writes none.
    starts_inside: Literal["always", "if_on", "never"] = "never"
    may_reason_when_off: bool = False  # Some of its templates, or the model itself, ignore the switch.
    switches: tuple[str, ...] = ()  # Boolean kwargs of its templates, besides `thinking` and `enable_thinking`.
    # For a family that reads `reasoning_effort` itself: the value to write for each level that it takes,
    # and for "enabled" and "disabled" where a switch is given without a level. None writes nothing.
    efforts: Mapping[str, str | None] = field(default_factory=dict)

    model_types: tuple[str, ...] = ()
    applies: Callable[[ModelFacts], bool] = lambda facts: True  # Tells apart checkpoints of one `model_type`.
    # With no match on `model_type`, it is chosen for a template that holds all of these. The most win.
    template_markers: tuple[str, ...] = ()
    # For a family whose markers depend on the checkpoint.
    adapt: Callable[["ReasoningParser", ModelFacts], "ReasoningParser"] = lambda parser, facts: parser

    @property
    def markers(self) -> tuple[str, ...]:
        return self.start, self.end, *self.also_ends, *self.other_markers
