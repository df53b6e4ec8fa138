"""Tool calls that stand inside reasoning. They are drafts, unless the reply ends with its reasoning still open."""

from collections.abc import Callable

from kvrelay.frontend.parsing.reasoning import Thought
from kvrelay.frontend.parsing.scanner import StreamParser
from kvrelay.frontend.parsing.tools import Text, ToolEvent


class ReasoningCalls:
    """Reads reasoning with a tool parser. Only what may be a call is held back, and only until prose follows it."""

    def __init__(self, make_parser: Callable[[], StreamParser[ToolEvent]]) -> None:
        self._parser = make_parser()
        self._held: list[str] = []
        self._calls: list[ToolEvent] = []  # The latest ones that have no prose between them.
        self._is_prose = True

    def push(self, text: str) -> list[Thought]:
        self._held.append(text)
        return self._release(self._parser.push(text))

    def as_drafts(self) -> list[Thought]:
        """The reasoning has closed, or was cut off."""
        return [Thought(held)] if (held := "".join(self._held)) else []

    def as_calls(self) -> tuple[list[Thought], list[ToolEvent]]:
        """The model has ended its reply here."""
        thoughts = self._release(self._parser.finish())
        return thoughts + (self.as_drafts() if self._is_prose else []), self._calls

    def _release(self, events: list[ToolEvent]) -> list[Thought]:
        """The parser leaves out calls and whitespace, so its prose only shows how much of the held text to pass on."""
        thoughts = []
        for event in events:
            if isinstance(event, Text):
                held, prose = "".join(self._held), event.text.strip()
                end = (held.find if self._is_prose else held.rfind)(prose) + len(prose)
                thoughts.append(Thought(held[:end]))
                self._held, self._is_prose = [held[end:]], True
            else:
                if self._is_prose:
                    self._calls = []
                self._calls.append(event)
                self._is_prose = False
        return [thought for thought in thoughts if thought.text]
