"""Ends a text at its first stop string. How the text is cut into pieces never changes the result."""

from collections.abc import Sequence


class StopMatcher:
    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped: str | None = None  # The stop string that was met.
        self._stops = stops
        self._held = ""
        self._dropped = 0  # The stop string's characters, and those after it.
        # Where each stop string could begin in the held text. It only moves forward, so the work stays linear.
        self._starts = [0] * len(stops)

    @property
    def num_held(self) -> int:
        """The characters that it was given and has not returned."""
        return len(self._held) + self._dropped

    def push(self, text: str, *, may_stop: bool = True) -> str:
        """Returns the text that is now known to precede any stop string.

        Without `may_stop`, a stop string that ends inside `text` is let through.
        """
        if not self._stops:
            return text
        old = len(self._held)
        text = self._held + text
        # The match that ends first wins, as it would if the text came a character at a time.
        found = ((text.find(stop, max(0, old - len(stop) + 1)), stop) for stop in self._stops)
        matches = [(start + len(stop), start) for start, stop in found if start >= 0]
        if matches and may_stop:
            end, start = min(matches)
            self.stopped, self._held, self._dropped = text[start:end], "", len(text) - start
            return text[:start]
        starts = [_start_of_partial(text, stop, start) for stop, start in zip(self._stops, self._starts, strict=True)]
        safe = min(starts)
        self._held, self._starts = text[safe:], [start - safe for start in starts]
        return text[:safe]

    def flush(self) -> str:
        held, self._held, self._starts = self._held, "", [0] * len(self._stops)
        return held


def _start_of_partial(text: str, stop: str, earliest: int) -> int:
    """Where the longest tail of `text` that could grow into `stop` begins."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
