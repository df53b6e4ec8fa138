"""What the controller publishes: the workers and frontends, and what the workers can take."""

from math import inf
from typing import Literal

import msgspec

from kvrelay.core.protocol.wire import Record

Role = Literal["prefill", "decode"]
State = Literal["starting", "ready", "draining", "lost"]
Speculation = Literal["off", "ngram", "draft"]


class Member(Record):
    id: str
    role: Role
    state: State = "starting"
    node: str = ""
    pid: int = 0
    device: str = ""
    address: str = ""
    restarts: int = 0
    devices: int = 1
    next_role: Role | None = None  # It drains in order to take this role.
    rank_pids: list[int] = []  # Of its ranks after the first.
    problem: str | None = None  # Why it was last lost, or last failed to start. None once it is ready again.
    worker_set: int = 0  # The workers of one set have the same model and settings, and only they share requests.
    further_addresses: list[str] = []  # Of its data-parallel ranks after the first, each with a scheduler of its own.
    progress: str | None = None  # How far it has come, while it loads.

    @property
    def targets(self) -> dict[str, str]:
        """What a router can send a request to: by id, the address of the worker or of each data-parallel rank."""
        if not self.further_addresses:
            return {self.id: self.address}
        return {f"{self.id}/{rank}": it for rank, it in enumerate([self.address, *self.further_addresses])}


class FrontendMember(Record):
    id: str
    node: str
    pid: int
    state: State = "starting"
    restarts: int = 0
    peer_address: str = ""  # Where the other frontends ask for its figures.
    problem: str | None = None  # As a worker's.
    limits_address: str = ""  # Where they hear what it has admitted for each tenant.


class SamplingLimits(Record):
    """What an engine's sampler can take. The defaults set no limit."""

    min_temperature: float = 0.0  # Of those above 0.
    max_temperature: float = inf
    max_penalty: float = inf  # The size of the presence penalty, and of the frequency penalty.
    max_logit_bias: float = inf  # The number of its entries.
    max_stop_ids_with_min_tokens: float = inf
    unsupported: dict[str, str] = {}  # By a field of `SamplingParams` that must keep its default: the reason.


class Limits(Record):
    """What every worker can take. Known once they have loaded the model and sized their pools."""

    max_model_len: int
    vocab_size: int
    block_size: int = 16
    sampling: SamplingLimits = msgspec.field(default_factory=SamplingLimits)
    # What the engine chose that its KV depends on. Workers that are to hand off must agree on it.
    kv_format: dict[str, str] = {}
    wants_resume_marks: bool = False  # The model cannot resume from every cached prefix.
    hash_key: bytes = b""  # For block hashes that outlive the cluster, as on disk. Empty: the cluster's secret.
    speculation: Speculation = "off"  # What the workers do.
    speculation_obstacle: str = ""  # Why `auto` is off for this model.
    takes_predictions: bool = False  # Their drafts may come from `Request.prediction`.
    takes_adapters: bool = False
    takes_images: bool = False
    image_obstacle: str = ""  # Why a model that was trained to see is served for text alone.


class Link(Record):
    """A measured read of one worker's pool by another."""

    source: str
    target: str
    transport: str
    gb_per_s: float
    problem: str | None = None  # Why it is not a fast link.


class Version(Record):
    """One version of the settings. A cluster has several only while they change."""

    number: int = 0
    worker_set: int = 0  # The workers that serve it. Versions that differ only for the frontends have the same.
    limits: Limits | None = None
    is_open: bool = True  # It takes new requests.


class Membership(Record):
    """What the controller publishes about the cluster."""

    workers: list[Member] = []
    frontends: list[FrontendMember] = []
    # The first version's API keys are in force. The last is the target of a change.
    versions: list[Version] = msgspec.field(default_factory=lambda: [Version()])
    links: list[Link] = []
    warning: str | None = None  # For the operator: the cluster serves, and yet something is wrong.
    unfit: str | None = None  # Why readiness fails, although the cluster can serve.
    closing: bool = False  # The whole cluster is shutting down.
    change: str | None = None  # How far a change of settings has come.
    serial: int = 0  # Higher in each later one.
