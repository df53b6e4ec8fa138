"""The router's record of a request."""

from array import array
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from kvrelay.core.errors import RequestError
from kvrelay.core.protocol import wire
from kvrelay.core.protocol.block_hashes import BlockHash
from kvrelay.router.fleet import Booking, WorkerView
from kvrelay.router.policy import NOTHING, Needs, Route
from kvrelay.router.worker_losses import Losses

Cause = Literal["loss", "hand-over", "queue"]  # The last: it had not begun, and another worker had room.


@dataclass(slots=True)
class Relocation:
    """A request left a worker that had not finished it."""

    cause: Cause
    source: str
    began_at: float
    report: wire.Report | None = None  # As it was then. The next worker's takes its place.
    target: str | None = None  # Once it has been sent on.
    resumed_at: float | None = None  # When its next token came.


@dataclass(slots=True, eq=False)
class RequestState:
    """A request that has been accepted. Its owner is told of each change, and reads the rest from here."""

    request: wire.Request  # As last sent.
    on_tokens: Callable[[list[wire.Token], wire.FinishReason | None], None]
    on_error: Callable[[RequestError], None]
    block_hashes: list[BlockHash]  # Of its prompt's blocks.
    output: "array[int]"  # A fifth of a list's size.
    arrived_at: float  # The same for all the choices of a client's request.
    choice: int = 0  # Its index in `group`.
    report: wire.Report | None = None  # Known from the first token on.
    prompt_scores: list[wire.Token] | None = None  # Likewise, if they were asked for.
    decode_worker: str = ""  # The id of its latest one.
    migrations: int = 0
    hand_overs: int = 0  # Those of its migrations that took its KV along from a draining worker.
    relocations: tuple[Relocation, ...] = ()  # Its migrations, and its moves between queues.

    route: Route | None = None  # None while no worker has it.
    bookings: list[Booking] = field(default_factory=list)  # Until its decode worker has the whole prompt.
    last_route: Route | None = None
    handed_from: tuple[str, wire.RequestKey] | None = None  # The worker that keeps its KV for it, until its next token.
    expected_hit: int = 0  # Prompt tokens that the index showed as cached where its first attempt was prefilled.
    beside: "RequestState | None" = None  # An earlier choice for the same prompt, whose workers it is first sent to.
    group: "list[RequestState]" = field(default_factory=list)  # All the choices of its client's request, if several.
    held: bool = False  # Not sent yet, because enough of its group waits on the workers already.
    paused: bool = False
    sent_at: float = 0.0
    token_at: float | None = None  # When its last token came. A pause clears it, since the client caused that gap.
    heard_at: float = 0.0  # When its worker last reported on it or, with no route, when it lost its route.
    losses: Losses = field(default_factory=Losses)

    @property
    def flow(self) -> wire.Flow:
        return self.request.order.flow

    @property
    def needs(self) -> Needs:
        adapter, images = self.request.adapter, self.request.images
        return Needs(adapter.digest if adapter else "", bool(images)) if adapter or images else NOTHING

    def note_relocation(self, cause: Cause, now: float) -> None:
        self.relocations += (Relocation(cause, self.decode_worker, now, self.report),)

    @property
    def num_tokens(self) -> int:
        return len(self.request.prompt) + len(self.output)

    @property
    def lost_worker(self) -> WorkerView | None:
        """A worker that it still needs, and that is gone."""
        if (route := self.route) is None:
            return None
        if not route.decode.live:
            return route.decode
        return route.prefill if route.prefill and self.bookings and not route.prefill.live else None


def shared_workers(states: list[RequestState]) -> set[WorkerView]:
    """The workers that these requests have lost, and that had more than one, from any frontend, on any rank."""
    counts = Counter(state.lost_worker for state in states)
    return {worker for worker in counts if worker and sum(max(counts[it], it.requests) for it in worker.ranks) > 1}
