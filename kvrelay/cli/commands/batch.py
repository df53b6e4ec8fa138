"""`kvrelay batch`: the order of its stages, its signals and its exit status."""

import asyncio
import signal
from contextlib import closing
from pathlib import Path
from typing import NoReturn

import uvloop

from kvrelay.cli.batch.input_file import InputFile
from kvrelay.cli.batch.job import Job
from kvrelay.cli.batch.output_file import OutputFile
from kvrelay.cli.batch.progress import REDRAW_S, Display, Report
from kvrelay.cli.flags.batch_settings import BatchSettings
from kvrelay.core.errors import StartupError

_SOME_FAILED = 3  # 1 is any error that ends a command, and 2 a wrong use of it.
_INTERRUPTED = 130
_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_RESUME = "The same command resumes the run."


def run_batch(settings: BatchSettings, source_path: Path, output_path: Path) -> int:
    """Returns the exit status."""
    with (
        closing(InputFile(source_path, settings.model)) as source,
        closing(OutputFile(output_path, source)) as output,
        closing(Display()) as display,
    ):
        job, report = _prepare(settings, source, output, display)
        try:
            is_finished = uvloop.run(_run(job, report, display))
            output.sync()
        except StartupError as error:
            if not output.totals.done:
                raise
            _print_summary(report, display)
            raise StartupError(f"{error} {_RESUME}") from None
        _print_summary(report, display)
        if not is_finished:
            display.say(f"Interrupted. {_RESUME}")
            return _INTERRUPTED
        return _SOME_FAILED if output.totals.failed else 0


def _prepare(settings: BatchSettings, source: InputFile, output: OutputFile, display: Display) -> tuple[Job, Report]:
    lines = source.scan(lambda share: display.show(share, f"Reading {source.path}: {share:.0%}"))
    count = len(lines)
    output.resume(lines, settings.retry_failed, lambda it: display.show(it, f"Reading {output.path}: {it:.0%}"))
    if not count:
        display.say(f"warning: {source.path} has no lines.")
    elif output.totals.done:
        display.say(f"{output.path} has results for {output.totals.done:,} of {count:,} lines already.")
    job = Job(settings, source, output, lines.values())
    return job, Report(job, output.totals, count)


async def _run(job: Job, report: Report, display: Display) -> bool:
    """False if a signal stopped it."""

    async def show_progress() -> NoReturn:
        while True:
            display.show(report.share, report.state())
            await asyncio.sleep(REDRAW_S)

    loop = asyncio.get_running_loop()
    work, progress = loop.create_task(job.run()), loop.create_task(show_progress())
    for number in _SIGNALS:
        loop.add_signal_handler(number, work.cancel)
    try:
        await asyncio.wait([work])
    finally:
        progress.cancel()
        for number in _SIGNALS:
            loop.remove_signal_handler(number)
    if not work.cancelled():
        work.result()
    return not work.cancelled()


def _print_summary(report: Report, display: Display) -> None:
    display.close()
    print("\n".join(report.summary()), flush=True)
