"""The replies of GET /cluster, /status and /requests/{id}. `kvrelay status` reads them too."""

from typing import Literal

from msgspec import Struct

from kvrelay.core.protocol.membership import Role, Speculation, State

Outcome = Literal["ok", "cancelled", "invalid", "unauthorized", "limited", "overloaded", "unavailable", "error"]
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


class DraftCounts(Struct):
    """Draft tokens, since the workers started."""

    proposed: int
    accepted: int


class SpeculationCard(Struct, frozen=True):
    method: Speculation = "off"
    obstacle: str | None = None  # Why `auto` is off for this model.
    drafts: dict[str, DraftCounts] = {}  # By source, of those that have proposed any.

    @property
    def total(self) -> DraftCounts:
        parts = self.drafts.values()
        return DraftCounts(sum(it.proposed for it in parts), sum(it.accepted for it in parts))


class Jobs(Struct):
    """Of one kind, since the workers started."""

    done: int
    failed: int
    mean_ms: float | None  # None before the first.


class AdapterCard(Struct):
    slots: int
    filled: int
    in_use: int  # By requests in the batch.
    resident: list[str]  # The names of those in a slot. An adapter's old content fills one, and has no name.
    loads: Jobs


class ImageCard(Struct):
    """A cache of image embeddings."""

    total_tokens: int
    used_tokens: int
    hits: int
    encodes: Jobs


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
    speculation: SpeculationCard = SpeculationCard()
    adapters: AdapterCard | None = None
    images: ImageCard | None = None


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
    speculation: SpeculationCard = SpeculationCard()  # Likewise. Its method is that of the newest settings.
    adapter_names: list[str] = []
    adapters: AdapterCard | None = None  # Of all the workers that serve.
    images: ImageCard | None = None  # Likewise.
    takes_images: bool = False  # These two are of the newest settings.
    image_obstacle: str | None = None  # Why a model that was trained to see is served for text alone.


class RequestRecord(Struct, gc=False):  # A frontend keeps thousands, which the garbage collector need not visit.
    """One request, with no text of its client's but `id`. The workers and the stages are its first choice's."""

    id: str  # Its header's.
    api: str | None  # None unless its route generates.
    outcome: Outcome | Literal["running"]
    age_s: float = 0.0  # Since it ended.
    frontend: str = ""
    tenant: str | None = None
    priority: str | None = None  # Its class.
    method: str = ""
    route: str = ""
    status: int | None = None  # None while it runs and its reply has not begun.
    cause: str | None = None  # Why it did not end well, in a fixed word.
    duration_ms: float = 0.0  # From its first byte or, if it was refused, from its headers.
    reply_id: str | None = None  # The `id` in its reply. None unless it was admitted, and then the rest are empty too.
    adapter: str | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    cached_from: dict[str, int] = {}
    output_tokens: int = 0
    prefill_worker: str | None = None
    decode_worker: str | None = None
    migrations: int = 0
    hand_overs: int = 0  # Those of its migrations that took its KV along from a draining worker.
    frontend_ms: float = 0.0
    queue_ms: float = 0.0
    prefill_ms: float = 0.0
    transfer_ms: float = 0.0
    decode_ms: float = 0.0

    @property
    def stage_ms(self) -> tuple[float, ...]:
        """In the order of `STAGES`."""
        return self.frontend_ms, self.queue_ms, self.prefill_ms, self.transfer_ms, self.decode_ms


class FoundRequests(Struct):
    requests: list[RequestRecord]  # Those that still run, and then the newest first.
    is_complete: bool  # False if a frontend did not answer.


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


class TenantTraffic(Struct):
    """As `Traffic`."""

    prompt_tokens_per_s: float
    output_tokens_per_s: float
    cached_share: float | None
    first_token: Latency | None
    duration: Latency | None
    outcomes: dict[Outcome, int]


class TenantCard(Struct):
    name: str
    # Both are None if it has left the file.
    priority: str | None
    weight: float | None
    open_requests: int
    # Since the frontends started.
    requests: int
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    last_minute: TenantTraffic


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
    recent: list[RequestRecord]  # Of those that were admitted and have ended, the newest first.
    tenants: list[TenantCard] = []
    refused_files: list[str] = []  # Why a tenants file or a key file, as it is now, is not in use.
