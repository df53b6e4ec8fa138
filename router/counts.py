"""What a dispatcher counts, for the metrics. These are plain numbers, because every token passes here."""

from bisect import bisect_left
from typing import Literal, Self

import msgspec

from kvrelay.core.protocol.wire import Fetched, Record

Prefill = Literal["local", "remote"]  # Whether the decode worker computes the prompt, or a prefill worker.
Prefix = Literal["longest", "shorter", "none"]  # What that worker has cached, against the best in the cluster.

_INTER_TOKEN_MS = (
    0.25, 0.5, 1, 2.5, 5, 7.5, 10, 12.5, 15, 20, 25, 30, 40, 50, 75, 100, 150, 200, 300, 500, 1000, 2500, 10_000,
)  # fmt: skip


class Histogram(Record):
    bounds: tuple[float, ...]  # In seconds, each the top of its bucket. One more bucket takes the rest.
    counts: list[int]
    sum: float = 0.0

    @classmethod
    def of_ms(cls, bounds_ms: tuple[float, ...]) -> Self:
        return cls(tuple(bound / 1000 for bound in bounds_ms), [0] * (len(bounds_ms) + 1))

    def add(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(self.bounds, seconds)] += times
        self.sum += seconds * times


class RouterCounts(Record):
    prompt_tokens: int = 0  # Counted at the first token, and once for all the choices of a prompt.
    cached_tokens: int = 0
    fetched: Fetched = Fetched()  # Of `cached_tokens`.
    output_tokens: int = 0
    migrations: int = 0  # After a loss.
    hand_overs: int = 0  # Streams that left a draining worker with their KV.
    queue_moves: int = 0  # Requests that left a queue for a worker with room.
    decisions: dict[tuple[Prefill, Prefix], int] = msgspec.field(
        default_factory=lambda: {(a, b): 0 for a in ("local", "remote") for b in ("longest", "shorter", "none")}
    )
    inter_token: Histogram = msgspec.field(default_factory=lambda: Histogram.of_ms(_INTER_TOKEN_MS))

    def add_tokens(self, earlier: list[float | None], now: float) -> None:
        """`earlier` has, for each token, when its stream's last one came. In a step, nearly all are equal."""
        self.output_tokens += len(earlier)
        for moment in set(earlier):
            if moment is not None:
                self.inter_token.add(now - moment, earlier.count(moment))

    def add_burst(self, count: int, earlier: float | None, now: float) -> None:
        """Tokens that one step gave one stream. They share the time since its last one equally."""
        self.output_tokens += count
        if earlier is not None:
            self.inter_token.add((now - earlier) / count, count)

    def add_decision(self, remote: bool, depth: int, deepest: int) -> None:
        prefix: Prefix = "none" if not deepest else "longest" if depth == deepest else "shorter"
        self.decisions["remote" if remote else "local", prefix] += 1
