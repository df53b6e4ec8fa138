"""Parses a reply's text in stages: reasoning, stop strings, tool calls, and last `force_nonempty_content`."""

from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass

from kvrelay.core.json_input import decode_object
from kvrelay.frontend.output.dummy_spaces import NO_DUMMY_SPACES, DummySpaces
from kvrelay.frontend.output.events import Call, Part
from kvrelay.frontend.output.reasoning_calls import ReasoningCalls
from kvrelay.frontend.output.stop_strings import StopMatcher
from kvrelay.frontend.parsing.reasoning import Splitter, Thought
from kvrelay.frontend.parsing.scanner import StreamParser
from kvrelay.frontend.parsing.tools import CallStart, Text, ToolEvent

# Given the content and the whole calls of a reply that ended by itself. It may block, and raises `RequestError`.
ReplyCheck = Callable[[str, list[Call]], None]


@dataclass(frozen=True, slots=True)
class ReasoningLimit:
    tokens: int
    closer: str  # What is written for a model that has used them up.
    closer_ids: list[int]
    sim_answer: list[int] | None = None  # What a scripted reply has after its own closer.


@dataclass(frozen=True, slots=True)
class ReplyRules:
    """How a request's replies are read. Each choice makes its own parsers."""

    skipped_ids: Set[int] = frozenset()  # Special tokens that add no text.
    dummy_spaces: DummySpaces = NO_DUMMY_SPACES
    splitter: Callable[[], Splitter] | None = None
    separates_reasoning: bool = True  # Otherwise it stays in the content, and the splitter only says where it is.
    hides_reasoning: bool = False
    reasoning_limit: ReasoningLimit | None = None
    tool_parser: Callable[[], StreamParser[ToolEvent]] | None = None
    callable_names: Set[str] = frozenset()
    parallel_calls: bool = True
    text_or_calls_only: bool = False  # Content that does not begin with a call is data, and holds none.
    call_id: Callable[[str, int], str] = lambda name, index: ""
    forces_content: bool = False
    may_hold_output: bool = False
    hidden_prompt_tokens: int = 0
    check: ReplyCheck | None = None
    scores_content_only: bool = False  # Log probabilities leave out reasoning, calls and markers.


