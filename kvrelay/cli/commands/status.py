"""`kvrelay status`: the status page, in a terminal."""

import asyncio
import json
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from threading import Timer

import msgspec
from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from kvrelay.benchmarks.harness.client.endpoint import Endpoint
from kvrelay.benchmarks.harness.client.stream import ReplyError
from kvrelay.cli.flags.status_settings import StatusSettings
from kvrelay.cli.terminal.results import plain_console
from kvrelay.cli.terminal.safe_text import one_line
from kvrelay.core.errors import StartupError
from kvrelay.frontend.monitoring.reply_models import (
    STAGES,
    Copies,
    FrontendCard,
    Latency,
    RankCard,
    RecentRequest,
    StatusView,
    WorkerCard,
)

_NUM_RECENT = 8
_PLOT_WIDTH = 30
_STALE_S = 3.0  # /status itself may wait twice for a silent frontend, a second each time.
_VERDICT_STYLES = {"ready": "bold green", "degraded": "bold yellow"}
_STATE_STYLES = {"ready": "green", "starting": "cyan", "draining": "yellow", "lost": "bold red"}


def run_status(settings: StatusSettings, as_json: bool) -> int:
    """Returns the exit status."""
    console = plain_console(stderr=False)
    if settings.watch:
        if as_json or not console.is_terminal:
            raise StartupError("--watch needs a terminal, and cannot go with --json.")
        _watch(settings, console)
        return 0
    status = _fetch(settings)
    if as_json:
        print(json.dumps(msgspec.to_builtins(status)))
    else:
        console.print(_screen(status))
    return 1 if status.problem else 0


def _watch(settings: StatusSettings, console: Console) -> None:
    """Fails only if the first request does. Later failures are shown on the screen."""
    with suppress(KeyboardInterrupt), Live(_screen(_fetch(settings)), console=console, auto_refresh=False) as live:
        while True:
            time.sleep(1)
            # A frozen server must not keep its last verdict on the screen for the whole timeout.
            late = Timer(_STALE_S, live.update, [_text("The server does not answer.", "bold red")], {"refresh": True})
            late.start()
            try:
                screen = _screen(_fetch(settings))
            except StartupError as error:
                screen = _text(str(error), "bold red")
            finally:
                late.cancel()
            live.update(screen, refresh=True)


def _fetch(settings: StatusSettings) -> StatusView:
    async def read() -> StatusView:
        async with Endpoint(settings) as endpoint:
            status: StatusView = await endpoint.fetch("../status", into=StatusView)
            return status

    try:
        return asyncio.run(read())
    except ReplyError as error:
        if error.status not in (404, 405):
            raise StartupError(str(error)) from None
    except (ValueError, RecursionError):
        pass
    raise StartupError(f"The server at {settings.url} gives no status that this kvrelay can read. Check --url.")


def _screen(status: StatusView) -> RenderableType:
    recent = ("", _recent(status.recent[:_NUM_RECENT])) if status.recent else ()
    workers = _workers(status.cluster.workers)
    cache = (_cache(status), "") if len(status.cluster.cache.sources) > 1 else ()
    return Group(*_headlines(status), "", _traffic(status), "", workers, "", *cache, *_others(status), *recent)


def _headlines(status: StatusView) -> Iterator[Text]:
    cluster = status.cluster
    verdict = _text(status.verdict.replace("_", " "), _VERDICT_STYLES.get(status.verdict, "bold red"))
    load = f"{status.open_requests:,} open request(s), {status.queued_requests:,} queued"
    yield Text.assemble(_text(cluster.model, "bold"), "  ", verdict, "  ", load)
    if status.problem:
        yield _text(f"NOT READY: {status.problem}", "bold white on red")
    if cluster.warning and cluster.warning != status.problem:
        yield _text(f"WARNING: {cluster.warning}", "bold black on yellow")
    if cluster.change:
        yield _text(cluster.change, "cyan")
    if status.outage:
        yield _text(status.outage, "yellow")
    members: list[WorkerCard | FrontendCard] = [*cluster.workers, *cluster.frontends]
    yield from (_text(f"{it.id}: {it.problem}", "red") for it in members if it.problem)
    yield from (_text(f"{it.id}: {it.progress}", "cyan") for it in cluster.workers if it.progress)
    if status.silent_frontends:
        yield _text(f"No answer from {', '.join(status.silent_frontends)}, whose requests are left out.", "yellow")


def _traffic(status: StatusView) -> Table:
    minute, history = status.last_minute, status.history
    table = _table("Last minute", "", f"Last {len(history) * status.history_step_s} s")
    ended = ", ".join(f"{count:,} {outcome}" for outcome, count in minute.outcomes.items())
    cached = "" if minute.cached_share is None else f", {minute.cached_share:.0%} cached"
    rows = {
        "Output": (f"{minute.output_tokens_per_s:,.1f} tokens/s", [it.output_tokens_per_s for it in history]),
        "Prompts": (f"{minute.prompt_tokens_per_s:,.1f} tokens/s{cached}", [it.prompt_tokens_per_s for it in history]),
        "Requests": (ended or "none", [it.requests_per_s for it in history]),
        "First token": (_spread(minute.first_token), [_median(it.first_token) for it in history]),
        "Between tokens": (_spread(minute.inter_token), [_median(it.inter_token) for it in history]),
    }
    for name, (figure, values) in rows.items():
        table.add_row(name, figure, Text(_plot(values), "cyan"))
    if minute.hand_overs or minute.queue_moves:
        moves = f"{minute.hand_overs:,} hand-over(s), {minute.queue_moves:,} from queues"
        table.add_row("Moves", moves, Text(_plot([it.hand_overs + it.queue_moves for it in history]), "cyan"))
    return table


