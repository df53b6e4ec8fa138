"""Keeps a flow from starving behind better classes, or behind much larger weights.

A flow's first sequence that gets nowhere for `patience_s` has a turn at the front of the nearest class that holds it
up, and if need be of the next. Turns are spaced so that together they take a bounded share of the worker.
"""

from dataclasses import dataclass
from math import inf

from kvrelay.workers.engine.cache.cache_manager import CacheManager
from kvrelay.workers.engine.scheduling.queues import Queues
from kvrelay.workers.engine.scheduling.shares import Account
from kvrelay.workers.engine.sequence import AGED, Sequence

_SHARE = 1 / 8  # Over time, of the rows, the blocks or the steps' tokens, whichever the turns take most of.
# These two are multiples of `patience_s`.
_TURN = 2  # From its first new token.
_WITHIN_CLASS = 12  # The wait of a flow whose class is being served. With many tenants, a fair turn is long in coming.


@dataclass(slots=True)
class _Watch:
    """The most that a flow's first sequence has had. Work that a preemption took away is no progress."""

    sequence: Sequence
    served_at: float
    length: int
    computed: int = 0


@dataclass(slots=True)
class _Turn:
    account: Account
    length: int  # Of its sequence, when it began.
    ends_at: float = inf


class Aging:
    def __init__(self, queues: Queues, cache: CacheManager, step_tokens: int) -> None:
        self._queues = queues
        self._cache = cache
        self._step_tokens = step_tokens
        self._watches: dict[Account, _Watch] = {}
        self.turns: dict[Sequence, _Turn] = {}
        self._debt_s = 0.0  # The whole worker's time that turns have had beyond their share.
        self._updated_at = 0.0

    def update(self, accounts: list[Account], now: float) -> None:
        """Call it after each update of the shares."""
        patience_s, seconds, self._updated_at = self._queues.patience_s, now - self._updated_at, now
        # A long gap is a time with only one flow, in which a turn cost nobody anything.
        self._debt_s = max(0.0, self._debt_s + min(seconds, patience_s) * self._load() - seconds * _SHARE)
        self._watches = {it: self._watch(it, it.head, now) for it in accounts if it.head}
        self._end_turns(now)
        starved, served = [], set()
        for account, watch in self._watches.items():
            if now - watch.served_at >= patience_s:
                starved.append((account, watch))
            elif watch.sequence.has_begun and watch.sequence not in self.turns:
                served.add(account.flow.priority)
        starved.sort(key=lambda it: it[1].served_at + it[0].flow.priority * _TURN * patience_s)
        for account, watch in starved:
            is_due = account.flow.priority not in served or now - watch.served_at >= _WITHIN_CLASS * patience_s
            if watch.sequence in self.turns or (is_due and not self._debt_s and self._load() < _SHARE):
                self._raise(account, watch, now)

    def _raise(self, own: Account, watch: _Watch, now: float) -> None:
        sequence, patience_s = watch.sequence, self._queues.patience_s
        classes = [account.flow.priority for account in self._watches if account.flow.priority < sequence.key.priority]
        if not classes and (sequence in self.turns or now - watch.served_at < _WITHIN_CLASS * patience_s):
            return
        watch.served_at, sequence.prefix_owner = now, None
        self._queues.rekey(sequence, priority=max(classes, default=sequence.key.priority), share=AGED)
        self.turns.setdefault(sequence, _Turn(own, len(sequence.tokens)))

    def _load(self) -> float:
        """The share of the worker that the turns take now. Room that is being freed for one counts as taken."""
        queues, cache, load = self._queues, self._cache, 0.0
        for sequence in self.turns:
            if sequence.queue is queues.running and sequence.num_computed < len(sequence.tokens) - 1:
                return 1.0
            load += max(1 / queues.num_rows, cache.most_blocks(len(sequence.tokens)) / cache.pool.num_blocks)
        return min(load, 1.0)

    def _end_turns(self, now: float) -> None:
        for sequence, turn in list(self.turns.items()):
            if len(sequence.tokens) > turn.length:
                turn.ends_at = min(turn.ends_at, now + _TURN * self._queues.patience_s)
            if sequence.queue is None or now >= turn.ends_at:
                del self.turns[sequence]
                account = turn.account
                self._queues.rekey(sequence, priority=account.flow.priority, share=account.settled + account.owed)

    def _watch(self, account: Account, head: Sequence, now: float) -> _Watch:
        watch = self._watches.get(account)
        if watch is None:
            return _Watch(head, now, len(head.tokens))
        if (last := watch.sequence) is not head:
            # After one that ended in its turn the flow is still starved, and comes after those that had none.
            if last.has_begun and last.key.share == AGED:
                return _Watch(head, max(now - self._queues.patience_s, head.arrived_at), len(head.tokens))
            return _Watch(head, now if last.has_begun else max(watch.served_at, head.arrived_at), len(head.tokens))
        # A prompt that runs gets a token of each step whatever its place, so it must have had more than that.
        has_advanced = len(head.tokens) > watch.length or head.num_computed >= watch.computed + self._step_tokens
        if has_advanced or head.queue is self._queues.importing:
            watch.served_at, watch.length = now, len(head.tokens)
            watch.computed = max(watch.computed, head.num_computed)
        return watch
