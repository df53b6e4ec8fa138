"""One frontend's record of the requests that generate: counts, the latest few, and their lines in the log."""

import logging
import time
from collections import deque
from typing import get_args

import msgspec

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import UnavailableError
from kvrelay.core.protocol.wire import Record
from kvrelay.frontend.generation.generation import ClientGoneError, Generation
from kvrelay.frontend.monitoring.reply_models import STAGES, Outcome, RecentRequest
from kvrelay.frontend.monitoring.visit import Visit
from kvrelay.router.counts import Histogram

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)  # A request that went well is logged only with --enable-log-requests.

OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
NUM_RECENT = 20

_APIS = {
    "/v1/chat/completions": "chat",
    "/v1/completions": "completions",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
}
_REFUSALS: dict[int, Outcome] = {401: "unauthorized", 429: "overloaded", 503: "unavailable"}
_FIRST_TOKEN_MS = (5, 10, 20, 35, 50, 75, 100, 150, 250, 400, 600, 1000, 1500, 2000, 3000, 5000, 1e4, 2e4, 6e4, 3e5)
_DURATION_MS = (50, 100, 250, 500, 1000, 2500, 5000, 1e4, 2e4, 4e4, 6e4, 12e4, 3e5, 6e5, 18e5)


class RequestCounts(Record):
    outcomes: dict[tuple[str, Outcome], int]  # By API.
    first_token: Histogram
    # Of those that ended well.
    duration: Histogram
    stage_ms: list[float]


class _Sources(dict[str, int]):
    """An object in a JSON line, and one word in a text line, whose figures are parted by spaces."""

    def __str__(self) -> str:
        return ",".join(f"{source}:{tokens}" for source, tokens in self.items() if tokens)


class Journal:
    def __init__(self) -> None:
        self._logs_all = False
        self.counts = RequestCounts(
            # A counter that begins at its first increase would hide that increase from Prometheus.
            outcomes={(api, outcome): 0 for api in _APIS.values() for outcome in OUTCOMES},
            first_token=Histogram.of_ms(_FIRST_TOKEN_MS),
            duration=Histogram.of_ms(_DURATION_MS),
            stage_ms=[0.0] * len(STAGES),
        )
        self._recent: deque[tuple[float, RecentRequest]] = deque(maxlen=NUM_RECENT)

    def configure(self, config: ServeConfig) -> None:
        self._logs_all = config.enable_log_requests

    def note_first_token(self, visit: Visit) -> None:
        self.counts.first_token.add(time.monotonic() - visit.arrived_at)

    def note_end(self, visit: Visit) -> None:
        if visit.method != "POST" or (api := _APIS.get(visit.path)) is None:
            return
        now, counts, outcome, entry = time.monotonic(), self.counts, _outcome(visit), None
        counts.outcomes[api, outcome] += 1
        if visit.generation:
            entry = _entry(visit.id, api, outcome, visit.generation)
            self._recent.append((now, entry))
            if outcome == "ok":
                counts.duration.add(now - visit.arrived_at)
                for stage, ms in enumerate(entry.stage_ms):
                    counts.stage_ms[stage] += ms
        # Refusals come in floods, and are only counted. A hand-over is routine.
        troubled = entry is not None and (entry.migrations > entry.hand_overs or outcome in ("error", "unavailable"))
        if troubled or self._logs_all:
            figures: dict[str, object] = msgspec.structs.asdict(entry) if entry else {"api": api, "outcome": outcome}
            error = visit.error or (visit.generation and visit.generation.error)
            # Any other error's message may quote the request.
            figures |= {"id": None, "age_s": None, "reason": str(error) if type(error) is UnavailableError else None}
            if entry:
                is_fetched = entry.cached_from["device"] < entry.cached_tokens
                figures["cached_from"] = _Sources(entry.cached_from) if is_fetched else None
                figures["hand_overs"] = entry.hand_overs or None
            level = logging.WARNING if troubled else logging.INFO
            logger.log(level, "The request has ended.", extra={"request_id": visit.id, "figures": figures})

    def recent(self) -> list[RecentRequest]:
        now = time.monotonic()
        return [msgspec.structs.replace(entry, age_s=round(now - ended_at, 3)) for ended_at, entry in self._recent]


def _outcome(visit: Visit) -> Outcome:
    error, generation = visit.error, visit.generation
    if generation and not error:
        if generation.is_complete:
            return "ok"
        error = generation.error
    if error is None or isinstance(error, ClientGoneError):  # Some hosts cancel the task of a client that leaves.
        return "cancelled"
    return _REFUSALS.get(error.status, "error" if error.status >= 500 else "invalid")


def _entry(request_id: str, api: str, outcome: Outcome, generation: Generation) -> RecentRequest:
    usage, timing = generation.usage(), generation.timing()
    return RecentRequest(
        id=request_id,
        api=api,
        outcome=outcome,
        age_s=0.0,
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=usage.cached_tokens,
        cached_from=timing.cached_from,
        output_tokens=usage.completion_tokens,
        prefill_worker=timing.prefill_worker,
        decode_worker=timing.decode_worker,
        migrations=generation.migrations,
        hand_overs=generation.hand_overs,
        frontend_ms=timing.frontend_ms,
        queue_ms=timing.queue_ms,
        prefill_ms=timing.prefill_ms,
        transfer_ms=timing.transfer_ms,
        decode_ms=timing.decode_ms,
    )
