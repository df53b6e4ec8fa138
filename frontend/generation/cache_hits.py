"""How much of a request's prompts was cached, and where it came from."""

from kvrelay.core.protocol.wire import Fetched
from kvrelay.frontend.generation.choice import Choice

_NOTHING_FETCHED = Fetched()
_NO_HIT = _NOTHING_FETCHED.by_source(0)


class CacheHits:
    """A prompt counts once, with the shortest hit of those of its choices that have begun."""

    def __init__(self) -> None:
        self.prompts: dict[int, list[Choice]] = {}
        # Every choice's timing has this very dict, so that the first choice's is complete once the last has ended.
        self.by_source = _NO_HIT.copy()
        self._counted: dict[int, dict[str, int]] = {}  # Each prompt's part of it.

    def cached_tokens(self, prompt_index: int) -> int:
        choices = self.prompts[prompt_index]
        hits = [report.cached_tokens for choice in choices if (report := choice.state.report)]
        return min(choices[0].prompt_tokens, *hits) if hits else 0

    def count(self, prompt_index: int) -> None:
        """Brings `by_source` up to date. The first choice does the fetching, and the others find its blocks."""
        report = self.prompts[prompt_index][0].state.report
        new = (report.fetched if report else _NOTHING_FETCHED).by_source(self.cached_tokens(prompt_index))
        old, self._counted[prompt_index] = self._counted.get(prompt_index, _NO_HIT), new
        for source, tokens in new.items():
            self.by_source[source] += tokens - old[source]
