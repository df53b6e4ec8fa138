"""A request inside one worker, and the record of one engine step."""

from dataclasses import dataclass, field

from kvrelay.core.hashing import BlockHash
from kvrelay.core.wire import FinishReason, Peer, Request


@dataclass(slots=True, eq=False)
class Sequence:
    """Lengths carry the state: `num_computed <= len(tokens) <= len(blocks) * block_size` while it runs."""

    request: Request
    owner: bytes  # The connection that its results go to.
    arrived_at: float
    source: Peer | None = None  # The worker that computes its prompt, if not this one.

    tokens: list[int] = field(init=False)  # The prompt, then the output so far.
    num_computed: int = 0  # Tokens whose KV is in `blocks`.
    num_published: int = 0  # Blocks that have been offered to the prefix cache.
    blocks: list[int] = field(default_factory=list)
    hashes: list[BlockHash] = field(default_factory=list)
    order: int = 0  # Of arrival. The oldest is served first and preempted last.
    cached_tokens: int = field(init=False)  # Prompt tokens that no worker has computed for it.
    started_at: float | None = None  # When its first step began.

    def __post_init__(self) -> None:
        self.tokens = self.request.prompt + self.request.output
        self.cached_tokens = len(self.request.prompt)

    @property
    def num_output(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    def append(self, token: int) -> FinishReason | None:
        self.tokens.append(token)
        params = self.request.params
        if token in params.stop_token_ids:
            return "stop"
        return "length" if self.num_output >= params.max_tokens else None


@dataclass(slots=True)
class Chunk:
    """Compute `sequence.tokens[start:end]`, and choose the next token if that reaches the end."""

    sequence: Sequence
    start: int
    end: int
    samples: bool


# One-token chunks come first. The sequences in a step do not change until its result is back,
# which lets another thread run it.
Step = list[Chunk]
