"""Every message between frontends and workers. This is the engine's boundary."""

from typing import Literal

import msgspec

WIRE_VERSION = 11

DEVICE, HOST, DISK = TIERS = range(3)  # Of a worker's cache, fastest first.
PRIORITIES = ("interactive", "standard", "batch")  # The classes, in their order of service.
INTERACTIVE, STANDARD, BATCH = range(len(PRIORITIES))
DRAFT_SOURCES = ("context", "prediction", "grammar", "model")
EVIDENCE_TOKENS = 1024  # A measured rate weighs as much as a guess once it rests on this many recent tokens.

FinishReason = Literal["stop", "length", "error"]


class Record(msgspec.Struct, array_like=True):
    """A part of a message."""


class Tagged(msgspec.Struct, array_like=True, tag=True):
    """A whole message."""


class SamplingParams(Record):
    """How to choose tokens and when to stop, with every default already resolved."""

    max_tokens: int
    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token.
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = {}
    min_tokens: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    logprobs: int | None = None  # How many alternatives to report beside the chosen token.
    grammar: str | None = None  # For llguidance. The output's text must match it, and then a stop token may come.
    sim_output: list[int] | None = None  # What the simulated engine is to generate.
    score_prompt: bool = False  # Also report the prompt's tokens, with `logprobs` alternatives each.
    token_mask: bytes = b""  # A bit for each token of the model, lowest first, set if it may come. Empty allows all.
    first_token_mask: bytes = b""  # Takes its place for the output's first token, unless it is empty.
    is_seeded: bool = False  # The client chose the seed. Otherwise an engine may use any noise.


class Flow(msgspec.Struct, array_like=True, frozen=True, cache_hash=True):
    """One tenant's requests of one class. The flows of a class share the cluster by their weights."""

    tenant: str = ""
    priority: int = STANDARD
    weight: float = 1.0


DEFAULT_FLOW = Flow()  # Without a tenants file, of each request that asks for no class.


class Order(msgspec.Struct, array_like=True, frozen=True):
    """What gives a request its place in every queue. It travels along, so a hand-off or a migration keeps the place."""

    group: str = ""  # The same for all the choices of a client's request. Empty if it has only one.
    choice: int = 0  # Its index among them.
    # From its arrival at the frontend until this message. A duration, as machines' clocks cannot be compared.
    age_s: float = 0.0
    flow: Flow = DEFAULT_FLOW


class Adapter(msgspec.Struct, array_like=True, frozen=True, cache_hash=True):
    """A LoRA adapter as it was when it was named. A worker loads it when a request first needs it."""

    name: str  # For messages. No hash depends on it.
    digest: str  # Of its config and its weights.
    source: str = ""  # An absolute folder, or a name on the hub.
    revision: str = ""  # The hub's commit. Empty for a folder.


class Image(msgspec.Struct, array_like=True, frozen=True, weakref=True):
    """A picture in a prompt. Its embeddings replace those of the model's image token from `start` up to `end`."""

    digest: bytes  # Of `data` and of the request's `cache_salt`.
    start: int
    end: int  # Before the prompt's last token.
    grid: tuple[int, int] = (0, 0)  # Its tokens' rows and columns, for a model that gives them positions in a plane.
    data: bytes = b""  # The file, as the client sent it.

    @property
    def num_tokens(self) -> int:
        return self.end - self.start


class Request(Record):
    """All that a worker needs to produce the next token, so any worker can take a request over."""

    id: str
    prompt: list[int]
    params: SamplingParams
    output: list[int] = []
    attempt: int = 0
    cache_salt: str = ""
    block_hashes: bytes = b""  # The prompt's, joined. The router has computed them, so workers need not.
    order: Order = Order()
    isolated_tokens: int = 0  # If it is suspected of killing workers: the tokens that it must generate alone.
    resume_marks: list[int] = []  # Lengths of the prompt's prefixes that later prompts are likely to begin with.
    prediction: list[int] = []  # What the client expects the output to resemble. It is only a source of drafts.
    adapter: Adapter | None = None
    images: tuple[Image, ...] = ()  # In the prompt's order.

    @property
    def key(self) -> "RequestKey":
        return self.id, self.attempt

    @property
    def client_request(self) -> str:
        """The id that all the choices of the client's request share."""
        return self.order.group or self.id


