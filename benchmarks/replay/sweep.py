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

from kvrelay.benchmarks.records.results import SOURCES, Summary, Targets, summarize
from kvrelay.benchmarks.records.traces import TraceRequest
from kvrelay.benchmarks.replay.controller import Change
from kvrelay.benchmarks.replay.run import replay
from kvrelay.benchmarks.replay.timing import Hardware, Timing
from kvrelay.core.config import ServeConfig
from kvrelay.core.config_checks import check_planner
from kvrelay.core.errors import StartupError
from kvrelay.deploy.autoscaling.resizing import Sizes

_MAX_PROCESSES = 8  # Each holds a whole virtual cluster in memory.


@dataclass(frozen=True, slots=True)
class Outcome:
    prefill: int
    decode: int
    summary: Summary
    remote_prefills: int
    preemptions: int
    failures: dict[str, int]  # Counts by cause.
    devices: int  # At the start, like `prefill` and `decode`.
    device_seconds: float
    planner: bool
    changes: list[Change]

    def as_json(self, *, with_devices: bool = False) -> dict[str, Any]:
        """Flat: a distribution such as `ttft_ms` becomes `ttft_mean_ms`, `ttft_p99_ms` and so on."""
        flat: dict[str, Any] = msgspec.to_builtins(self)
        for name in () if with_devices else ("devices", "device_seconds", "planner", "changes"):
            del flat[name]
        for name, value in flat.pop("summary").items():
            if name.endswith("_ms"):
                statistics = ("mean", "p50", "p90", "p99", "max")
                flat |= {f"{name.removesuffix('_ms')}_{key}_ms": value and value[key] for key in statistics}
            elif name == "cached_ratio_by_source":
                flat |= {f"cached_{source}_ratio": value and value[source] for source in SOURCES}
            else:
                flat[name] = value
        return flat


def evaluate(
    trace: Sequence[TraceRequest], timing: Timing | Hardware, targets: Targets, config: ServeConfig
) -> Outcome:
    replayed = replay(trace, config, timing)
    failures = Counter(result.error for result in replayed.results if result.error)
    summary = summarize(replayed.results, targets)
    return Outcome(
        config.prefill,
        config.decode,
        summary,
        replayed.remote_prefills,
        replayed.preemptions,
        dict(failures),
        config.count_devices(config.prefill, config.decode),
        replayed.device_seconds,
        config.planner,
        replayed.changes,
    )


def contenders(config: ServeConfig, devices: int | None = None) -> list[ServeConfig]:
    """Aggregated serving and every split that has no room for another worker, and then the planner if it is on.

    With no `devices`, it splits those of `config`, and the planner starts from that split. Otherwise the planner
    starts from the most even one.
    """
    total = devices or config.count_devices(config.prefill, config.decode)
    splits = []
    for prefill in range(total):
        decode, left = divmod(total - config.count_devices(prefill, 0), config.devices_of("decode"))
        if decode > 0 and (left < config.devices_of("prefill") or not prefill):
            splits.append(Sizes(prefill, decode))
    if not splits:
        needed = config.devices_of("decode")
        raise StartupError(f"--sweep {total} is less than the {needed} devices of a decode worker.")
    configs = [config.model_copy(update=split._asdict() | {"planner": False}) for split in splits]
    if config.planner:
        if devices:
            config = config.model_copy(update=_halfway(config, splits)._asdict())
        check_planner(config)
        configs.append(config)
    return configs


def _halfway(config: ServeConfig, splits: list[Sizes]) -> Sizes:
    def merit(split: Sizes) -> tuple[bool, int, int]:
        allowed = split.prefill >= config.min_prefill and split.decode >= config.min_decode
        return allowed, config.count_devices(*split), -abs(config.count_devices(split.prefill, -split.decode))

    return max(splits, key=merit)


def sweep(
    trace: Sequence[TraceRequest], timing: Timing | Hardware, targets: Targets, config: ServeConfig, devices: int | None
) -> Iterator[Outcome]:
    """Yields the outcome of each of the `contenders` as it is done."""
    splits = contenders(config, devices)
    processes = min(len(splits), os.cpu_count() or 1, _MAX_PROCESSES)
    ignore_sigint = signal.SIGINT, signal.SIG_IGN  # Ctrl-C is for the parent, which then ends them.
    with multiprocessing.get_context("spawn").Pool(processes, signal.signal, ignore_sigint, maxtasksperchild=1) as pool:
        yield from pool.imap_unordered(partial(evaluate, trace, timing, targets), splits)


def ranked(outcomes: Sequence[Outcome]) -> list[Outcome]:
    """Best first. Among equals, the one whose requests end sooner."""

    def merit(outcome: Outcome) -> tuple[float, float, bool, int]:
        goodput, latency = outcome.summary.goodput_per_s, outcome.summary.latency_ms
        return -goodput, latency.mean if latency else 0, outcome.planner, outcome.prefill

    return sorted(outcomes, key=merit)
