"""A request's one line in the log."""

import asyncio
import logging
import time

from kvrelay.core.process.logs import Figures, Line, log_lines, timestamp
from kvrelay.frontend.monitoring.reply_models import RequestRecord

logger = logging.getLogger("kvrelay.frontend.monitoring.journal")  # JSON lines have it, so it must not change.
logger.setLevel(logging.INFO)

_MESSAGE = "The request has ended."
_WAIT_S = 0.05  # The longest that a line waits for others, and so what a frontend that is killed takes with it.
_MOST_WAITING = 200  # Writing more at once would stall the streams.


class _Sources(dict[str, int]):
    """An object in a JSON line, and one word in a text line, whose figures are parted by spaces."""

    def __str__(self) -> str:
        return ",".join(f"{source}:{tokens}" for source, tokens in self.items() if tokens)


class AccessLog:
    """Writes lines in batches, since a system call for each would cost more than the line."""

    def __init__(self) -> None:
        self._waiting: list[tuple[float, RequestRecord]] = []
        self._timer: asyncio.TimerHandle | None = None

    def add(self, record: RequestRecord) -> None:
        self._waiting.append((time.time(), record))
        if len(self._waiting) >= _MOST_WAITING:
            self.flush()
        elif self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_WAIT_S, self.flush)

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        waiting, self._waiting, self._timer = self._waiting, [], None
        lines: list[Line] = [(record.id, _figures(record, at)) for at, record in waiting]
        log_lines(logger, _MESSAGE, lines)


def log_at_once(record: RequestRecord, level: int, reason: str | None) -> None:
    figures = _figures(record, time.time()) | ({"reason": reason} if reason else {})
    logger.log(level, _MESSAGE, extra={"request_id": record.id, "figures": figures})


def _figures(record: RequestRecord, ended_at: float) -> Figures:
    """What does not apply is left out."""
    figures: Figures = {"time": timestamp(ended_at), "method": record.method, "route": record.route}
    if record.api:
        figures["api"] = record.api
    if record.tenant:
        figures["tenant"] = record.tenant
    if record.priority:
        figures["priority"] = record.priority
    figures["status"], figures["outcome"] = record.status, record.outcome
    if record.cause:
        figures["cause"] = record.cause
    figures["duration_ms"] = record.duration_ms
    if not record.reply_id:
        return figures
    figures["reply_id"] = record.reply_id
    if record.adapter:
        figures["adapter"] = record.adapter
    figures["prompt_tokens"], figures["cached_tokens"] = record.prompt_tokens, record.cached_tokens
    if record.cached_from["device"] < record.cached_tokens:
        figures["cached_from"] = _Sources(record.cached_from)
    figures["output_tokens"] = record.output_tokens
    if record.prefill_worker:
        figures["prefill_worker"] = record.prefill_worker
    if record.decode_worker:
        figures["decode_worker"] = record.decode_worker
    figures["migrations"] = record.migrations
    if record.hand_overs:
        figures["hand_overs"] = record.hand_overs
    figures["frontend_ms"], figures["queue_ms"] = record.frontend_ms, record.queue_ms
    figures["prefill_ms"], figures["transfer_ms"] = record.prefill_ms, record.transfer_ms
    figures["decode_ms"] = record.decode_ms
    return figures
