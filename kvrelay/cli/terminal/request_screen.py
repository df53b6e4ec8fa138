"""The requests that a lookup has found, for a terminal."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from kvrelay.cli.terminal.cells import duration, safe_line
from kvrelay.frontend.monitoring.reply_models import STAGES, FoundRequests, RequestRecord

_OUTCOME_STYLES = {"ok": "green", "running": "cyan"}


def request_screen(found: FoundRequests) -> RenderableType:
    parts: list[RenderableType] = []
    for request in found.requests:
        parts += ["", *_lines(request)]
    if not found.is_complete:
        parts += ["", safe_line("A frontend did not answer, and may have more.", "yellow")]
    return Group(*parts[1:])


def _lines(request: RequestRecord) -> Iterator[Text]:
    for name, words in _rows(request):
        style = _OUTCOME_STYLES.get(request.outcome, "yellow") if name == "Outcome" else ""
        yield Text.assemble((f"{name:9}", "bold"), safe_line(words, style))


def _rows(request: RequestRecord) -> Iterator[tuple[str, str]]:
    yield "Request", request.id
    if request.reply_id:
        yield "Reply", request.reply_id
    yield "Route", f"{request.method} {request.route} on {request.frontend}"
    if request.tenant:
        yield "Tenant", _listed(request.tenant, request.priority)
    if request.adapter:
        yield "Adapter", request.adapter
    when = "" if request.outcome == "running" else f"{request.age_s:,.0f} s ago"
    cause = request.cause != request.outcome and request.cause
    yield "Outcome", _listed(request.outcome, cause, request.status and f"HTTP {request.status}", when)
    if not request.reply_id:
        yield "Time", duration(request.duration_ms)
        return
    fetched = [f"{tokens:,} from {name}" for name, tokens in request.cached_from.items() if tokens and name != "device"]
    cached = _listed(f"{request.cached_tokens:,} cached", *fetched)
    yield "Tokens", f"{request.prompt_tokens:,} in ({cached}), {request.output_tokens:,} out"
    losses, hand_overs = request.migrations - request.hand_overs, request.hand_overs
    path = " -> ".join(filter(None, (request.prefill_worker, request.decode_worker))) or "none"
    yield "Workers", _listed(path, losses and f"{losses} migration(s)", hand_overs and f"{hand_overs} hand-over(s)")
    stages = (f"{stage} {duration(ms)}" for stage, ms in zip(STAGES, request.stage_ms, strict=True))
    yield "Time", f"{duration(request.duration_ms)}: {_listed(*stages)}"


def _listed(*parts: object) -> str:
    return ", ".join(map(str, filter(None, parts)))
