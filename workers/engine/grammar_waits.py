"""Keeps slow grammars from delaying the other requests in a step.

A cheap grammar's masks are computed within each step. A sequence with a slow one skips steps instead, while its
grammar matcher takes the last token and computes the next mask on another thread. Its tokens are the same either way.
"""

from collections import deque

from kvrelay.core.protocol.wire import Token
from kvrelay.workers.engine.meter import Meter
from kvrelay.workers.engine.scheduling.scheduler import Scheduler
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.step import CHEAP_MASK_S

# A request is slow if its masks cost a step more than cheap ones would, by the larger of these two.
_ALLOWED_S = 0.002
_ALLOWED_SHARE = 0.2  # Of a decode step.


class GrammarWaits:
    def __init__(self, scheduler: Scheduler, decode_steps: Meter, outbox: deque[tuple[Sequence, int | None]]) -> None:
        self.tokens: dict[Sequence, Token | None] = {}  # For each waiting sequence, the token that its matcher takes.
        self._scheduler = scheduler
        self._decode_steps = decode_steps
        self._outbox = outbox

    def is_slow(self, sequence: Sequence) -> bool:
        if sequence.matcher is None or (excess_s := sequence.matcher.seconds - CHEAP_MASK_S) <= 0:
            return False
        allowed_s = max(_ALLOWED_S, _ALLOWED_SHARE * self._decode_steps.seconds_each)
        return excess_s * self._scheduler.queues.num_choices(sequence) > allowed_s

    def begin_if_slow(self, sequence: Sequence, token: Token) -> bool:
        """True: the token is held back until the matcher has taken it, as that may end the request."""
        if self.is_slow(sequence) and token.id not in sequence.request.params.stop_token_ids:
            self._begin(sequence, token)
            return True
        sequence.limit = sequence.max_length - 1
        return False

    def begin_for_late_masks(self, rows: frozenset[int]) -> None:
        """`rows` are of the oldest step in flight. Their chunks are computed again once their masks are ready."""
        for chunk, sequence in zip(*self._scheduler.in_flight[0], strict=True):
            if chunk.row in rows and not sequence.discards:
                self._begin(sequence, None)

    def end(self, sequence: Sequence) -> bool:
        """Lets it sample once, with the mask that is ready. Returns whether it was waiting."""
        if was_waiting := sequence in self.tokens:
            del self.tokens[sequence]
            sequence.limit = len(sequence.tokens)
        return was_waiting

    def _begin(self, sequence: Sequence, token: Token | None) -> None:
        self._scheduler.hold(sequence)
        self.tokens[sequence] = token
        self._outbox.append((sequence, token.id if token else None))