class ReplyParser:
    def __init__(self, rules: ReplyRules, stops: Sequence[str] = (), *, keeps_stop: bool = False) -> None:
        self.num_calls = 0
        self._rules = rules
        self._stops = StopMatcher(stops)
        self._keeps_stop = keeps_stop
        self._follows_reasoning = False  # Nothing but whitespace has come since.
        self._drafts: ReasoningCalls | None = None  # While reasoning is open.
        self._splitter = rules.splitter() if rules.splitter else None
        self._tools = rules.tool_parser() if rules.tool_parser else None
        self._undecided: list[str] | None = [] if rules.text_or_calls_only else None  # The content so far.
        self._arguments: list[str] = []  # The latest call's.
        self._hold = _Hold() if rules.forces_content and self._splitter else None

    @property
    def is_reasoning(self) -> bool:
        return self._splitter is not None and self._splitter.inside

    @property
    def is_in_marker(self) -> bool:
        """Whether the output ends with what may be the start of one of the splitter's markers."""
        return self._splitter is not None and self._splitter.scanner.at < len(self._splitter.scanner.text)

    @property
    def stop_string(self) -> str | None:
        """The one that has ended the reply."""
        return self._stops.stopped

    @property
    def num_unread(self) -> int:
        """The characters at the output's end that no part has accounted for: a marker's start, or a stop string."""
        readers = (self._splitter if self._rules.separates_reasoning else None, self._tools)
        after = self._stops.num_held - (len(self.stop_string or "") if self._keeps_stop else 0)
        return after + sum(len(it.scanner.text) - it.scanner.at for it in readers if it)

    @property
    def ends_with_whole_calls(self) -> bool:
        """Whether it made calls, and the last was not cut off. A client would try to run one that was."""
        return self.num_calls > 0 and decode_object("".join(self._arguments)) is not None

    def push(self, text: str, *, may_stop: bool = True) -> list[Part]:
        """`finish` must follow once there is a `stop_string`."""
        was_reasoning = self.is_reasoning
        pieces = self._splitter.push(text) if self._splitter else []
        if self._splitter is None or not self._rules.separates_reasoning:
            may_stop = may_stop and (self._splitter is None or any(isinstance(it, Text) for it in pieces))
            pieces = [Thought(text) if was_reasoning or self.is_reasoning else Text(text)]
        self._follows_reasoning |= was_reasoning
        return self._shown(self._sort(pieces, may_stop), last=False)

    def finish(self, *, by_itself: bool) -> list[Part]:
        """`by_itself`: the model ended the reply, and no limit did."""
        parts: list[Part] = []
        if self._splitter and self._rules.separates_reasoning and not self.stop_string:
            parts += self._sort(self._splitter.finish(), may_stop=True)
        if self._drafts:
            names = self._rules.callable_names if by_itself else frozenset()
            thoughts, calls = self._drafts.finish(names, parallel=self._rules.parallel_calls)
            parts += [*thoughts, *self._named(calls, "")]
        parts += self._content(self._stops.flush())
        if self._tools:
            parts += self._named(self._tools.finish(), "")
        return self._shown(parts, last=True)

    def _sort(self, pieces: list[Thought | Text], may_stop: bool) -> list[Part]:
        parts: list[Part] = []
        for piece in pieces:
            if self.stop_string:
                break
            if isinstance(piece, Text):
                parts += self._end_drafts() + self._content(self._before_stop(piece.text, may_stop))
                continue
            self._follows_reasoning = True
            parts += self._content(self._stops.flush())
            if self._rules.tool_parser and not (self._rules.separates_reasoning or self._drafts):
                parts += self._restart_tools()
            if self._rules.tool_parser and not self._rules.text_or_calls_only:
                self._drafts = self._drafts or ReasoningCalls(self._rules.tool_parser)
            parts += self._drafts.push(piece.text) if self._drafts else [piece]
        return parts + self._end_drafts() if self._drafts and not self.is_reasoning else parts

    def _restart_tools(self) -> list[Part]:
        """Reasoning that stays in the content bypasses the tool parser, so what that holds back is flushed first."""
        assert self._rules.tool_parser
        parts = self._named(self._tools.finish(), "") if self._tools else []
        self._tools, self._undecided = self._rules.tool_parser(), [] if self._rules.text_or_calls_only else None
        return parts

    def _end_drafts(self) -> list[Part]:
        drafts, self._drafts = self._drafts, None
        return [*drafts.as_drafts()] if drafts else []

    def _before_stop(self, text: str, may_stop: bool) -> str:
        space = ""
        if self._follows_reasoning and may_stop:  # The blank line after reasoning is not yet the answer.
            answer = text.lstrip()
            space, text = self._stops.flush() + text[: len(text) - len(answer)], answer
            self._follows_reasoning = not answer
        text = space + self._stops.push(text, may_stop=may_stop)
        return text + (self.stop_string or "") if self._keeps_stop else text

    def _content(self, text: str) -> list[Part]:
        if not text:
            return []
        return self._named(self._tools.push(text), text) if self._tools else [Text(text)]

    def _shown(self, parts: list[Part], *, last: bool) -> list[Part]:
        if not self._rules.separates_reasoning:
            return [Text(it.text) if isinstance(it, Thought) else it for it in parts if isinstance(it, Call) or it.text]
        if self._hold:
            parts = self._hold.push(parts, last)
        return [part for part in parts if not isinstance(part, Thought)] if self._rules.hides_reasoning else parts

    def _named(self, events: list[ToolEvent], text: str) -> list[Part]:
        if self._undecided is not None:
            self._undecided.append(text)
            if events:
                content, self._undecided = "".join(self._undecided), None
                if isinstance(events[0], Text):
                    self._tools = None
                    return [Text(content)]
        parts: list[Part] = []
        for event in events:
            if isinstance(event, CallStart):
                parts.append(Call(self.num_calls, "", self._rules.call_id(event.name, self.num_calls), event.name))
                self.num_calls += 1
                self._arguments.clear()
            elif isinstance(event, Text):
                parts.append(event)
            else:
                parts.append(Call(self.num_calls - 1, event.text))
                self._arguments.append(event.text)
        return parts


class _Hold:
    """Keeps reasoning back until there is visible output. If none comes, the reasoning becomes the content.

    A delta cannot be taken back, and no text is sent twice.
    """

    def __init__(self) -> None:
        self._released = False
        self._thoughts: list[str] = []
        self._spaces: list[str] = []

    def push(self, parts: list[Part], last: bool) -> list[Part]:
        if self._released:
            return parts
        for index, part in enumerate(parts):
            if isinstance(part, Thought):
                self._thoughts.append(part.text)
            elif isinstance(part, Text) and not part.text.strip():
                self._spaces.append(part.text)
            else:
                self._released = True
                held: list[Thought | Text] = [Thought("".join(self._thoughts)), Text("".join(self._spaces))]
                return [*(piece for piece in held if piece.text), *parts[index:]]
        if not last:
            return []
        thoughts = "".join(self._thoughts)
        content = thoughts if thoughts.strip() else "".join(self._spaces)
        return [Text(content)] if content else []
