"""Keeps a flow from starving behind better classes, or behind much larger weights.

A flow's first sequence that gets nowhere for `patience_s` goes to the front of the nearest class that holds it up, and
if need be of the next. It stays there to its end. Only a few are raised at a time, and their prompts are spaced out.
"""

from dataclasses import dataclass
from math import inf

from kvrelay.workers.engine.scheduling.queues import Queues
from kvrelay.workers.engine.scheduling.shares import Account
from kvrelay.workers.engine.sequence import AGED, Sequence

_ROWS_SHARE = 1 / 8  # For raised sequences.
_TIME_SHARE = 1 / 10  # For their prompts.


@dataclass(slots=True)
class _Watch:
    """The most that a flow's first sequence has had. Work that a preemption took away is no progress."""

    sequence: Sequence
    served_at: float
    length: int
    computed: int = 0


class Aging:
    def __init__(self, queues: Queues, step_tokens: int) -> None:
        self._queues = queues
        self._step_tokens = step_tokens
        self._watches: dict[Account, _Watch] = {}
        self._raised: list[Sequence] = []
        self._starting: Sequence | None = None  # The last that was raised, until its prompt is computed.
        self._started_at = inf
        self._next_at = 0.0

    def update(self, accounts: list[Account], now: float) -> None:
        """Call it after each update of the shares."""
        queues = self._queues
        self._watches = {it: self._watch(it, it.head, now) for it in accounts if it.head}
        self._raised = [sequence for sequence in self._raised if sequence.queue is not None]
        self._follow_start(now)
        starved = [it for it in self._watches.values() if now - it.served_at >= queues.patience_s]
        for watch in sorted(starved, key=lambda it: it.sequence.key.arrival):
            is_raised = (sequence := watch.sequence).key.share == AGED
            has_room = len(self._raised) < max(1, int(_ROWS_SHARE * queues.num_rows))
            if not (is_raised or (has_room and self._starting is None and now >= self._next_at)):
                continue
            rivals = {account.flow.priority for account, it in self._watches.items() if it is not watch}
            if classes := [it for it in rivals if it <= sequence.key.priority - is_raised]:
                watch.served_at = now
                sequence.prefix_owner = None
                queues.rekey(sequence, priority=max(classes), share=AGED)
                if not is_raised:
                    self._raised.append(sequence)
                    self._starting, self._started_at = sequence, inf

    def _watch(self, account: Account, head: Sequence, now: float) -> _Watch:
        watch = self._watches.get(account)
        if watch is None or watch.sequence is not head:
            last = watch.sequence if watch else None
            # After one that had to be raised, the flow is still starved.
            was_served = last is None or (last.has_begun and last.key.share != AGED)
            return _Watch(head, now if was_served else head.arrived_at, len(head.tokens))
        # A prompt that runs gets a token of each step whatever its place, so it must have had more than that.
        has_advanced = len(head.tokens) > watch.length or head.num_computed >= watch.computed + self._step_tokens
        if has_advanced or head.queue is self._queues.importing:
            watch.served_at, watch.length = now, len(head.tokens)
            watch.computed = max(watch.computed, head.num_computed)
        return watch

    def _follow_start(self, now: float) -> None:
        if (sequence := self._starting) is None:
            return
        if sequence.queue is self._queues.running:
            self._started_at = min(self._started_at, now)
        is_decoding = sequence.queue is self._queues.running and sequence.num_computed >= len(sequence.tokens) - 1
        if is_decoding or sequence.queue is None or sequence.source:  # A prefill worker spaces its own prompts.
            self._starting, self._next_at = None, now + max(0.0, now - self._started_at) * (1 / _TIME_SHARE - 1)
