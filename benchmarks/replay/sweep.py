"""One replay's figures, and the ranking of every split of a number of devices."""

import multiprocessing
import os
import signal
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import msgspec

from kvrelay.benchmarks.replay.run import replay
from kvrelay.benchmarks.replay.timing import Timing
from kvrelay.benchmarks.results import Summary, Targets, summarize
from kvrelay.benchmarks.traces import TraceRequest
from kvrelay.core.config import ServeConfig

_MAX_PROCESSES = 8  # Each holds a whole cluster's books.


@dataclass(frozen=True, slots=True)
class Outcome:
    prefill: int
    decode: int
    summary: Summary
    remote_prefills: int
    preemptions: int
    failures: dict[str, int]  # Counts by cause.

    def as_json(self) -> dict[str, Any]:
        """Flat: a distribution such as `ttft_ms` becomes `ttft_mean_ms`, `ttft_p99_ms` and so on."""
        flat: dict[str, Any] = msgspec.to_builtins(self)
        for name, value in flat.pop("summary").items():
            if name.endswith("_ms"):
                statistics = ("mean", "p50", "p90", "p99", "max")
                flat |= {f"{name.removesuffix('_ms')}_{key}_ms": value and value[key] for key in statistics}
            else:
                flat[name] = value
        return flat


def evaluate(trace: Sequence[TraceRequest], timing: Timing, targets: Targets, config: ServeConfig) -> Outcome:
    replayed = replay(trace, config, timing)
    failures = Counter(result.error for result in replayed.results if result.error)
    summary = summarize(replayed.results, targets)
    return Outcome(
        config.prefill, config.decode, summary, replayed.remote_prefills, replayed.preemptions, dict(failures)
    )


def sweep(
    trace: Sequence[TraceRequest], timing: Timing, targets: Targets, config: ServeConfig, devices: int
) -> Iterator[Outcome]:
    """Yields each split's outcome as it is done, aggregated included."""
    splits = [config.model_copy(update={"prefill": count, "decode": devices - count}) for count in range(devices)]
    processes = min(len(splits), os.cpu_count() or 1, _MAX_PROCESSES)
    deaf = signal.SIGINT, signal.SIG_IGN  # Ctrl-C is for the parent, which then ends them.
    with multiprocessing.get_context("spawn").Pool(processes, signal.signal, deaf, maxtasksperchild=1) as pool:
        yield from pool.imap_unordered(partial(evaluate, trace, timing, targets), splits)


def ranked(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Best first. Among equals, the one whose requests end sooner."""

    def merit(outcome: Outcome) -> tuple[float, float, int]:
        summary = outcome.summary
        return -summary.goodput_per_s, summary.latency_ms.mean if summary.latency_ms else 0, outcome.prefill

    return sorted(outcomes, key=merit)
