"""What a trace needs of a request, copied on the event loop as it ends. It has no prompt, reply or error message."""

import time
from dataclasses import dataclass, replace
from itertools import islice

from kvrelay.core.errors import RateLimitError
from kvrelay.core.protocol.wire import Report
from kvrelay.frontend.generation.generation import ClientGoneError, Generation
from kvrelay.frontend.monitoring.requests.records import error_of, reply_id
from kvrelay.frontend.monitoring.visit import Visit
from kvrelay.frontend.output.events import Timing, Usage
from kvrelay.router.request_state import Relocation

CANCELLED = "cancelled"

_CONTEXT_HEADERS = (b"traceparent", b"tracestate")
_MAX_CONTEXT_BYTES = 4096
_MAX_RELOCATIONS = 32  # Each of 128 choices may have several.


@dataclass(slots=True)
class Run:
    """Of a request that was sent to workers. The stages are its first choice's, as in the reply."""

    model_name: str  # The served name, as the one in the request may be any text.
    parameters: dict[str, float | None]  # By their names under `gen_ai.request`.
    usage: Usage
    finish_reasons: list[str]
    timing: Timing
    first_token_s: float | None
    # Of the attempt that gave the first token. After a migration, `timing` names the last attempt's.
    first_report: Report | None
    first_worker: str
    migrations: int
    relocations: list[tuple[int, Relocation]]  # Each with its choice's index.


@dataclass(slots=True)
class EndedRequest:
    id: str
    reply_id: str | None
    path: str  # Of a route that generates.
    context_headers: list[tuple[bytes, bytes]]
    began_at: float
    ended_at: float
    ended_ns: int  # The same moment by the wall clock, which no other time is read from, as it may jump.
    tenant: str | None
    priority: int | None
    status: int
    error_type: str | None
    limit: str | None  # The tenant's limit that refused it.
    run: Run | None

    def wall_ns(self, at: float) -> int:
        """Of a time by the monotonic clock. One that rounding has put outside the request is moved into it."""
        return self.ended_ns - round((self.ended_at - min(max(at, self.began_at), self.ended_at)) * 1e9)


def copy_request(visit: Visit) -> EndedRequest:
    generation = visit.generation
    run = _copy_run(generation) if generation else None
    headers = [header for header in visit.headers if header[0] in _CONTEXT_HEADERS]
    if sum(len(name) + len(value) for name, value in headers) > _MAX_CONTEXT_BYTES:
        headers = [(b"traceparent", visit.header(b"traceparent")[:_MAX_CONTEXT_BYTES])]
    return EndedRequest(
        id=visit.id,
        reply_id=reply_id(visit),
        path=visit.path,
        context_headers=headers,
        began_at=generation.arrived_at if generation else visit.arrived_at,
        ended_at=time.monotonic(),
        ended_ns=time.time_ns(),
        tenant=visit.tenant.name if visit.tenant else None,
        priority=visit.priority,
        status=visit.status,
        error_type=_error_type(visit),
        limit=visit.error.limit if isinstance(visit.error, RateLimitError) else None,
        run=run,
    )


def _error_type(visit: Visit) -> str | None:
    if (error := error_of(visit)) is None and visit.generation and visit.generation.is_complete:
        return None
    if error is None or isinstance(error, ClientGoneError):  # Some hosts cancel the task of a client that leaves.
        return CANCELLED
    return error.code or str(error.status)


def _copy_run(generation: Generation) -> Run:
    choices = generation.choices
    child, state, first_token_at = choices[0].child, choices[0].state, choices[0].first_token_at
    left = next((it for it in state.relocations if it.report), None)
    params = child.params
    parameters = {
        "stream": generation.is_streamed,
        "max_tokens": None if child.fills_context else params.max_tokens,
        "temperature": float(params.temperature),
        "top_p": float(params.top_p),
        "top_k": float(params.top_k) or None,
        "frequency_penalty": float(params.frequency_penalty) or None,
        "presence_penalty": float(params.presence_penalty) or None,
        "seed": generation.seed,
        "choice.count": len(choices) if len(choices) > 1 else None,
    }
    relocations = ((choice.index, replace(it)) for choice in choices for it in choice.state.relocations)
    return Run(
        model_name=generation.model_name,
        parameters=parameters,
        usage=generation.usage(),
        finish_reasons=[choice.finish_reason for choice in choices if choice.finish_reason],
        timing=generation.timing(),
        first_token_s=first_token_at - generation.arrived_at if first_token_at else None,
        first_report=left.report if left else state.report,
        first_worker=left.source if left else state.decode_worker,
        migrations=generation.migrations,
        relocations=list(islice(relocations, _MAX_RELOCATIONS)),
    )
