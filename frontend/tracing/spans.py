"""Makes a request's spans from its recorded times, with a tracer provider that is not the process's global one."""

import socket
import uuid
from collections.abc import Iterator
from importlib.metadata import version
from itertools import accumulate
from typing import Any, NamedTuple

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.sampling import ParentBased, TraceIdRatioBased
from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvrelay.core.protocol.wire import PRIORITIES
from kvrelay.frontend.tracing.ended_request import CANCELLED, EndedRequest, Run
from kvrelay.frontend.tracing.settings import TraceSettings

Attributes = dict[str, Any]

_INT64 = range(-(2**63), 2**63)


class _Child(NamedTuple):
    name: str
    began_at: float
    ended_at: float
    attributes: Attributes


class _Ended(SpanProcessor):
    def __init__(self) -> None:
        self.spans: list[ReadableSpan] = []

    def on_end(self, span: ReadableSpan) -> None:
        self.spans.append(span)


class _OnlyResource(Resource):
    def __hash__(self) -> int:
        """The exporter hashes it for each span, and the SDK's hash writes it out as JSON."""
        return 0


class SpanMaker:
    def __init__(self, settings: TraceSettings, frontend: str, cluster: str) -> None:
        resource = {
            "service.name": "kvrelay",
            "service.version": version("kvrelay"),
            "service.instance.id": str(uuid.uuid4()),
            "host.name": socket.gethostname(),
            "kvrelay.cluster": cluster,
            "kvrelay.frontend": frontend,
            "telemetry.sdk.name": "opentelemetry",
            "telemetry.sdk.language": "python",
            "telemetry.sdk.version": version("opentelemetry-sdk"),
        }
        share = TraceIdRatioBased(settings.sampled_share)
        provider = TracerProvider(
            ParentBased(share) if settings.follows_parent else share,
            _OnlyResource(resource | settings.resource),
            shutdown_on_exit=False,
            span_limits=SpanLimits(
                max_span_attributes=settings.max_attributes, max_span_attribute_length=settings.max_attribute_chars
            ),
        )
        self._ended = _Ended()
        provider.add_span_processor(self._ended)
        self._tracer = provider.get_tracer("kvrelay", version("kvrelay"))
        self._propagator = TraceContextTextMapPropagator()

    def spans_of(self, request: EndedRequest) -> list[ReadableSpan]:
        """Empty for a request that is not sampled."""
        run, operation, wall_ns = request.run, _operation(request), request.wall_ns
        spans = self._ended.spans = []
        name = f"{operation} {run.model_name}" if run else operation
        server = self._tracer.start_span(
            name, self._parent_of(request), SpanKind.SERVER, start_time=wall_ns(request.began_at)
        )
        if not server.is_recording():
            return spans
        server.set_attributes(_given(_about_request(request) | (_about_run(request, run) if run else {})))
        if request.error_type not in (None, CANCELLED):
            server.set_status(StatusCode.ERROR)
        if run:
            inside = set_span_in_context(server, Context())
            for child in (*_stages(request, run), *_relocations(request, run)):
                attributes, start_ns = _given(child.attributes), wall_ns(child.began_at)
                span = self._tracer.start_span(child.name, inside, attributes=attributes, start_time=start_ns)
                span.end(wall_ns(child.ended_at))
        server.end(request.ended_ns)
        return spans

    def _parent_of(self, request: EndedRequest) -> Context:
        headers: dict[str, list[str]] = {}
        for name, value in request.context_headers:
            headers.setdefault(name.decode(), []).append(value.decode("latin-1"))
        return self._propagator.extract(headers, Context())


def _operation(request: EndedRequest) -> str:
    return "text_completion" if request.path == "/v1/completions" else "chat"


def _about_request(request: EndedRequest) -> Attributes:
    return {
        "gen_ai.operation.name": _operation(request),
        "gen_ai.provider.name": "kvrelay",
        "http.request.method": "POST",
        "http.route": request.path,
        "http.response.status_code": request.status or None,
        "error.type": request.error_type,
        "kvrelay.request.id": request.id,
        "kvrelay.tenant": request.tenant,
        "kvrelay.priority": None if request.priority is None else PRIORITIES[request.priority],
        "kvrelay.limit": request.limit,
    }


def _about_run(request: EndedRequest, run: Run) -> Attributes:
    return {
        **{f"gen_ai.request.{name}": value for name, value in run.parameters.items()},
        "gen_ai.request.model": run.model_name,
        "gen_ai.response.model": run.model_name,
        "gen_ai.response.id": request.reply_id,
        "gen_ai.response.finish_reasons": run.finish_reasons or None,
        "gen_ai.response.time_to_first_chunk": run.first_token_s if run.parameters["stream"] else None,
        "gen_ai.usage.input_tokens": run.usage.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": run.usage.cached_tokens,
        "gen_ai.usage.output_tokens": run.usage.completion_tokens,
        "gen_ai.usage.reasoning.output_tokens": run.usage.reasoning_tokens or None,
        "kvrelay.migrations": run.migrations or None,
    }


def _stages(request: EndedRequest, run: Run) -> Iterator[_Child]:
    """End to end, with the reply's own durations. Until the first token, all the time on workers is queueing."""
    timing, report = run.timing, run.first_report
    stage_ms = timing.frontend_ms, timing.queue_ms, timing.prefill_ms, timing.transfer_ms + timing.decode_ms
    arrived, sent, begun, prefilled, ended = accumulate((ms / 1000 for ms in stage_ms), initial=request.began_at)
    prefill_worker = (report and report.prefill_worker) or run.first_worker or None
    yield _Child("frontend", arrived, sent, {})
    yield _Child("queue", sent, begun, {"kvrelay.worker": prefill_worker})
    if report is None:
        return
    cached = {f"kvrelay.cached_from.{source}": tokens or None for source, tokens in timing.cached_from.items()}
    yield _Child("prefill", begun, prefilled, {"kvrelay.worker": prefill_worker, **cached})
    transferred = prefilled
    if report.transport:
        transferred = min(prefilled + (report.transfer_ms if run.migrations else timing.transfer_ms) / 1000, ended)
        about: Attributes = {"kvrelay.worker": run.first_worker, "kvrelay.source_worker": report.prefill_worker}
        about |= {"kvrelay.transport": report.transport, "kvrelay.transferred_tokens": report.transferred_tokens}
        yield _Child("transfer", prefilled, transferred, about)
    yield _Child("decode", transferred, ended, {"kvrelay.worker": timing.decode_worker})


def _relocations(request: EndedRequest, run: Run) -> Iterator[_Child]:
    """Each lasts until the next token, or the request's end."""
    for choice, it in run.relocations:
        about: Attributes = {"kvrelay.cause": it.cause, "kvrelay.choice": choice}
        about |= {"kvrelay.source_worker": it.source, "kvrelay.worker": it.target}
        name = "queue move" if it.cause == "queue" else "migration"
        yield _Child(name, it.began_at, it.resumed_at or request.ended_at, about)


def _given(attributes: Attributes) -> Attributes:
    """Without those that are None, or too large for OTLP, as a seed may be."""
    return {name: it for name, it in attributes.items() if it is not None and (type(it) is not int or it in _INT64)}