RequestKey = tuple[str, int]


class Token(Record):
    id: int
    logprob: float | None = None
    top_logprobs: tuple[tuple[int, float], ...] = ()


class Fetched(msgspec.Struct, array_like=True, frozen=True):
    """Those of a prompt's cached tokens that were not on the device of the worker that computed it."""

    host: int = 0
    disk: int = 0
    peer: int = 0

    def __add__(self, other: "Fetched") -> "Fetched":
        return Fetched(self.host + other.host, self.disk + other.disk, self.peer + other.peer)

    def within(self, cached_tokens: int) -> "Fetched":
        """For a hit that has shrunk. The slower sources gave its end."""
        host = min(self.host, cached_tokens)
        disk = min(self.disk, cached_tokens - host)
        return Fetched(host, disk, min(self.peer, cached_tokens - host - disk))

    def by_source(self, cached_tokens: int) -> dict[str, int]:
        """Adds up to `cached_tokens`."""
        fetched = msgspec.structs.asdict(self.within(cached_tokens))
        return {"device": cached_tokens - sum(fetched.values()), **fetched}


class Report(Record):
    """Where a prompt was computed, and how long that took."""

    cached_tokens: int
    prefill_ms: float
    prefill_worker: str | None = None
    transport: str | None = None
    transferred_tokens: int = 0
    transfer_ms: float = 0.0
    waited_for_kv: bool = False  # The first token came after the transfer, and not while it ran.
    fetched: Fetched = Fetched()


class Peer(msgspec.Struct, array_like=True, frozen=True):
    id: str
    address: str


class FetchPlan(msgspec.Struct, array_like=True, frozen=True):
    """The router's advice to the worker that computes a prompt. A wrong one costs only time."""

    tokens: int = 0  # The leading ones that should be cached, in any tier of that worker's or of the donor's.
    token_s: float = 0.0  # The time to compute a token, which a fetch must beat. 0: nobody has measured it yet.
    donor: Peer | None = None  # The worker to pull from.
    is_near: bool = False  # The donor is on the same node.
    is_decoder: bool = False  # The donor is the request's decode worker.


# Frontend to worker.


class Subscribe(Tagged):
    """Asks for `Status` messages. Repeated, it is a frontend's heartbeat, without which its requests are dropped."""

    cache_events: bool = False  # Also for a snapshot of the prefix cache, and every later change.
    snapshot: bool = False  # For another snapshot.


class Submit(Tagged):
    request: Request
    prefill: Peer | None = None  # Who computes the prompt, if not the receiver.
    plan: FetchPlan = FetchPlan()


class Cancel(Tagged):
    key: RequestKey


class HandOver(Tagged):
    """Cancels a request whose next worker will pull its KV. A draining worker stays until it has `HandedOver`."""

    key: RequestKey


class HandedOver(Tagged):
    key: RequestKey


# Worker to frontend.


class Output(Record):
    key: RequestKey
    position: int  # Of `tokens[0]` in the request's output.
    tokens: list[Token]
    finish: FinishReason | None = None
    report: Report | None = None  # Sent when it has changed.
    error: str | None = None
    prompt_scores: list[Token] | None = None  # From the prompt's second token on. They come with the first output.
    is_invalid: bool = False  # The error is the request's own fault.


class Outputs(Tagged):
    """One engine step's tokens for one frontend."""

    outputs: list[Output]


class Isolated(Tagged):
    """From now until its `isolated_tokens` are out, the worker computes only this request."""

    key: RequestKey


class Progress(Tagged):
    """Every request that the worker has of this frontend, with its output's length. This shows up any lost message."""

    lengths: list[tuple[RequestKey, int]]


