"""A request's state inside one worker: its tokens, its blocks and its place in the order of service."""

from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from kvrelay.core.protocol.block_hashes import BlockHash
from kvrelay.core.protocol.wire import Fetched, FetchPlan, Flow, Peer, Request, Token
from kvrelay.workers.engine.held_blocks import HeldBlocks
from kvrelay.workers.engine.step import (
    LENGTH,
    NO_ADAPTER,
    STOP,
    Chunk,
    Draft,
    EncodedImage,
    Finish,
    GrammarMatcher,
    History,
)
from kvrelay.workers.engine.token_counts import TokenCounts

NO_ROW = -1
ISOLATED = -1  # The `priority` of an isolated sequence, which sorts it before all others.
AGED = -inf  # The `share` of one that waiting has raised.
MOST_FETCHES = 4  # Before one admission. In a full pool, other sequences may evict what a fetch has brought.

_NO_DRAFT, _NOTHING = Draft(0), range(0)


class ServiceKey(NamedTuple):
    """The order of service: the lowest is served first, and the highest is preempted first."""

    priority: int  # Its class, unless waiting has raised it.
    share: float  # Its tenant's work on this worker, up to this sequence and by weight.
    choice: int  # Its index within its client's request.
    arrival: float  # When it reached the frontend, on this worker's clock.
    serial: int = 0  # Counts arrivals in the scheduler, so that no two keys are equal.


