"""Finds the tokens that wrote a reply's content, among those of its reasoning, calls and markers."""

from collections import deque
from itertools import groupby
from operator import attrgetter

from kvrelay.core.protocol.wire import Token
from kvrelay.frontend.output.events import Part, ScoredText
from kvrelay.frontend.parsing.tools import Text


class AnswerTokens:
    """Parsers pass content on unchanged, and as soon as they can. So a piece of content is the last place where its
    text stands in what they have read.
    """

    def __init__(self) -> None:
        self._texts: list[str] = []  # What no part accounts for yet.
        self._tokens: deque[tuple[Token, int, int]] = deque()  # With the span of each one's characters.
        self._start = self._end = 0  # Of `_texts`, in the whole output.

    def add(self, token: Token, text: str) -> None:
        """A token that is only the start of a character has no text, and goes with that character."""
        self._tokens.append((token, self._end, self._end + max(len(text), 1)))
        self._end += len(text)
        self._texts.append(text)

    def attach(self, parts: list[Part], unread: int) -> list[Part]:
        """The parsers still hold the last `unread` characters."""
        if not parts:
            return parts
        raw, scored = "".join(self._texts), list[Part]()
        at, read = 0, max(0, len(raw) - unread)
        for kind, run in groupby(parts, type):
            if kind is not Text:
                scored += run
                continue
            text = "".join(map(attrgetter("text"), run))
            # After a call, content is given the whitespace that stood before the call.
            sought = text if text in raw[at:read] else text.lstrip()
            if (found := raw.rfind(sought, at, read)) < 0:  # Added by a parser, or the end of a cut character.
                found, sought = at, raw[at:read] if raw[at:read] in text else ""
            at = found + len(sought)
            scored.append(ScoredText(text, self._take(self._start + found, self._start + at)))
        if not isinstance(scored[-1], Text):
            at = read
            self._take(self._start, self._start + at)
        self._texts, self._start = [raw[at:]], self._start + at
        return scored

    def _take(self, start: int, end: int) -> list[Token]:
        tokens = []
        while self._tokens and self._tokens[0][1] < end:
            token, _, last = self._tokens.popleft()
            if last > start:
                tokens.append(token)
        return tokens