class Queued(Tagged):
    """The first requests that wait on the worker and have not begun, of any frontend. They could move at no loss."""

    keys: list[RequestKey]


class Sample(msgspec.Struct, array_like=True, frozen=True):
    """An amount of recent work, and the time that it took. Both decay with age."""

    count: float = 0.0
    seconds: float = 0.0

    @property
    def per_token(self) -> float:
        """For a copy of tokens. With little recent evidence it is near 0, so a way that was slow is tried again."""
        return self.seconds / (self.count + EVIDENCE_TOKENS)


class Transfers(Record):
    """One kind of transfer or copy, since the worker started."""

    done: int = 0
    failed: int = 0
    bytes: int = 0
    seconds: float = 0.0


class TierStatus(Record):
    """A worker's host or disk tier. Its transfers count cache entries: a block, or a recurrent state."""

    total_blocks: int
    used_blocks: int
    speed: Sample  # Of the tokens that were loaded from it.
    loads: Transfers  # `failed`: its file was missing or damaged.
    stores: Transfers  # `failed`: the disk refused it, or the device evicted it during the copy.


class PullStatus(Record):
    """The cached prefixes that a worker has pulled from its peers."""

    transfers: Transfers = msgspec.field(default_factory=Transfers)  # `failed` also if the peer had nothing left.
    near: Sample = Sample()  # Of tokens from its own node.
    far: Sample = Sample()


class Work(Record):
    """What a worker has done since it started. The planner takes differences."""

    first_tokens: int = 0  # Of its own streams, wherever their prompts were computed.
    first_token_s: float = 0.0  # The time that those took to come.
    tokens: int = 0  # The later ones.
    token_s: float = 0.0  # The time that streams waited for those.
    prompt_s: float = 0.0  # Spent on new prompts.
    steps: float = 0  # Those that decoded. One whose drafts paid for its further time counts as more than one.
    step_s: float = 0.0  # Spent on streams: on those steps, and on computing a stream's KV again.
    room: float = 0.0  # Summed over those steps: the share of its batch slots or KV blocks that was in use.


class Drafts(Record):
    """The draft tokens from one source that a worker has verified since it started."""

    proposed: int = 0
    accepted: int = 0  # None is counted past the end of a reply.


class AdapterStatus(Record):
    """A worker's slots for LoRA adapters."""

    slots: int
    resident: list[str]  # The digests of those that have one, loaded or on their way.
    in_use: int  # The slots whose adapters have requests in the batch.
    loads: Transfers  # Its `bytes` are not counted.


class ImageStatus(Record):
    """A worker's cache of image embeddings."""

    total_tokens: int
    used_tokens: int
    hits: int  # Images whose tokens had to be computed, and whose embeddings were cached.
    encodes: Transfers  # Its `bytes` are the files'.
    waiting: int = 0  # Images that are being encoded, or that hold up the prompts in the batch.


class Status(Tagged):
    """Also the worker's heartbeat. The engine's loop sends it, during a step too."""

    running: int = 0
    waiting: int = 0
    total_blocks: int = 0
    pinned_blocks: int = 0
    cached_blocks: int = 0
    computed_tokens: int = 0  # Tokens that went through the model since the worker started.
    preemptions: int = 0
    max_running: int = 1
    wanted_blocks: int = 0  # By requests that have none yet.
    backlog_tokens: int = 0  # Prompt tokens that it has yet to compute.
    prefill: Sample = Sample()  # Of prompt tokens.
    decode: Sample = Sample()  # Of decode steps, however many tokens each brought.
    link: Sample = Sample()  # Of imported tokens.
    event_number: int = 0  # Of the last `CacheEvents`.
    arrived: list[str] = []  # The ids of the requests that came since the last status.
    draining: bool = False
    # The hand-offs to it. Their time is from the first token to the confirmation: what the prefill did not hide.
    transfers: Transfers = msgspec.field(default_factory=Transfers)
    work: Work = msgspec.field(default_factory=Work)
    shortest_step_s: float = 0.0  # The shortest decode-only step, which is a step's fixed cost. 0: none yet.
    bulk: Sample = Sample()  # Of prompt tokens in large steps, where a step's fixed cost is small.
    block_bytes: int = 0  # Over all its ranks. 0 if it does not say.
    host: TierStatus | None = None
    disk: TierStatus | None = None
    pulls: PullStatus | None = None  # None: it neither pulls cached blocks nor serves them.
    flows: list[tuple[Flow, int]] = []  # Its requests by flow. Empty while they are all of the default one.
    drafts: dict[str, Drafts] = {}  # By source, of `DRAFT_SOURCES`.
    adapters: AdapterStatus | None = None
    images: ImageStatus | None = None


