"""What happened to each request of a run, live or in virtual time, and the figures that sum the run up."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean

from kvrelay.core.errors import StartupError

SOURCES = ("device", "host", "disk", "peer")  # Of cached tokens.


@dataclass(frozen=True, slots=True)
class RequestResult:
    """Times are on the run's clock. Latency counts from `scheduled_ms`, so a late start cannot hide a queue."""

    scheduled_ms: float
    end_ms: float
    first_token_ms: float | None = None
    second_token_ms: float | None = None  # The next arrival of output. None if it all came at once.
    last_token_ms: float | None = None
    prompt_tokens: int | None = None  # Counts are None where the server did not give them.
    output_tokens: int | None = None
    cached_tokens: int | None = None
    reusable_tokens: int | None = None  # Prompt tokens that earlier requests had already put through the server.
    error: str | None = None
    cached_from: dict[str, int] | None = None  # `cached_tokens` by source.

    @property
    def ttft_ms(self) -> float | None:
        return None if self.first_token_ms is None else self.first_token_ms - self.scheduled_ms

    @property
    def second_token_gap_ms(self) -> float | None:
        if self.first_token_ms is None or self.second_token_ms is None:
            return None
        return self.second_token_ms - self.first_token_ms

    @property
    def itl_ms(self) -> float | None:
        """The mean time between its tokens, however they were grouped into chunks."""
        if self.first_token_ms is None or self.last_token_ms is None or self.second_token_ms is None:
            return None
        gaps = (self.output_tokens or 0) - 1
        return (self.last_token_ms - self.first_token_ms) / gaps if gaps > 0 else None

    @property
    def latency_ms(self) -> float:
        return self.end_ms - self.scheduled_ms


@dataclass(frozen=True, slots=True)
class Targets:
    """What a request must meet to count towards goodput. None sets no limit."""

    ttft_ms: float | None = None
    itl_ms: float | None = None  # For the request's mean.

    def __post_init__(self) -> None:
        for flag, value in (("--ttft-target-ms", self.ttft_ms), ("--itl-target-ms", self.itl_ms)):
            if value is not None and not 0 < value < math.inf:
                raise StartupError(f"Bad value {value} for {flag}: it must be a number above 0.")

    def met_by(self, result: RequestResult) -> bool:
        # For a reply with no output, the whole latency counts as the time to its first token.
        ttft_ms = result.latency_ms if result.ttft_ms is None else result.ttft_ms
        return (
            result.error is None
            and (self.ttft_ms is None or ttft_ms <= self.ttft_ms)
            and (self.itl_ms is None or (result.itl_ms or 0) <= self.itl_ms)
        )


@dataclass(frozen=True, slots=True)
class Distribution:
    mean: float
    p50: float
    p90: float
    p99: float
    max: float

    @classmethod
    def of(cls, values: Iterable[float | None]) -> "Distribution | None":
        ordered = sorted(value for value in values if value is not None)
        if not ordered:
            return None
        p50, p90, p99 = (percentile(ordered, share) for share in (0.5, 0.9, 0.99))
        return cls(fmean(ordered), p50, p90, p99, ordered[-1])


@dataclass(frozen=True, slots=True)
class Summary:
    """Latencies and tokens are those of the completed requests. A figure that nothing measured is None."""

    completed: int
    errors: int
    duration_s: float  # From the first scheduled time to the last end.
    ttft_ms: Distribution | None
    second_token_gap_ms: Distribution | None
    itl_ms: Distribution | None
    latency_ms: Distribution | None
    requests_per_s: float
    prompt_tokens_per_s: float | None
    output_tokens_per_s: float | None
    cached_token_ratio: float | None  # Of all prompt tokens.
    reusable_cached_ratio: float | None  # Of the reusable ones.
    good_ratio: float  # Of all requests, failed ones included, the share that met the targets.
    goodput_per_s: float
    cached_ratio_by_source: dict[str, float] | None = None  # Of all prompt tokens.


def summarize(results: Sequence[RequestResult], targets: Targets) -> Summary:
    done = [result for result in results if result.error is None]
    start_ms = min((result.scheduled_ms for result in results), default=0.0)
    duration_s = (max((result.end_ms for result in results), default=0.0) - start_ms) / 1000
    good = sum(map(targets.met_by, results))
    # Some servers leave the cached count out when it is 0, so only its absence throughout means "unknown".
    reports_cache = any(result.cached_tokens is not None for result in done)
    cached = sum(result.cached_tokens or 0 for result in done)
    reused = sum(min(result.cached_tokens or 0, result.reusable_tokens or 0) for result in done)
    prompt_tokens = _total(result.prompt_tokens for result in done)
    reusable = _total(result.reusable_tokens for result in done)
    output_tokens = _total(result.output_tokens for result in done)
    hits = [result.cached_from for result in done if result.cached_from is not None]
    by_source = None
    if hits and prompt_tokens:
        by_source = {source: sum(hit.get(source, 0) for hit in hits) / prompt_tokens for source in SOURCES}

    def per_s(count: int) -> float:
        return count / duration_s if duration_s else 0.0

    return Summary(
        completed=len(done),
        errors=len(results) - len(done),
        duration_s=duration_s,
        ttft_ms=Distribution.of(result.ttft_ms for result in done),
        second_token_gap_ms=Distribution.of(result.second_token_gap_ms for result in done),
        itl_ms=Distribution.of(result.itl_ms for result in done),
        latency_ms=Distribution.of(result.latency_ms for result in done),
        requests_per_s=per_s(len(done)),
        prompt_tokens_per_s=None if prompt_tokens is None else per_s(prompt_tokens),
        output_tokens_per_s=None if output_tokens is None else per_s(output_tokens),
        cached_token_ratio=cached / prompt_tokens if reports_cache and prompt_tokens else None,
        reusable_cached_ratio=reused / reusable if reports_cache and reusable else None,
        good_ratio=good / len(results) if results else 0.0,
        goodput_per_s=per_s(good),
        cached_ratio_by_source=by_source,
    )


def sources_with_hits(summaries: Iterable[Summary]) -> list[str]:
    """For a table of several runs. A tier that is off has no hits, and so takes no room there."""
    known = [summary.cached_ratio_by_source for summary in summaries if summary.cached_ratio_by_source]
    return [source for source in SOURCES if any(source == "device" or ratios.get(source) for ratios in known)]


def percentile(values: Iterable[float], share: float) -> float:
    """`share` is from 0 to 1. It interpolates between neighbours, as NumPy does by default."""
    ordered = sorted(values)
    position = share * (len(ordered) - 1)
    low, high = ordered[math.floor(position)], ordered[math.ceil(position)]
    return low + (high - low) * (position % 1)


def _total(counts: Iterable[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None
