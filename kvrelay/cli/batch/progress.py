"""What `kvrelay batch` shows while it runs, and when it ends."""

import time
from dataclasses import replace
from datetime import timedelta

from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from kvrelay.cli.batch.job import Job
from kvrelay.cli.batch.results import Totals
from kvrelay.cli.terminal.results import plain_console
from kvrelay.cli.terminal.safe_text import one_line

REDRAW_S = 0.25
_LOG_LINE_S = 5
_BAR_WIDTH = 60
_MAX_CAUSES = 5


class Display:
    """On standard error: a bar on a terminal, and elsewhere a line now and then."""

    def __init__(self) -> None:
        self._console = plain_console(stderr=True)
        self._live = Live(console=self._console, auto_refresh=False, transient=True, redirect_stdout=False)
        self._period_s = REDRAW_S if self._console.is_terminal else _LOG_LINE_S
        self._shown_at = time.monotonic()

    def say(self, words: str) -> None:
        self._console.print(one_line(words), soft_wrap=True)

    def show(self, share: float, words: str) -> None:
        if (now := time.monotonic()) - self._shown_at < self._period_s:
            return
        self._shown_at = now
        if self._console.is_terminal:
            self._live.start()
            self._live.update(Group(Text(one_line(words)), ProgressBar(1, share, _BAR_WIDTH)), refresh=True)
        else:
            self.say(words)

    def close(self) -> None:
        if self._console.is_terminal:
            self._live.stop()


class Report:
    """Words for a job's state. Counts are of the whole output file, and rates of this run."""

    def __init__(self, job: Job, totals: Totals, lines: int) -> None:
        self._job, self._totals, self._lines = job, totals, lines
        self._before = replace(totals)
        self._began_at = time.monotonic()

    @property
    def share(self) -> float:
        return self._totals.done / max(1, self._lines)

    def state(self) -> str:
        job, totals, elapsed_s = self._job, self._totals, self._elapsed_s()
        counts = f"{totals.done:,}/{self._lines:,} lines, {totals.failed:,} failed"
        if job.server.problem:
            return f"{counts}. Waiting for the server. {job.server.problem}"
        rate = (totals.output_tokens - self._before.output_tokens) / elapsed_s
        words = f"{counts}, {job.slots.open - job.slots.refused:,} open, {rate:,.0f} output tokens/s"
        if replies := totals.succeeded - self._before.succeeded:
            words += f", {timedelta(seconds=round((self._lines - totals.done) * elapsed_s / replies))} left"
        return f"{words}. Slowed by {job.last_refusal}" if job.slots.refused else words

    def summary(self) -> list[str]:
        job, totals, before, elapsed_s = self._job, self._totals, self._before, self._elapsed_s()
        left = f", {self._lines - totals.done:,} left" * (totals.done < self._lines)
        cached = totals.cached_tokens / max(1, totals.prompt_tokens)
        rows = [
            ("Lines", f"{totals.succeeded:,} succeeded, {totals.failed:,} failed{left}"),
            ("Tokens", f"{totals.prompt_tokens:,} prompt ({cached:.0%} cached), {totals.output_tokens:,} output"),
        ]
        if done := totals.done - before.done:
            rate = (totals.output_tokens - before.output_tokens) / elapsed_s
            rows.append(("This run", f"{done:,} in {elapsed_s:,.1f} s, {rate:,.0f} output tokens/s"))
        if job.retries or job.refusals:
            rows.append(("Retries", f"{job.retries:,} after a fault, {job.refusals:,} after a 429"))
        commonest = sorted(totals.causes.items(), key=lambda item: -item[1].count)[:_MAX_CAUSES]
        rows += [("Failed", f"{cause.count:,} with {code}. {cause.example}") for code, cause in commonest]
        if rest := totals.failed - sum(cause.count for _, cause in commonest):
            rows.append(("Failed", f"{rest:,} with other codes"))
        return [f"{title:<10}{one_line(words)}" for title, words in rows]

    def _elapsed_s(self) -> float:
        return max(1e-6, time.monotonic() - self._began_at)
