"""Takes slow grammars out of the steps' way. Like the engine, it has no I/O.

A cheap grammar's masks are worked out within each step. A sequence with a slow one sits out the steps instead, while
its guide takes the last token and works out the next mask on another thread. Its tokens are the same either way.
"""

from collections import deque

from kvrelay.core.protocol.wire import Token
from kvrelay.workers.engine.meter import Meter
from kvrelay.workers.engine.scheduler import Scheduler
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.step import CHEAP_MASK_S

# What the masks of one client's request may cost a step, beyond those of as many cheap grammars: the larger of these.
_ALLOWED_S = 0.002
_ALLOWED_SHARE = 0.2  # Of a decode step.


class GrammarWaits:
    def __init__(self, scheduler: Scheduler, decode_steps: Meter, outbox: deque[tuple[Sequence, int | None]]) -> None:
        self.tokens: dict[Sequence, Token | None] = {}  # Of those that wait: the token that the guide is taking.
        self._scheduler = scheduler
        self._decode_steps = decode_steps
        self._outbox = outbox

    def is_slow(self, sequence: Sequence) -> bool:
        if sequence.matcher is None or (excess_s := sequence.matcher.seconds - CHEAP_MASK_S) <= 0:
            return False
        allowed_s = max(_ALLOWED_S, _ALLOWED_SHARE * self._decode_steps.seconds_each)
        return excess_s * self._scheduler.queues.num_choices(sequence) > allowed_s

    def begin_if_slow(self, sequence: Sequence, token: Token) -> bool:
        """True: the token is kept back until the guide has taken it, as that may end the request."""
        if self.is_slow(sequence) and token.id not in sequence.request.params.stop_token_ids:
            self._begin(sequence, token)
            return True
        sequence.limit = sequence.max_length - 1
        return False

    def begin_for_late_masks(self, rows: frozenset[int]) -> None:
        """For rows of the oldest step in flight. Their chunks are computed again once the masks are there."""
        for chunk, sequence in zip(*self._scheduler.in_flight[0], strict=True):
            if chunk.row in rows and not sequence.discards:
                self._begin(sequence, None)

    def end(self, sequence: Sequence) -> bool:
        """Lets it sample once, with the mask that is ready. Says whether it was waiting."""
        if was_waiting := sequence in self.tokens:
            del self.tokens[sequence]
            sequence.limit = len(sequence.tokens)
        return was_waiting

    def _begin(self, sequence: Sequence, token: Token | None) -> None:
        self._scheduler.hold(sequence)
        self.tokens[sequence] = token
        self._outbox.append((sequence, token.id if token else None))
