"""Tool calls that stand inside reasoning. They are drafts, unless the reply ends with its reasoning still open."""

from collections.abc import Callable, Set

from kvrelay.core.json_input import decode_object
from kvrelay.frontend.parsing.reasoning import Thought
from kvrelay.frontend.parsing.scanner import StreamParser
from kvrelay.frontend.parsing.tools import CallArguments, CallStart, Text, ToolEvent


class ReasoningCalls:
    """Reads reasoning with a tool parser. Only what may be a call is held back, and only until prose follows it."""

    def __init__(self, make_parser: Callable[[], StreamParser[ToolEvent]]) -> None:
        self._parser = make_parser()
        self._held: list[str] = []
        self._calls: list[tuple[str, list[str]]] = []  # The latest with no prose between them: names and arguments.
        self._is_prose = True

    def push(self, text: str) -> list[Thought]:
        self._held.append(text)
        return self._release(self._parser.push(text))

    def as_drafts(self) -> list[Thought]:
        """The reasoning has closed."""
        return [Thought(held)] if (held := "".join(self._held)) else []

    def finish(self, names: Set[str], *, parallel: bool) -> tuple[list[Thought], list[ToolEvent]]:
        """The reply has ended here. No grammar held these calls, so they count only if they are whole and allowed."""
        thoughts = self._release(self._parser.finish())
        are_valid = all(name in names and decode_object("".join(it)) is not None for name, it in self._calls)
        if not (self._calls and are_valid):
            return thoughts + self.as_drafts(), []
        events: list[ToolEvent] = []
        for name, pieces in self._calls if parallel else self._calls[:1]:
            events += CallStart(name), CallArguments("".join(pieces))
        return thoughts + (self.as_drafts() if self._is_prose else []), events

    def _release(self, events: list[ToolEvent]) -> list[Thought]:
        """The parser leaves out calls and whitespace, so its prose only shows how much of the held text to pass on."""
        thoughts = []
        for event in events:
            if isinstance(event, Text):
                held, prose = "".join(self._held), event.text.strip()
                end = (held.find if self._is_prose else held.rfind)(prose) + len(prose)
                thoughts.append(Thought(held[:end]))
                self._held, self._is_prose = [held[end:]], True
            elif isinstance(event, CallStart):
                if self._is_prose:
                    self._calls, self._is_prose = [], False
                self._calls.append((event.name, []))
            else:
                self._calls[-1][1].append(event.text)
        return [thought for thought in thoughts if thought.text]
