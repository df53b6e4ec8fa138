"""The status page, for a terminal."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from kvrelay.cli.terminal.cells import duration, plain_table, safe_line
from kvrelay.frontend.monitoring.reply_models import (
    STAGES,
    ClusterView,
    Copies,
    DraftCounts,
    FrontendCard,
    Jobs,
    Latency,
    RankCard,
    RequestRecord,
    SpeculationCard,
    StatusView,
    TenantCard,
    WorkerCard,
)

_NUM_RECENT = 8
_PLOT_WIDTH = 30
_VERDICT_STYLES = {"ready": "bold green", "degraded": "bold yellow"}
_STATE_STYLES = {"ready": "green", "starting": "cyan", "draining": "yellow", "lost": "bold red"}


def status_screen(status: StatusView) -> RenderableType:
    recent = ("", _recent(status.recent[:_NUM_RECENT])) if status.recent else ()
    workers = _workers(status.cluster.workers)
    cache = (_cache(status), "") if len(status.cluster.cache.sources) > 1 else ()
    tenants = (_tenants(status.tenants), "") if status.tenants else ()
    drafts = (_drafts(status), "") if status.cluster.speculation.drafts else ()
    adapters = (_adapters(status.cluster), "") if status.cluster.adapters else ()
    middle: tuple[RenderableType, ...] = (_traffic(status), "", *tenants, workers, "", *cache, *drafts, *adapters)
    return Group(*_headlines(status), "", *middle, *_others(status), *recent)


def _headlines(status: StatusView) -> Iterator[Text]:
    cluster = status.cluster
    verdict = safe_line(status.verdict.replace("_", " "), _VERDICT_STYLES.get(status.verdict, "bold red"))
    load = f"{status.open_requests:,} open request(s), {status.queued_requests:,} queued"
    yield Text.assemble(safe_line(cluster.model, "bold"), "  ", verdict, "  ", load)
    if status.problem:
        yield safe_line(f"NOT READY: {status.problem}", "bold white on red")
    if cluster.warning and cluster.warning != status.problem:
        yield safe_line(f"WARNING: {cluster.warning}", "bold black on yellow")
    for reason in status.refused_files:
        yield safe_line(f"REFUSED: {reason} The last good one stays.", "bold black on yellow")
    if cluster.change:
        yield safe_line(cluster.change, "cyan")
    if status.outage:
        yield safe_line(status.outage, "yellow")
    members: list[WorkerCard | FrontendCard] = [*cluster.workers, *cluster.frontends]
    yield from (safe_line(f"{it.id}: {it.problem}", "red") for it in members if it.problem)
    yield from (safe_line(f"{it.id}: {it.progress}", "cyan") for it in cluster.workers if it.progress)
    if status.silent_frontends:
        yield safe_line(f"No answer from {', '.join(status.silent_frontends)}, whose requests are left out.", "yellow")


def _traffic(status: StatusView) -> Table:
    minute, history = status.last_minute, status.history
    table = plain_table("Last minute", "", f"Last {len(history) * status.history_step_s} s")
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


def _tenants(tenants: Sequence[TenantCard]) -> Table:
    table = plain_table("Tenant", "Class", ">Open", "Last minute", ">In/s", ">Cached", ">Out/s", "First token")
    for tenant in tenants:
        minute = tenant.last_minute
        table.add_row(
            safe_line(tenant.name),
            safe_line(f"{tenant.priority} x{tenant.weight:g}" if tenant.priority else "removed"),
            f"{tenant.open_requests:,}",
            ", ".join(f"{count:,} {outcome}" for outcome, count in minute.outcomes.items()) or "-",
            f"{minute.prompt_tokens_per_s:,.1f}",
            "-" if minute.cached_share is None else f"{minute.cached_share:.0%}",
            f"{minute.output_tokens_per_s:,.1f}",
            _spread(minute.first_token),
        )
    return table


def _workers(workers: Sequence[WorkerCard]) -> Table:
    table = plain_table("Worker", "Role", "State", "Where", ">Run", ">Wait", "KV pinned, cached", ">Restarts")
    for worker in sorted(workers, key=lambda it: it.role != "prefill"):
        serves = worker.state in ("ready", "draining")
        table.add_row(
            safe_line(worker.id),
            worker.role + (f" -> {worker.next_role}" if worker.next_role else ""),
            Text(worker.state, _STATE_STYLES[worker.state]),
            safe_line(f"{worker.node} {worker.device}" + (f" x{worker.devices}" if worker.devices > 1 else "")),
            *_load(worker, serves),
            str(worker.restarts),
        )
        for rank in worker.data_parallel_ranks if serves else ():
            table.add_row(safe_line(rank.id, "dim"), "", "", "", *_load(rank, serves), "")
    return table


def _load(card: WorkerCard | RankCard, serves: bool) -> tuple[str, str, str]:
    if not (serves and (blocks := card.kv_blocks).total > 0):
        return "-", "-", "-"
    use = f"{blocks.pinned / blocks.total:4.0%} {blocks.cached / blocks.total:4.0%} of {blocks.total:,}"
    return str(card.running), str(card.waiting), use


def _cache(status: StatusView) -> Table:
    cache, shares = status.cluster.cache, status.last_minute.cached_share_by_source
    table = plain_table("Cache", ">Hits", *(("Filled", "Loads", "Stores") if cache.tiers else ("Loads",)))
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


def _drafts(status: StatusView) -> Table:
    def figures(drafts: DraftCounts) -> tuple[str, str, str]:
        return f"{drafts.proposed:,}", f"{drafts.accepted:,}", f"{drafts.accepted / max(1, drafts.proposed):.0%}"

    table = plain_table("Drafts", ">Proposed", ">Accepted", ">Share")
    for source, drafts in status.cluster.speculation.drafts.items():
        table.add_row(safe_line(f"from {source}"), *figures(drafts))
    drafting = [worker for worker in status.cluster.workers if worker.speculation.drafts]
    for worker in drafting if len(drafting) > 1 else ():
        table.add_row(safe_line(f"on {worker.id}"), *figures(worker.speculation.total))
    return table


def _adapters(cluster: ClusterView) -> Table:
    table = plain_table(f"Adapters ({len(cluster.adapter_names):,})", ">In use", ">Slots filled", "Loads", "Resident")
    for worker in cluster.workers:
        if (card := worker.adapters) and worker.state in ("ready", "draining"):
            figures = str(card.in_use), f"{card.filled} of {card.slots}", _jobs(card.loads)
            table.add_row(safe_line(f"on {worker.id}"), *figures, safe_line(", ".join(card.resident) or "-"))
    return table


def _images(cluster: ClusterView) -> Iterator[Text]:
    if images := cluster.images:
        cache = f"{images.used_tokens:,} of {images.total_tokens:,} tokens cached"
        yield safe_line(f"Images encoded: {_jobs(images.encodes)}; {images.hits:,} hit(s), {cache}")
    elif cluster.image_obstacle:
        yield safe_line(f"Images: off ({cluster.image_obstacle})")


def _jobs(jobs: Jobs) -> str:
    time = "" if jobs.mean_ms is None else f" of {duration(jobs.mean_ms)} each"
    return f"{jobs.done:,}{time}" + (f", {jobs.failed:,} failed" if jobs.failed else "")


def _speculation(card: SpeculationCard) -> Iterator[Text]:
    if card.obstacle or card.method != "off":
        yield safe_line(f"Speculation: {card.method}" + (f" ({card.obstacle})" if card.obstacle else ""))


def _others(status: StatusView) -> Iterator[Text]:
    yield from _speculation(status.cluster.speculation)
    yield from _images(status.cluster)
    yield safe_line("Frontends: " + ", ".join(f"{it.id} {it.state} on {it.node}" for it in status.cluster.frontends))
    for link in status.cluster.links:
        line = f"Link: {link.source} -> {link.target}, {link.gb_per_s:,.2f} GB/s by {link.transport}"
        yield safe_line(f"{line}. SLOW: {link.problem}", "bold red") if link.problem else safe_line(line)


def _recent(requests: Sequence[RequestRecord]) -> Table:
    named = ["Tenant"] if any(request.tenant for request in requests) else []
    table = plain_table(">Ago", *named, "Outcome", "Path", ">In", ">Out", *(f">{stage.title()}" for stage in STAGES))
    for request in requests:
        table.add_row(
            f"{request.age_s:,.0f} s",
            *(safe_line(request.tenant or "-") for _ in named),
            Text(request.outcome, "" if request.outcome == "ok" else "yellow"),
            safe_line(" -> ".join(filter(None, (request.prefill_worker, request.decode_worker)))),
            f"{request.prompt_tokens:,}",
            f"{request.output_tokens:,}",
            *map(duration, request.stage_ms),
        )
    return table


def _plot(values: Sequence[float]) -> str:
    size = max(1, -(-len(values) // _PLOT_WIDTH))
    peaks = [max(values[start : start + size]) for start in range(0, len(values), size)]
    return "".join("▁▂▃▄▅▆▇█"[round(7 * peak / max(peaks))] if peak > 0 else " " for peak in peaks)


def _median(latency: Latency | None) -> float:
    return latency.p50_ms if latency else 0.0


def _spread(latency: Latency | None) -> str:
    return f"p50 {duration(latency.p50_ms)}, p99 {duration(latency.p99_ms)}" if latency else "-"


def _size(num_bytes: int) -> str:
    power = sum(num_bytes >= 999.5 * 1000**smaller for smaller in range(4))
    return f"{num_bytes / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"
