"""A scanner that remembers what it has read, so that a parser can look ahead and give text back."""

import re
from collections.abc import Sequence

from kvrelay.frontend.parsing.scanner import Reading, Scanner


class MalformedError(Exception):
    """The output ends early or breaks the syntax. It never leaves a parser."""


class Tape(Scanner):
    """Text is *settled* once an event accounts for it. The rest can be read again, or reported as it stands."""

    def __init__(self) -> None:
        super().__init__()
        self._past: list[str] = []  # What precedes `text`, at least as far back as `_settled`.
        self._base = 0  # The position of `text[0]` in the whole output.
        self._settled = 0

    @property
    def position(self) -> int:
        return self._base + self.at

    def feed(self, text: str) -> None:
        if self.at:
            self._past.append(self.text[: self.at])
            self._base += self.at
        super().feed(text)

    def settle(self, *, but: str = "") -> None:
        """Settles all that has been read, except `but`, a marker that was read last."""
        self._settled = self.position - len(but)
        self._past.clear()

    def rewind(self, position: int) -> None:
        assert self._settled <= position <= self.position
        pieces = [self.text]
        while self._base > position:
            pieces.append(self._past.pop())
            self._base -= len(pieces[-1])
        if len(pieces) > 1:
            self.text = "".join(reversed(pieces))
        self.at = position - self._base

    def since(self, position: int) -> str:
        end = self.position
        self.rewind(position)
        self.at = end - self._base
        return self.text[position - self._base : self.at]

    def unsettled(self) -> str:
        return self.since(self._settled)

    def skip(self, *markers: str) -> Reading[str | None]:
        """Consumes whitespace, and then one of `markers` if it stands there."""
        yield from self.spaces()
        return (yield from self.accept(*markers))

    def expect(self, *markers: str) -> Reading[str]:
        if (marker := (yield from self.skip(*markers))) is None:
            raise MalformedError
        return marker

    def word(self, run: re.Pattern[str]) -> Reading[str]:
        """After any whitespace, a run of `run` that is not empty."""
        yield from self.spaces()
        if not (word := (yield from self.take(run))):
            raise MalformedError
        return word

    def ahead(self, paths: Sequence[Sequence[str]]) -> Reading[bool]:
        """Whether the markers of some path come next, whitespace aside. Consumes nothing.

        Output that ends partway along a path fits it.
        """
        start = self.position
        for path in paths:
            fits = True
            for marker in path:
                if not (yield from self.skip(marker)):
                    fits = self.ended and marker.startswith(self.text[self.at : self.at + len(marker)])
                    break
            self.rewind(start)
            if fits:
                return True
        return False
