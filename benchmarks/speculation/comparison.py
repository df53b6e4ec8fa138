"""Sends the same chats to a server that speculates and to one that does not, in turns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from math import comb
from statistics import median

from kvrelay.benchmarks.harness.chats import Chat, Run, run_chats
from kvrelay.benchmarks.speculation.validity import refuse_loop


def median_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Holds the true median with 95% confidence, whatever the distribution. None for too few values."""
    ordered, count = sorted(values), len(values)
    outside = [skip for skip in range(count // 2) if sum(comb(count, it) for it in range(skip + 1)) <= 2**count / 40]
    return (ordered[outside[-1]], ordered[-1 - outside[-1]]) if outside else None


@dataclass(slots=True)
class Comparison:
    """The rounds of one workload. Ratios are taken within a round, since a machine's speed drifts."""

    off_url: str
    on_url: str
    rounds: list[tuple[Run, Run]] = field(default_factory=list)  # Off, and on.

    def add_round(self, chats: Sequence[Chat]) -> None:
        """The servers take turns at going first."""
        order = (self.on_url, self.off_url) if len(self.rounds) % 2 else (self.off_url, self.on_url)
        runs = {url: run_chats(url, chats) for url in order}
        for sent, reply in zip(chats, runs[self.off_url].replies, strict=True):
            if not sent["temperature"]:
                refuse_loop(reply.token_ids, reply.text)
        self.rounds.append((runs[self.off_url], runs[self.on_url]))

    @property
    def rates(self) -> tuple[float, float]:
        return median(off.rate for off, _ in self.rounds), median(on.rate for _, on in self.rounds)

    @property
    def ratios(self) -> list[float]:
        return [on.rate / off.rate for off, on in self.rounds]

    @property
    def decode_ratio(self) -> float | None:
        ratios = [off.decode_s / on.decode_s for off, on in self.rounds if on.decode_s]
        return median(ratios) if ratios else None

    def differences(self) -> list[str]:
        """A line for each reply that speculation changed."""
        lines = []
        for number, (off, on) in enumerate(self.rounds, 1):
            for stream, (plain, drafted) in enumerate(zip(off.replies, on.replies, strict=True), 1):
                if plain.token_ids != drafted.token_ids:
                    pairs = zip([*plain.token_ids, None], [*drafted.token_ids, None], strict=False)
                    first = next(index for index, (ours, theirs) in enumerate(pairs) if ours != theirs)
                    lines.append(f"round {number}, stream {stream} differs from token {first} on")
        return lines
