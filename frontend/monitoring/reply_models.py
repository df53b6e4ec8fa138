"""The replies of GET /cluster and GET /status. `kvrelay status` reads them too."""

from typing import Literal

from msgspec import Struct

from kvrelay.core.protocol.membership import Role, State

Outcome = Literal["ok", "cancelled", "invalid", "unauthorized", "overloaded", "unavailable", "error"]
Verdict = Literal["loading", "ready", "degraded", "draining", "no_worker", "unfit"]
STAGES = ("frontend", "queue", "prefill", "transfer", "decode")
SOURCES = ("device", "host", "disk", "peer")  # Of cached tokens.


class FrontendCard(Struct):
    id: str
    node: str
    pid: int
    state: State
    restarts: int
    problem: str | None  # Why it was last lost, or last failed to start.


class KvBlocks(Struct):
    total: int
    pinned: int
    cached: int


class Copies(Struct):
    """Of one kind, since the workers started."""

    done: int
    failed: int
    bytes: int
    bytes_per_s: int | None  # While they ran. None before the first.


class TierCard(Struct):
    total_blocks: int
    used_blocks: int
    total_bytes: int
    used_bytes: int
    loads: Copies
    stores: Copies


class CacheCard(Struct, frozen=True):
    """The cache beyond the devices' memory. What is off is None."""

    host: TierCard | None = None
    disk: TierCard | None = None
    pulls: Copies | None = None

    @property
    def tiers(self) -> dict[str, TierCard]:
        return {name: tier for name, tier in (("host", self.host), ("disk", self.disk)) if tier}

    @property
    def sources(self) -> list[str]:
        """Those of `SOURCES` that are on."""
        return ["device", *self.tiers, *(["peer"] if self.pulls else [])]


class RankCard(Struct):
    """One of a worker's data-parallel ranks."""

    id: str
    running: int
    waiting: int
    kv_blocks: KvBlocks


class WorkerCard(Struct):
    """Its counts are of all its data-parallel ranks together."""

    id: str
    role: Role
    state: State
    next_role: Role | None
    node: str
    pid: int
    rank_pids: list[int]
    restarts: int
    device: str
    devices: int
    running: int
    waiting: int
    kv_blocks: KvBlocks
    computed_tokens: int
    preemptions: int
    problem: str | None  # As a frontend's.
    data_parallel_ranks: list[RankCard] = []  # Empty unless it has several.
    progress: str | None = None  # How far it has come, while it loads.
    cache: CacheCard = CacheCard()


class LinkCard(Struct):
    source: str
    target: str
    transport: str
    gb_per_s: float
    problem: str | None


class ClusterView(Struct):
    model: str
    frontends: list[FrontendCard]
    workers: list[WorkerCard]
    links: list[LinkCard]
    warning: str | None
    unfit: str | None
    change: str | None = None  # How far a change of settings has come.
    cache: CacheCard = CacheCard()  # Of all the workers that serve.


class RecentRequest(Struct):
    """One that was admitted and has ended. The workers and the five times are its first choice's."""

    id: str
    api: str
    outcome: Outcome
    age_s: float
    prompt_tokens: int
    cached_tokens: int
    cached_from: dict[str, int]
    output_tokens: int
    prefill_worker: str | None
    decode_worker: str
    migrations: int
    hand_overs: int  # Those of its migrations that took its KV along from a draining worker.
    frontend_ms: float
    queue_ms: float
    prefill_ms: float
    transfer_ms: float
    decode_ms: float

    @property
    def stage_ms(self) -> tuple[float, ...]:
        """In the order of `STAGES`."""
        return self.frontend_ms, self.queue_ms, self.prefill_ms, self.transfer_ms, self.decode_ms


class Latency(Struct):
    p50_ms: float
    p99_ms: float


class Traffic(Struct):
    """Over some seconds. A latency or a share is None if there was nothing to measure."""

    requests_per_s: float
    prompt_tokens_per_s: float
    output_tokens_per_s: float
    cached_share: float | None
    first_token: Latency | None
    inter_token: Latency | None
    outcomes: dict[Outcome, int]
    cached_share_by_source: dict[str, float] | None = None  # They add up to `cached_share`.
    hand_overs: int = 0
    queue_moves: int = 0


class StatusView(Struct):
    cluster: ClusterView
    verdict: Verdict
    problem: str | None  # Why /health fails. None if the verdict is `ready` or `degraded`.
    outage: str | None  # Which workers and frontends are down or restarting.
    silent_frontends: list[str]  # Their requests are missing from the figures below.
    open_requests: int
    queued_requests: int
    last_minute: Traffic
    history: list[Traffic]  # The oldest first.
    history_step_s: int
    recent: list[RecentRequest]  # The newest first.
