"""Follows one frontend's requests: it counts them, keeps the latest, and logs them."""

import logging
import time
from collections import deque
from collections.abc import Iterable
from heapq import nlargest
from operator import itemgetter

from msgspec.structs import replace

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import RequestError, UnavailableError
from kvrelay.frontend.monitoring.reply_models import RequestRecord
from kvrelay.frontend.monitoring.requests.archive import Archive, Ended
from kvrelay.frontend.monitoring.requests.counts import RequestCounts
from kvrelay.frontend.monitoring.requests.log_lines import AccessLog, log_at_once
from kvrelay.frontend.monitoring.requests.records import describe, error_of, is_routine, reply_id
from kvrelay.frontend.monitoring.requests.tenant_usage import TenantUsage
from kvrelay.frontend.monitoring.visit import Visit

NUM_RECENT = 20
NUM_FOUND = 20  # By one lookup. Clients may give many requests the same id.
# For lookups. The two are kept apart, since refusals come in floods.
NUM_ADMITTED = 5000
NUM_OTHERS = 2000


class Journal:
    def __init__(self, frontend: str, usage: TenantUsage) -> None:
        self.counts = RequestCounts()
        self._frontend = frontend
        self._usage = usage
        self._logs_prompts = self._logs_access = False
        self._access_log = AccessLog()
        self._running: dict[int, Visit] = {}  # By `id()`.
        self._recent: deque[Ended] = deque(maxlen=NUM_RECENT)
        self._admitted, self._others = Archive(NUM_ADMITTED), Archive(NUM_OTHERS)

    def configure(self, config: ServeConfig) -> None:
        self._logs_prompts, self._logs_access = config.enable_log_requests, config.access_log

    def close(self) -> None:
        self._access_log.flush()

    @property
    def running(self) -> Iterable[Visit]:
        return self._running.values()

    def note_admitted(self, visit: Visit) -> None:
        self._running[id(visit)] = visit

    def note_first_token(self, visit: Visit) -> None:
        self.counts.first_token.add(seconds := time.monotonic() - visit.arrived_at)
        if visit.tenant:
            self._usage.counts[visit.tenant.name].first_token.add(seconds)

    def note_end(self, visit: Visit) -> None:
        if visit.generation:
            self._running.pop(id(visit), None)
        elif is_routine(visit):
            return
        now = time.monotonic()
        ended = now, (record := describe(visit, self._frontend, now))
        if visit.generation:
            self._recent.append(ended)
            self._admitted.add(ended)
        else:
            self._others.add(ended)
        if record.api:
            self._count(record.api, record, now - visit.arrived_at)
        # A refusal is no trouble, and neither is a hand-over.
        if visit.generation and (record.migrations > record.hand_overs or record.outcome in ("error", "unavailable")):
            log_at_once(record, logging.WARNING, _reason(visit))
        elif self._logs_prompts and record.api:
            log_at_once(record, logging.INFO, _reason(visit))
        elif self._logs_access:
            self._access_log.add(record)

    def note_unread(self, request_id: str, error: RequestError) -> None:
        """A connection was refused before any route had its request."""
        self.note_end(Visit(request_id, time.monotonic(), "", "", (), status=error.status, error=error))

    def recent(self) -> list[RequestRecord]:
        return _aged(self._recent, time.monotonic())

    def find(self, wanted: str, tenant: str | None) -> list[RequestRecord]:
        """The latest that have this id in their header or their reply. `tenant` None stands for anybody."""
        now = time.monotonic()
        running = [
            visit
            for visit in self.running
            if (tenant is None or (visit.tenant and visit.tenant.name == tenant))
            and wanted in (visit.id, reply_id(visit))
        ]
        ended = [*self._admitted.find(wanted, tenant), *self._others.find(wanted, tenant)]
        found = [describe(visit, self._frontend, now, has_ended=False) for visit in running[-NUM_FOUND:]]
        return found + _aged(nlargest(NUM_FOUND - len(found), ended, key=itemgetter(0)), now)

    def _count(self, api: str, record: RequestRecord, seconds: float) -> None:
        assert record.outcome != "running"
        self.counts.outcomes[api, record.outcome] += 1
        if record.outcome == "ok":
            self.counts.add_success(record, seconds)
        if record.tenant:
            self._usage.add(record.tenant, record, seconds)


def _aged(ended: Iterable[Ended], now: float) -> list[RequestRecord]:
    return [replace(record, age_s=round(now - ended_at, 3)) for ended_at, record in ended]


def _reason(visit: Visit) -> str | None:
    """Any other error's message may quote the request."""
    return str(error) if type(error := error_of(visit)) is UnavailableError else None