@dataclass(slots=True, eq=False)
class Sequence:
    """While it runs, `num_computed <= num_scheduled <= blocks.room`.

    `num_scheduled` can exceed `len(tokens)`, because a step may take as input a token that is still being sampled.
    It counts every draft in flight, and falls again by those that are rejected.
    """

    request: Request
    owner: bytes  # The connection that its results go to.
    arrived_at: float
    source: Peer | None = None  # The worker that computes its prompt, if not this one.
    plan: FetchPlan = field(default_factory=FetchPlan)  # It loses its donor once that has been tried.
    prefill_plan: FetchPlan = field(default_factory=FetchPlan)  # For `source`.

    tokens: list[int] = field(init=False)  # The prompt, then the output so far.
    num_computed: int = 0  # Tokens whose KV is in `blocks`.
    num_scheduled: int = 0  # Those, and the ones in steps that are in flight.
    max_length: int = field(init=False)  # The most tokens that it can come to have on this worker.
    # It is scheduled while `num_scheduled` is below this. 0 while it waits for its grammar.
    limit: int = field(init=False)
    ready_until: float = inf  # Beyond this position it lacks an image's embeddings, or from 0 on its adapter.
    whole_until: int = 0  # Its next chunk cannot end before this, which is the end of an image.
    adapter_slot: int = NO_ADAPTER  # While it has blocks.
    discards: bool = False  # What the steps in flight compute for it is not wanted.
    takes_drafts: bool = True
    queue: "list[Sequence] | None" = field(default=None, repr=False)  # The scheduler's queue that it is in.
    row: int = NO_ROW  # In the runner's persistent arrays, while it runs.
    num_cached_blocks: int = 0  # Its leading blocks that have been offered to the prefix cache.
    blocks: HeldBlocks = field(default_factory=HeldBlocks)
    hashes: list[BlockHash] = field(default_factory=list)  # The block hashes of its full blocks.
    key: ServiceKey = field(init=False)
    num_lacking: int = 0  # While it waits: the blocks that it needs beyond its last prefix-cache hit.
    queued_at: int = 0  # This and the next are serial numbers, which show who passed whom.
    admitted_at: int = 0
    stalled_at: float = inf  # Since then, it could have fitted by preempting the sequences that passed it.
    slot_due_at: float = inf  # From then on, it may preempt those that passed it and have the slot that it needs.
    cached_tokens: int = field(init=False)  # Prompt tokens that no worker has computed for it.
    expected_hit: int = 0  # Its tokens that it should not have to compute.
    fetches_left: int = MOST_FETCHES
    may_load: bool = True  # From the host and the disk.
    fetched: Fetched = field(default_factory=Fetched)  # May exceed `cached_tokens`.
    started_at: float | None = None  # When its first step began.
    matcher: GrammarMatcher | None = None  # If it has a grammar, this is set before it is scheduled.
    all_seen: TokenCounts = field(default_factory=TokenCounts)  # For the repetition penalty.
    output_seen: TokenCounts = field(default_factory=TokenCounts)  # For the presence and frequency penalties.
    prompt_scores: list[Token] = field(default_factory=list)  # Entry i is of prompt token i + 1.
    # A sequence that is about to cache most of this one's prompt, and a block of it to wait for.
    prefix_owner: "tuple[Sequence, int] | None" = None
    has_waited: bool = False  # For a prefix owner that was not just fetching.

    def __post_init__(self) -> None:
        self.tokens = self.request.prompt + self.request.output
        self.cached_tokens = len(self.request.prompt)
        self.max_length = len(self.request.prompt) + self.request.params.max_tokens
        self.limit = self.max_length - 1
        order = self.request.order
        self.key = ServiceKey(order.flow.priority, 0.0, order.choice, self.arrived_at - order.age_s)

    @property
    def flow(self) -> Flow:
        return self.request.order.flow

    @property
    def num_output(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def has_begun(self) -> bool:
        """This worker, or a prefill worker for it, has computed some of it."""
        return self.started_at is not None or self.num_output > len(self.request.output)

    @property
    def is_fetching(self) -> bool:
        """Blocks are on their way into the prefix cache for it. It then queues again, and finds them there."""
        return bool(self.blocks.reserved)

    @property
    def unscored(self) -> range:
        """The positions whose logits are still wanted for the prompt's log probabilities."""
        if not self.request.params.score_prompt or self.num_output:
            return range(0)
        return range(len(self.prompt_scores), len(self.request.prompt) - 1)

    @property
    def needs_history(self) -> bool:
        """Whether a grammar or a penalty needs its last token on the host before the next can be sampled."""
        p = self.request.params
        return bool(self.matcher or p.repetition_penalty != 1 or p.presence_penalty or p.frequency_penalty)

    def running_ms(self, now: float) -> float:
        assert self.started_at is not None
        return (now - self.started_at) * 1000

    def history(self) -> History:
        p, start = self.request.params, len(self.request.prompt)
        counted = p.presence_penalty or p.frequency_penalty
        return History(
            self.matcher,
            self.all_seen.read(self.tokens) if p.repetition_penalty != 1 else None,
            self.output_seen.read(self.tokens, start) if counted else None,
        )

    def chunk(
        self, start: int, end: int, samples: bool, scored: range = range(0), images: tuple[EncodedImage, ...] = ()
    ) -> Chunk:
        own = self.request, self.row, start, end, tuple(self.tokens[start:end]), self.blocks.tables
        return Chunk(*own, samples, scored, adapter_slot=self.adapter_slot, images=images)

    def decode_chunk(self, start: int, draft: Draft = _NO_DRAFT) -> Chunk:
        """Of its last token, or of the one that a step in flight will sample."""
        slack, (length, drafts, source) = start - len(self.tokens), draft
        tokens, slack = ((self.tokens[start],), 0) if slack < 0 else ((), slack)
        return Chunk(
            self.request, self.row, start, start + 1, tokens, self.blocks.tables, True, _NOTHING, length, drafts, slack,
            source, self.adapter_slot,
        )  # fmt: skip

    def append(self, token: int) -> Finish | None:
        """Returns the finish reason if the request ends here. After an error, the token must not reach the client."""
        params = self.request.params
        self.tokens.append(token)
        if token in params.stop_token_ids:
            return STOP
        if self.matcher and (failure := self.matcher.advance(token)):
            return failure
        return self.natural_finish() or (LENGTH if self.num_output >= params.max_tokens else None)

    def natural_finish(self) -> Finish | None:
        """The finish reason if its grammar allows no more text. Stop tokens and `max_tokens` play no part."""
        return STOP if self.matcher and self.matcher.complete else None
