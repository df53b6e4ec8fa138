"""The figures that frontends exchange, so that any of them can report on the whole cluster."""

from typing import NamedTuple

from kvrelay.core.protocol.wire import Record
from kvrelay.frontend.monitoring.history import Growth
from kvrelay.frontend.monitoring.reply_models import RequestRecord
from kvrelay.frontend.monitoring.requests.counts import RequestCounts
from kvrelay.frontend.monitoring.requests.tenant_usage import UsageFigures
from kvrelay.router.counts import RouterCounts


class CopyCounts(NamedTuple):
    source: str  # A tier, or `peer`.
    direction: str  # `load` or `store`.
    done: int
    failed: int
    bytes: int
    seconds: float


class JobCounts(NamedTuple):
    kind: str  # `adapter_load` or `image_encode`.
    done: int
    failed: int
    seconds: float


class WorkerCounts(NamedTuple):
    """All of them only grow, so the larger of two is the later."""

    computed_tokens: int
    preemptions: int
    transfers_done: int
    transfers_failed: int
    transfer_bytes: int
    transfer_seconds: float
    copies: tuple[CopyCounts, ...]  # Of the kinds that the worker has.
    drafts: tuple[tuple[int, int], ...]  # Proposed and accepted tokens, for each of `DRAFT_SOURCES`.
    jobs: tuple[JobCounts, ...] = ()  # Of the kinds that the worker has.
    image_hits: int = 0


class Figures(Record):
    frontend: str
    run: str  # New in each process. A frontend that drains may have its successor's name.
    start_time: float  # By its wall clock, which may jump, so nothing is worked out from it.
    # By its monotonic clock, as its steps are.
    started_at: float
    taken_at: float
    requests: RequestCounts
    routing: RouterCounts
    dispatches: dict[str, int]  # By worker id.
    open_requests: int
    queued_requests: int
    steps: list[tuple[int, Growth]]
    recent: list[RequestRecord]
    # Each frontend hears these at its own time. Whoever reports them takes the latest, or they could run backwards.
    workers: dict[str, WorkerCounts]  # By address, which a restart changes.
    restarts: dict[str, int]  # By a worker's or a frontend's id.
    usage: UsageFigures
    refused_file: str | None  # Why its tenants file or its key file is not in use.


class Census(NamedTuple):
    began_at: float  # By the monotonic clock of the frontend that took it.
    figures: list[Figures]  # One for each process that answered.
    answered: dict[str, bool]  # By the id of each frontend in the membership.

    @property
    def silent(self) -> list[str]:
        return [name for name, answered in self.answered.items() if not answered]

    @property
    def refused_files(self) -> list[str]:
        """Each machine has its own copy of a file, so a problem names the frontends that have it, unless all do."""
        by_problem: dict[str, list[str]] = {}
        for figures in self.figures:
            if figures.refused_file:
                by_problem.setdefault(figures.refused_file, []).append(figures.frontend)
        return [
            problem if len(names) == len(self.figures) else f"On {', '.join(names)}: {problem}"
            for problem, names in by_problem.items()
        ]