class CacheEvents(Tagged):
    """The net change to a prefix cache. Numbers are consecutive, and a snapshot repeats the last one."""

    number: int
    stored: list[bytes]  # This and the next are the device's.
    removed: list[bytes]
    snapshot: bool = False
    lower: list[tuple[list[bytes], list[bytes]]] = []  # The same two for the host and for the disk, if they have any.


# A hand-off or a pull: from the worker that wants blocks to the one that has them.


class Hello(Tagged):
    version: int
    fingerprint: dict[str, str]


class Prefill(Tagged):
    request: Request
    first_block: int  # The sender already has the blocks before this one.
    plan: FetchPlan = FetchPlan()


class Pull(Tagged):
    """Asks for the longest prefix of these blocks that the receiver can resume from. It computes nothing for that."""

    key: RequestKey
    block_hashes: bytes  # Joined, from the request's first on.
    first_block: int  # As for `Prefill`.
    token_s: float = 0.0  # As in `FetchPlan`.


class Renew(Tagged):
    """A read has ended and more remain."""

    key: RequestKey


class Confirm(Tagged):
    """Every read has ended. Did the lease hold throughout?"""

    key: RequestKey
    lease: int


class Release(Tagged):
    key: RequestKey


# The answers.


class Welcome(Tagged):
    version: int
    fingerprint: dict[str, str]
    endpoint: bytes  # Tells the transport how to read the sender's pool.


class FirstToken(Record):
    token: Token
    cached_tokens: int
    prefill_ms: float
    prompt_scores: list[Token] = []
    ticket: bytes = b""  # For an engine that moves the blocks itself: what tells the receiver's where they are.
    fetched: Fetched = Fetched()


class Offer(Tagged):
    """Blocks that are ready to be read. A `Prefill`'s last offer has the first token, and a `Pull` gets only one."""

    key: RequestKey
    lease: int
    first_block: int
    blocks: list[int]  # Of all groups of layers, in an order that both sides know. -1: the sender lacks this one.
    first_token: FirstToken | None = None
    depth: int = 0  # For a `Pull`: the prefix's length, in blocks of tokens.


class Confirmed(Tagged):
    key: RequestKey
    lease: int


class Revoked(Tagged):
    key: RequestKey
    reason: str


class Holding(Tagged):
    """A heartbeat for the requests that the sender still has, so that a long queue is no timeout."""

    keys: list[RequestKey]


ToExporter = Hello | Prefill | Pull | Renew | Confirm | Release
ToImporter = Welcome | Offer | Confirmed | Revoked | Holding
_FromFrontend = Subscribe | Submit | Cancel | HandOver | HandedOver
_ToFrontend = Outputs | Isolated | Progress | Queued | Status | CacheEvents
Message = _FromFrontend | _ToFrontend | ToExporter | ToImporter

_decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(Message)


def heartbeat_s(timeout_s: float) -> float:
    """How often `Subscribe`, `Progress` and `Queued` are sent."""
    return min(1.0, timeout_s / 5)


def encode(message: Message) -> bytes:
    return msgspec.msgpack.encode(message)


def decode(frame: bytes) -> Message | None:
    """The message in `frame`, or None if it is malformed."""
    try:
        return _decoder.decode(frame)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
