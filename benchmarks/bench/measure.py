"""Runs one load test, and warns of whatever would make its figures mislead."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime

from kvrelay.benchmarks.bench.load_generator import LoadGenerator
from kvrelay.benchmarks.bench.runs import GeneratorLoad, Run
from kvrelay.benchmarks.bench.server_probe import Dialect, probe
from kvrelay.benchmarks.bench.settings import BenchSettings
from kvrelay.benchmarks.bench.workloads import Conversation
from kvrelay.benchmarks.harness.client.endpoint import Endpoint, allow_many_sockets
from kvrelay.benchmarks.records.results import percentile, summarize

_TICK_S = 0.01
_LAG_LIMIT_MS = 10
_CPU_LIMIT = 0.9


async def measure(
    settings: BenchSettings,
    conversations: list[Conversation],
    on_tick: Callable[[LoadGenerator], None] = lambda _: None,
    stop: asyncio.Event | None = None,
) -> Run:
    """Once `stop` is set, the open requests are dropped, and the run holds those that had ended."""
    allow_many_sockets()
    async with Endpoint(settings) as endpoint:
        dialect, writer = await probe(endpoint, settings)
        generator = LoadGenerator(settings, endpoint, dialect, writer)
        started = datetime.now(UTC).isoformat(timespec="seconds")
        sending = asyncio.create_task(generator.run(conversations))
        try:
            load = await _watch(lambda: sending.done() or bool(stop and stop.is_set()), lambda: on_tick(generator))
        finally:
            sending.cancel()
            with suppress(asyncio.CancelledError):
                await sending
    results = sorted(generator.results, key=lambda result: result.scheduled_ms)
    warnings = _warnings(generator, dialect, load)
    if sending.cancelled():
        warnings.insert(0, "The run was interrupted. Open requests are left out, which flatters the latencies.")
    summary = summarize(results, settings.targets)
    label = settings.label or settings.workload
    return Run(label, started, dialect.model, settings.in_effect(), settings.targets, summary, load, warnings, results)


async def _watch(is_over: Callable[[], bool], on_tick: Callable[[], None]) -> GeneratorLoad:
    """A timer that fires late means that sends and arrival times were late by as much."""
    started, cpu_before = time.perf_counter(), time.process_time()
    lags: list[float] = []
    while not (lags and is_over()):
        due = time.perf_counter() + _TICK_S
        on_tick()
        await asyncio.sleep(max(0.0, due - time.perf_counter()))
        late = max(0.0, time.perf_counter() - due)
        # A stall also delays the ticks that would have fallen in it.
        lags += [1000 * (late - missed * _TICK_S) for missed in range(int(late / _TICK_S) + 1)]
    cpu_share = (time.process_time() - cpu_before) / (time.perf_counter() - started)
    return GeneratorLoad(round(cpu_share, 3), round(percentile(lags, 0.99), 3))


def _warnings(generator: LoadGenerator, dialect: Dialect, load: GeneratorLoad) -> list[str]:
    warnings = []
    if load.lag_p99_ms > _LAG_LIMIT_MS or load.cpu_share > _CPU_LIMIT:
        warnings.append(
            f"The load generator fell behind (by {load.lag_p99_ms:.0f} ms at p99, using {load.cpu_share:.0%} of a "
            "core), and that is in the latencies. Give it a core of its own, or split the load among several."
        )
    if generator.short_replies:
        cause = "though ignore_eos was sent" if dialect.ignore_eos else "as the server refuses ignore_eos"
        warnings.append(f"{generator.short_replies} replies were shorter than asked, {cause}.")
    if generator.replies_without_usage:
        warnings.append(f"{generator.replies_without_usage} replies had no usage, so their token counts are estimates.")
    if generator.unsent:
        warnings.append(f"{generator.unsent} turns were not sent, because an earlier turn had failed.")
    return warnings
