"""Lets a streaming parser be written as straight-line code.

A parser is a generator that reads from a `Scanner`. Where the text so far cannot settle a read, the
read yields, and it resumes when more has come. A tail that could still grow into a marker is held
back, which is why chunking cannot matter. Each character is looked at a bounded number of times.
"""

import re
from collections.abc import Callable, Generator
from functools import lru_cache
from typing import Generic, TypeVar

T = TypeVar("T")
Event = TypeVar("Event")
Reading = Generator[None, None, T]

_SPACE = re.compile(r"\s*")


@lru_cache(maxsize=1024)
def _compile(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str], frozenset[str], int]:
    """A pattern for the markers (longest first), one for their first characters, their proper prefixes, a length."""
    whole = "|".join(map(re.escape, sorted(markers, key=len, reverse=True))) or "(?!)"
    firsts = "|".join(re.escape(marker[0]) for marker in markers) or "(?!)"
    prefixes = frozenset(marker[:end] for marker in markers for end in range(1, len(marker)))
    return re.compile(whole), re.compile(firsts), prefixes, max(map(len, markers), default=0)


class Scanner:
    def __init__(self) -> None:
        self.text = ""  # `text[at:]` is unread.
        self.at = 0
        self.ended = False

    def feed(self, text: str) -> None:
        self.text, self.at = self.text[self.at :] + text, 0

    def until(self, *markers: str, emit: Callable[[str], object]) -> Reading[str | None]:
        """Passes text to `emit` as it comes, up to the earliest marker, and consumes and returns that.

        Of markers that start together the longest wins. None: the output ended first.
        """
        whole, firsts, prefixes, longest = _compile(markers)
        while True:
            text = self.text
            match = whole.search(text, self.at)
            end = match.start() if match else len(text)
            if not self.ended:
                for first in firsts.finditer(text, max(self.at, len(text) - longest + 1), end + 1):
                    if text[first.start() :] in prefixes:
                        match, end = None, first.start()
                        break
            if end > self.at:
                emit(text[self.at : end])
            self.at = match.end() if match else end
            if match or self.ended:
                return match[0] if match else None
            yield

    def collect(self, *markers: str) -> Reading[tuple[str, str | None]]:
        """The text up to the earliest marker, and that marker."""
        pieces: list[str] = []
        marker = yield from self.until(*markers, emit=pieces.append)
        return "".join(pieces), marker

    def accept(self, *markers: str) -> Reading[str | None]:
        """Consumes and returns the longest marker that stands right here, if one does."""
        whole, _, prefixes, longest = _compile(markers)
        while not self.ended and (self.at == len(self.text) or self.text[self.at : self.at + longest] in prefixes):
            yield
        if match := whole.match(self.text, self.at):
            self.at = match.end()
        return match[0] if match else None

    def take(self, run: re.Pattern[str]) -> Reading[str]:
        """Consumes and returns the longest run of `run`, a pattern of the form `[...]*`."""
        pieces = []
        while True:
            match = run.match(self.text, self.at)
            assert match is not None
            pieces.append(match[0])
            self.at = match.end()
            if self.at < len(self.text) or self.ended:
                return "".join(pieces)
            yield

    def spaces(self) -> Reading[str]:
        return self.take(_SPACE)

    def peek(self) -> Reading[str]:
        """The next character, or "" at the end of the output."""
        while self.at == len(self.text) and not self.ended:
            yield
        return self.text[self.at : self.at + 1]


class StreamParser(Generic[Event]):
    """Drives `read`, which must consume the whole output and append its results to `events`."""

    def __init__(self) -> None:
        self.scanner = Scanner()
        self.events: list[Event] = []
        self._reading = self.read()

    def read(self) -> Reading[None]:
        raise NotImplementedError

    def push(self, text: str) -> list[Event]:
        self.scanner.feed(text)
        next(self._reading, None)
        events = self.events.copy()
        self.events.clear()
        return events

    def finish(self) -> list[Event]:
        """The output has ended. Returns what was held back."""
        self.scanner.ended = True
        return self.push("")
