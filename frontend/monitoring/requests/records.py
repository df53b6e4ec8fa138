"""Describes a request in figures and fixed words. Of all that its client wrote, only a plain id gets in."""

from kvrelay.core.errors import (
    ContextLengthError,
    InvalidOutputError,
    ModelNotFoundError,
    RateLimitError,
    RequestError,
)
from kvrelay.core.protocol.wire import PRIORITIES
from kvrelay.frontend.generation.generation import ClientGoneError
from kvrelay.frontend.monitoring.reply_models import Outcome, RequestRecord
from kvrelay.frontend.monitoring.visit import Visit

# The routes that generate, by path.
APIS = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completions",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
}
CLIENT_LEFT = 499  # nginx's status for a client that left before its reply began.

_ID_PREFIXES = {"chat": "chatcmpl-", "completions": "cmpl-", "responses": "resp_", "messages": "msg_"}
_METHODS = {"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"}
_POLLED_PATHS = {"/", "/live", "/health", "/cluster", "/status", "/metrics"}
_FIXED_PATHS = {
    *APIS,
    *_POLLED_PATHS,
    "/v1/messages/count_tokens",
    "/v1/responses/input_tokens",
    "/v1/models",
    "/v1/load_lora_adapter",
    "/v1/unload_lora_adapter",
    "/tokenize",
    "/detokenize",
    "/openapi.json",
}
_VARYING_PATHS = {"/v1/models/": "/v1/models/{name}", "/requests/": "/requests/{id}", "/page/": "/page/{file}"}

_OUTCOMES: dict[int, Outcome] = {401: "unauthorized", 429: "overloaded", 503: "unavailable"}
_CAUSES_BY_TYPE = {
    ContextLengthError: "context-length",
    ModelNotFoundError: "unknown-model",
    InvalidOutputError: "invalid-output",
}
_CAUSES_BY_STATUS = {
    403: "forbidden",
    404: "not-found",
    405: "wrong-method",
    408: "upload-timeout",
    413: "body-too-large",
    415: "content-encoding",
    426: "websocket",
    429: "overloaded",
    431: "head-too-large",
    503: "unavailable",
}


def is_routine(visit: Visit) -> bool:
    """A probe, a scrape, a preflight, a lookup or a part of the status page, which was answered."""
    if not 200 <= visit.status < 300:
        return False
    return visit.path in _POLLED_PATHS or visit.method == "OPTIONS" or visit.path.startswith(("/page/", "/requests/"))


def reply_id(visit: Visit) -> str | None:
    """The `id` in its reply's body."""
    return _ID_PREFIXES[APIS[visit.path]] + visit.generation.id if visit.generation else None


def error_of(visit: Visit) -> RequestError | None:
    return visit.error or (visit.generation.error if visit.generation else None)


def describe(visit: Visit, frontend: str, now: float, *, has_ended: bool = True) -> RequestRecord:
    tenant, generation, priority = visit.tenant, visit.generation, visit.priority
    api = APIS.get(visit.path) if visit.method == "POST" else None
    if priority is None and api and tenant:  # It was refused before its body could lower its class.
        priority = tenant.priority
    record = RequestRecord(visit.id, api, "ok" if has_ended else "running")
    record.frontend, record.status = frontend, visit.status or None
    record.tenant = tenant.name if tenant else None
    record.priority = None if priority is None else PRIORITIES[priority]
    record.duration_ms = int((now - (generation or visit).arrived_at) * 1e4) / 10
    if api:
        record.method, record.route = "POST", visit.path
    else:
        record.method, record.route = visit.method if visit.method in _METHODS else "other", _route(visit.path)
    if generation:
        usage, timing = generation.usage(), generation.timing()
        record.reply_id = reply_id(visit)
        record.adapter = generation.model_name if generation.choices[0].state.request.adapter else None
        record.prompt_tokens, record.output_tokens = usage.prompt_tokens, usage.completion_tokens
        record.cached_tokens, record.cached_from = usage.cached_tokens, timing.cached_from
        record.prefill_worker, record.decode_worker = timing.prefill_worker, timing.decode_worker
        record.migrations, record.hand_overs = generation.migrations, generation.hand_overs
        record.frontend_ms, record.queue_ms, record.prefill_ms = timing.frontend_ms, timing.queue_ms, timing.prefill_ms
        record.transfer_ms, record.decode_ms = timing.transfer_ms, timing.decode_ms
    if has_ended and (visit.error or not (generation.is_complete if generation else 0 < visit.status < 400)):
        record.outcome, record.cause = _failure(visit)
        # The 500 of a `ClientGoneError` is written to nobody.
        if record.outcome == "cancelled" and visit.status in (0, ClientGoneError.status):
            record.status = CLIENT_LEFT
    return record


def _route(path: str) -> str:
    if path in _FIXED_PATHS:
        return path
    return next((route for start, route in _VARYING_PATHS.items() if path.startswith(start)), "other")


def _failure(visit: Visit) -> tuple[Outcome, str]:
    """Its outcome and its cause."""
    error = error_of(visit)
    status = error.status if error else visit.status
    if status < 400 or isinstance(error, ClientGoneError):  # Some hosts cancel the task of a client that leaves.
        return "cancelled", "client-gone"
    if isinstance(error, RateLimitError):
        return "limited", error.limit
    outcome = _OUTCOMES.get(status, "error" if status >= 500 else "invalid")
    if status == 401:
        return outcome, "unknown-key" if visit.header(b"authorization") or visit.header(b"x-api-key") else "no-key"
    for kind, cause in _CAUSES_BY_TYPE.items():
        if isinstance(error, kind):
            return outcome, cause
    return outcome, _CAUSES_BY_STATUS.get(status, "server-error" if status >= 500 else "invalid-request")
