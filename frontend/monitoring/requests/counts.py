"""What a frontend counts of the requests that generate: of all of them, and of each tenant's."""

from operator import add, sub
from typing import Self, get_args

from msgspec import field

from kvrelay.core.protocol.wire import Record
from kvrelay.frontend.monitoring.reply_models import STAGES, Outcome, RequestRecord
from kvrelay.frontend.monitoring.requests.records import APIS
from kvrelay.router.counts import Histogram

OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
LIMITS = ("requests-per-minute", "tokens-per-minute", "max-concurrent")

_TENANT_OUTCOMES = [it for it in OUTCOMES if it != "unauthorized"]  # Such a request has no tenant.
_FIRST_TOKEN_MS = (5, 10, 20, 35, 50, 75, 100, 150, 250, 400, 600, 1000, 1500, 2000, 3000, 5000, 1e4, 2e4, 6e4, 3e5)
_DURATION_MS = (50, 100, 250, 500, 1000, 2500, 5000, 1e4, 2e4, 4e4, 6e4, 12e4, 3e5, 6e5, 18e5)


class Latencies(Record):
    first_token: Histogram = field(default_factory=lambda: Histogram.of_ms(_FIRST_TOKEN_MS))
    # Of those that ended well.
    duration: Histogram = field(default_factory=lambda: Histogram.of_ms(_DURATION_MS))
    stage_ms: list[float] = field(default_factory=lambda: [0.0] * len(STAGES))

    def add_success(self, record: RequestRecord, seconds: float) -> None:
        self.duration.add(seconds)
        self.stage_ms = list(map(add, self.stage_ms, record.stage_ms))


# Every key is there from the start. A counter that began at its first increase would hide that from Prometheus.
class RequestCounts(Latencies):
    outcomes: dict[tuple[str, Outcome], int] = field(
        default_factory=lambda: {(api, outcome): 0 for api in APIS.values() for outcome in OUTCOMES}
    )


class TenantCounts(Latencies):
    outcomes: dict[Outcome, int] = field(default_factory=lambda: dict.fromkeys(_TENANT_OUTCOMES, 0))
    limited: dict[str, int] = field(default_factory=lambda: dict.fromkeys(LIMITS, 0))
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


class Tally(Record):
    """The part of a tenant's counts that the status shows, in a form that can be added and subtracted."""

    tokens: list[int]  # Prompt, cached, output.
    outcomes: list[int]  # In the order of `OUTCOMES`.
    first_token: list[int]  # By bucket.
    duration: list[int]

    @classmethod
    def of(cls, counts: TenantCounts) -> Self:
        return cls(
            [counts.prompt_tokens, counts.cached_tokens, counts.output_tokens],
            [counts.outcomes.get(outcome, 0) for outcome in OUTCOMES],
            list(counts.first_token.counts),
            list(counts.duration.counts),
        )

    def __add__(self, other: Self) -> Self:
        return type(self)(*(list(map(add, *pair)) for pair in zip(self._parts(), other._parts(), strict=True)))

    def __sub__(self, other: Self) -> Self:
        return type(self)(*(list(map(sub, *pair)) for pair in zip(self._parts(), other._parts(), strict=True)))

    def _parts(self) -> tuple[list[int], ...]:
        return self.tokens, self.outcomes, self.first_token, self.duration