def _workers(workers: Sequence[WorkerCard]) -> Table:
    table = _table("Worker", "Role", "State", "Where", ">Run", ">Wait", "KV pinned, cached", ">Restarts")
    for worker in sorted(workers, key=lambda it: it.role != "prefill"):
        serves = worker.state in ("ready", "draining")
        table.add_row(
            _text(worker.id),
            worker.role + (f" -> {worker.next_role}" if worker.next_role else ""),
            Text(worker.state, _STATE_STYLES[worker.state]),
            _text(f"{worker.node} {worker.device}" + (f" x{worker.devices}" if worker.devices > 1 else "")),
            *_load(worker, serves),
            str(worker.restarts),
        )
        for rank in worker.data_parallel_ranks if serves else ():
            table.add_row(_text(rank.id, "dim"), "", "", "", *_load(rank, serves), "")
    return table


def _load(card: WorkerCard | RankCard, serves: bool) -> tuple[str, str, str]:
    if not (serves and (blocks := card.kv_blocks).total > 0):
        return "-", "-", "-"
    use = f"{blocks.pinned / blocks.total:4.0%} {blocks.cached / blocks.total:4.0%} of {blocks.total:,}"
    return str(card.running), str(card.waiting), use


def _cache(status: StatusView) -> Table:
    cache, shares = status.cluster.cache, status.last_minute.cached_share_by_source
    table = _table("Cache", ">Hits", "Filled", "Loads", "Stores") if cache.tiers else _table("Cache", ">Hits", "Loads")
    for source in cache.sources:
        cells = []
        if tier := cache.tiers.get(source):
            filled = f"{tier.used_blocks / tier.total_blocks:4.0%} of {_size(tier.total_bytes)}"
            cells = [filled, _copies(tier.loads), _copies(tier.stores)]
        elif source == "peer" and cache.pulls:
            cells = [*[""] * bool(cache.tiers), _copies(cache.pulls)]
        table.add_row(source, f"{shares[source]:.0%}" if shares else "-", *cells)
    return table


def _copies(copies: Copies) -> str:
    speed = "" if copies.bytes_per_s is None else f" at {_size(copies.bytes_per_s)}/s"
    return f"{copies.done:,}{speed}" + (f", {copies.failed:,} failed" if copies.failed else "")


def _others(status: StatusView) -> Iterator[Text]:
    yield _text("Frontends: " + ", ".join(f"{it.id} {it.state} on {it.node}" for it in status.cluster.frontends))
    for link in status.cluster.links:
        line = f"Link: {link.source} -> {link.target}, {link.gb_per_s:,.2f} GB/s by {link.transport}"
        yield _text(f"{line}. SLOW: {link.problem}", "bold red") if link.problem else _text(line)


def _recent(requests: Sequence[RecentRequest]) -> Table:
    table = _table(">Ago", "Outcome", "Path", ">In", ">Out", *(f">{stage.title()}" for stage in STAGES))
    for request in requests:
        table.add_row(
            f"{request.age_s:,.0f} s",
            Text(request.outcome, "" if request.outcome == "ok" else "yellow"),
            _text(" -> ".join(filter(None, (request.prefill_worker, request.decode_worker)))),
            f"{request.prompt_tokens:,}",
            f"{request.output_tokens:,}",
            *map(_duration, request.stage_ms),
        )
    return table


def _table(*headings: str) -> Table:
    """A heading that begins with > is of a column of numbers."""
    table = Table(box=None, padding=(0, 1), pad_edge=False, header_style="bold")
    for heading in headings:
        table.add_column(heading.lstrip(">"), justify="right" if heading[:1] == ">" else "left", overflow="fold")
    return table


def _text(words: str, style: str = "") -> Text:
    return Text(one_line(words), style)


def _plot(values: Sequence[float]) -> str:
    size = max(1, -(-len(values) // _PLOT_WIDTH))
    peaks = [max(values[start : start + size]) for start in range(0, len(values), size)]
    return "".join("▁▂▃▄▅▆▇█"[round(7 * peak / max(peaks))] if peak > 0 else " " for peak in peaks)


def _median(latency: Latency | None) -> float:
    return latency.p50_ms if latency else 0.0


def _spread(latency: Latency | None) -> str:
    return f"p50 {_duration(latency.p50_ms)}, p99 {_duration(latency.p99_ms)}" if latency else "-"


def _size(num_bytes: int) -> str:
    power = sum(num_bytes >= 999.5 * 1000**smaller for smaller in range(4))
    return f"{num_bytes / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _duration(ms: float) -> str:
    return f"{ms / 1000:,.1f} s" if ms >= 1000 else f"{ms:.0f} ms" if ms >= 10 else f"{ms:.1f} ms"
