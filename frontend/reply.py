"""A reply's text to its parts: reasoning, then tool calls, then the hold for `force_nonempty_content`."""

import json
from collections.abc import Callable, Set
from dataclasses import dataclass

from kvrelay.frontend.events import Call, Part
from kvrelay.frontend.parsing.reasoning import Splitter, Thought
from kvrelay.frontend.parsing.scanner import StreamParser
from kvrelay.frontend.parsing.tools import CallStart, Text, ToolEvent

# Given the content and the whole calls of a reply that ended by itself. It may block, and raises `RequestError`.
ReplyCheck = Callable[[str, list[Call]], None]


@dataclass(frozen=True, slots=True)
class ReplyRules:
    """How a request's replies are read. Each choice makes its own parsers."""

    skipped_ids: Set[int] = frozenset()  # Special tokens that add no text.
    splitter: Callable[[], Splitter] | None = None
    tool_parser: Callable[[], StreamParser[ToolEvent]] | None = None
    text_or_calls_only: bool = False  # Content that does not begin with a call is data, and holds none.
    call_id: Callable[[str, int], str] = lambda name, index: ""
    forces_content: bool = False
    may_hold_output: bool = False
    hidden_prompt_tokens: int = 0
    check: ReplyCheck | None = None


class ReplyParser:
    def __init__(self, rules: ReplyRules) -> None:
        self.num_calls = 0
        self._splitter = rules.splitter() if rules.splitter else None
        self._tools = rules.tool_parser() if rules.tool_parser else None
        self._undecided: list[str] | None = [] if rules.text_or_calls_only else None  # The content so far.
        self._arguments: list[str] = []  # The latest call's.
        self._call_id = rules.call_id
        self._hold = _Hold() if rules.forces_content and self._splitter else None

    @property
    def is_reasoning(self) -> bool:
        return self._splitter is not None and self._splitter.inside

    @property
    def ends_with_whole_calls(self) -> bool:
        """Whether it made calls, and the last was not cut off. A client would try to run one that was."""
        try:
            return self.num_calls > 0 and isinstance(json.loads("".join(self._arguments)), dict)
        except (ValueError, RecursionError):
            return False

    def push(self, text: str, *, last: bool = False) -> list[Part]:
        pieces: list[Thought | Text] = [Text(text)] if text else []
        if self._splitter:
            pieces = self._splitter.push(text) + (self._splitter.finish() if last else [])
        parts: list[Part] = []
        for piece in pieces:
            if self._tools and isinstance(piece, Text):
                parts += self._named(self._tools.push(piece.text), piece.text)
            else:
                parts.append(piece)
        if self._tools and last:
            parts += self._named(self._tools.finish(), "")
        return self._hold.push(parts, last) if self._hold else parts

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
                parts.append(Call(self.num_calls, "", self._call_id(event.name, self.num_calls), event.name))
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
