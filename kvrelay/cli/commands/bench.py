"""`kvrelay bench`: progress, tables and files."""

import asyncio
import gc
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import uvloop
from rich import box
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table

from kvrelay.benchmarks.bench import tables
from kvrelay.benchmarks.bench.html_report import render_report
from kvrelay.benchmarks.bench.load_generator import LoadGenerator
from kvrelay.benchmarks.bench.measure import measure
from kvrelay.benchmarks.bench.runs import Run, encode_run, read_run
from kvrelay.benchmarks.bench.settings import BenchSettings
from kvrelay.benchmarks.bench.workloads import Conversation, make_conversations
from kvrelay.benchmarks.harness.client.stream import ReplyError
from kvrelay.cli.terminal.results import check_outputs, plain_console, write_output
from kvrelay.cli.terminal.safe_text import one_line
from kvrelay.core.errors import StartupError

_REDRAW_S = 0.25
_LOG_LINE_S = 5


class _Progress:
    """A bar on a terminal, and elsewhere a line now and then."""

    def __init__(self, total: int) -> None:
        self._console = plain_console(stderr=True)
        self._total = total
        columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"), TimeElapsedColumn()
        self._bar = Progress(*columns, console=self._console, auto_refresh=False, transient=True)
        self._task = self._bar.add_task("", total=total)
        self._next_at = self._counted = self._failed = 0

    def show(self, generator: LoadGenerator) -> None:
        period = int(time.monotonic() / (_REDRAW_S if self._console.is_terminal else _LOG_LINE_S))
        if period < self._next_at:
            return
        self._failed += sum(result.error is not None for result in generator.results[self._counted :])
        self._next_at, self._counted = period + 1, len(generator.results)
        done, state = self._counted + generator.unsent, f"{generator.in_flight} open, {self._failed} failed"
        if self._console.is_terminal:
            self._bar.start()
            self._bar.update(self._task, completed=done, description=state, refresh=True)
        else:
            self._console.print(f"{done}/{self._total} requests, {state}")

    def stop(self) -> None:
        if self._console.is_terminal:
            self._bar.stop()


def run_bench(settings: BenchSettings, save: Path | None, html: Path | None, as_json: bool) -> int:
    """Returns the exit status."""
    check_outputs([save, html], [settings.trace])
    conversations = make_conversations(settings)
    gc.freeze()  # A full garbage collection over the modules and the conversations would stall the generator.
    try:
        run, interrupted = uvloop.run(_measure(settings, conversations))
    except ReplyError as error:
        raise StartupError(str(error)) from None
    finally:
        gc.unfreeze()
    # Files come first, as a closed pipe ends the command. The table is printed even if the disk is full.
    try:
        if save:
            write_output(save, encode_run(run))
        if html:
            write_output(html, render_report([run]).encode())
    finally:
        if as_json:
            sys.stdout.buffer.write(encode_run(run))
        else:
            _print_tables([run])
        _print_remarks([run])
    return 130 if interrupted else 0 if run.summary.completed else 1


def compare_runs(paths: list[Path], html: Path | None) -> None:
    check_outputs([html], paths)
    runs = tables.with_distinct_labels([read_run(path) for path in paths])
    if html:
        write_output(html, render_report(runs).encode())
    _print_tables(runs)
    _print_remarks(runs)


async def _measure(settings: BenchSettings, conversations: list[Conversation]) -> tuple[Run, bool]:
    progress = _Progress(sum(len(conversation.turns) for conversation in conversations))
    stop, loop, signals = asyncio.Event(), asyncio.get_running_loop(), [signal.SIGINT, signal.SIGTERM]

    def on_tick(generator: LoadGenerator) -> None:
        # Until the first tick there is nothing to keep, and a signal ends the command at once.
        while signals:
            loop.add_signal_handler(signals.pop(), stop.set)
        progress.show(generator)

    try:
        return await measure(settings, conversations, on_tick, stop), stop.is_set()
    finally:
        progress.stop()
        for number in (signal.SIGINT, signal.SIGTERM):
            loop.remove_signal_handler(number)


def _print_tables(runs: Sequence[Run]) -> None:
    def table(names: Sequence[str], numbers: Sequence[str]) -> Table:
        left = (Column(name, overflow="fold") for name in names)
        right = (Column(name, justify="right", overflow="fold") for name in numbers)
        return Table(*left, *right, box=box.SIMPLE_HEAD)

    labels, several = [one_line(run.label) for run in runs], len(runs) > 1
    totals, columns = table([""], labels), tables.totals(runs)
    for title in columns[0]:
        totals.add_row(title, *(column[title] for column in columns))
    latency = table(["Latency, ms", *[""] * several], tables.STATISTICS)
    for field, title in tables.LATENCIES.items():
        for index, run in enumerate(runs):
            latency.add_row("" if index else title, *[labels[index]] * several, *tables.latencies(run, field))
    plain_console(stderr=False).print(totals, latency)


def _print_remarks(runs: Sequence[Run]) -> None:
    for run in runs:
        for remark in tables.remarks(run):
            print(one_line(f"warning: {f'{run.label}: ' * (len(runs) > 1)}{remark}"), file=sys.stderr)
