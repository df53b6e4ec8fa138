"""Runs' figures as text, for the terminal's table and the report's alike."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from kvrelay.benchmarks.bench.runs import Run
from kvrelay.benchmarks.records.results import Targets, sources_with_hits

# Fields of `Summary`, and properties of `RequestResult`.
LATENCIES = {
    "ttft_ms": "Time to first token",
    "second_token_gap_ms": "Gap to the second token",
    "itl_ms": "Inter-token latency",
    "latency_ms": "Whole request",
}
STATISTICS = ("mean", "p50", "p90", "p99", "max")
_UNKNOWN = "-"
_ERRORS_SHOWN = 5


def number(value: float | None) -> str:
    if value is None:
        return _UNKNOWN
    return f"{value:,.{0 if value >= 1000 else 1 if value >= 10 else 2}f}"


def latencies(run: Run, field: str) -> list[str]:
    """One for each of `STATISTICS`."""
    spread = getattr(run.summary, field)
    return [number(spread and getattr(spread, statistic)) for statistic in STATISTICS]


def totals(runs: Sequence[Run]) -> list[dict[str, str]]:
    """A column for each run, all with the same rows."""
    sources = sources_with_hits(run.summary for run in runs)
    return [_totals(run, sources) for run in runs]


def _totals(run: Run, sources: list[str]) -> dict[str, str]:
    summary, has_targets = run.summary, run.targets != Targets()
    by_source = summary.cached_ratio_by_source or {}
    limits = (("TTFT", run.targets.ttft_ms), ("ITL", run.targets.itl_ms))
    return {
        "Completed": f"{summary.completed:,}",
        "Errors": f"{summary.errors:,}",
        "Duration, s": number(summary.duration_s),
        "Requests/s": number(summary.requests_per_s),
        "Prompt tokens/s": number(summary.prompt_tokens_per_s),
        "Output tokens/s": number(summary.output_tokens_per_s),
        "Cached, of prompt tokens": _share(summary.cached_token_ratio),
        **{f"Cached, from {source}": _share(by_source.get(source)) for source in sources},
        "Cached, of reusable tokens": _share(summary.reusable_cached_ratio),
        "Targets": ", ".join(f"{name} {ms:g} ms" for name, ms in limits if ms) or "none",
        "Within targets": _share(summary.good_ratio if has_targets else None),
        "Goodput, requests/s": number(summary.goodput_per_s if has_targets else None),
    }


def remarks(run: Run) -> list[str]:
    """Its warnings, and its commonest errors."""
    errors = Counter(request.error for request in run.requests if request.error is not None)
    lines = [f"{count} failed: {message}" for message, count in errors.most_common(_ERRORS_SHOWN)]
    if others := sum(count for _, count in errors.most_common()[_ERRORS_SHOWN:]):
        lines.append(f"{others} more failed with other messages.")
    return run.warnings + lines


def with_distinct_labels(runs: Sequence[Run]) -> list[Run]:
    uses = Counter(run.label for run in runs)
    return [run if uses[run.label] == 1 else replace(run, label=f"{run.label} #{i}") for i, run in enumerate(runs, 1)]


def _share(ratio: float | None) -> str:
    return _UNKNOWN if ratio is None else f"{ratio:.1%}"
