"""A reply's text to its parts: reasoning, then tool calls, then the hold for `force_nonempty_content`."""

from collections.abc import Callable, Set
from dataclasses import dataclass

from kvrelay.frontend.events import Call, Part
from kvrelay.frontend.parsing.reasoning import Splitter, Thought
from kvrelay.frontend.parsing.scanner import StreamParser
from kvrelay.frontend.parsing.tools import CallStart, Text, ToolEvent


@dataclass(frozen=True, slots=True)
class ReplyRules:
    """How a request's replies are read. Each choice makes its own parsers."""

    skipped_ids: Set[int] = frozenset()  # Special tokens that add no text.
    splitter: Callable[[], Splitter] | None = None
    tool_parser: Callable[[], StreamParser[ToolEvent]] | None = None
    call_id: Callable[[str, int], str] = lambda name, index: ""
    forces_content: bool = False
    may_hold_output: bool = False
    hidden_prompt_tokens: int = 0


class ReplyParser:
    def __init__(self, rules: ReplyRules) -> None:
        self.num_calls = 0
        self._splitter = rules.splitter() if rules.splitter else None
        self._tools = rules.tool_parser() if rules.tool_parser else None
        self._call_id = rules.call_id
        self._hold = _Hold() if rules.forces_content and self._splitter else None

    @property
    def is_reasoning(self) -> bool:
        return self._splitter is not None and self._splitter.inside

    def push(self, text: str, *, last: bool = False) -> list[Part]:
        pieces: list[Thought | Text] = [Text(text)] if text else []
        if self._splitter:
            pieces = self._splitter.push(text) + (self._splitter.finish() if last else [])
        parts: list[Part] = []
        for piece in pieces:
            parts += self._named(self._tools.push(piece.text)) if self._tools and isinstance(piece, Text) else [piece]
        if self._tools and last:
            parts += self._named(self._tools.finish())
        return self._hold.push(parts, last) if self._hold else parts

    def _named(self, events: list[ToolEvent]) -> list[Part]:
        parts: list[Part] = []
        for event in events:
            if isinstance(event, CallStart):
                parts.append(Call(self.num_calls, "", self._call_id(event.name, self.num_calls), event.name))
                self.num_calls += 1
            else:
                parts.append(event if isinstance(event, Text) else Call(self.num_calls - 1, event.text))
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
