"""Weighted fair shares among the flows of each class on one worker.

Each flow has an account of its work, divided by its weight. A sequence's `share` is what that account will read once
the flow's sequences up to this one are done, as in weighted fair queueing. So within a flow the order stays as it is
with no tenants, and a flow that has had little comes first.

A sequence that has its place counts the work up to it by half. A newcomer thus takes a place from a flow that has many,
while two flows that are about even do not keep preempting each other.
"""

from dataclasses import dataclass, field

from kvrelay.core.protocol.wire import DEFAULT_FLOW, Flow
from kvrelay.workers.engine.scheduling.queues import Queues
from kvrelay.workers.engine.sequence import AGED, Sequence, ServiceKey

# In computed prompt tokens. These are about the ratios of a GPU's time.
_OUTPUT_COST = 4.0
_CACHED_COST = 0.1
# An update visits every sequence. Each call earns so many visits, so a long queue is updated less often.
_VISITS_AFTER_A_MOVE = 128
_VISITS = 8


@dataclass(slots=True, eq=False)
class Account:
    flow: Flow
    settled: float  # The work of its sequences that have ended, by weight. Only differences within a class count.
    owed: float = 0.0  # That of the others.
    sequences: dict[Sequence, None] = field(default_factory=dict)
    head: Sequence | None = None  # Its first at the last update.
    is_waiting: bool = False  # Then, some sequence waited for a place or for a step's tokens.


def _work(sequence: Sequence) -> float:
    """So far, with its whole prompt. A stream that has moved here has paid for its prompt elsewhere."""
    request = sequence.request
    prompt = len(request.prompt)
    output = len(sequence.tokens) - prompt - len(request.output)
    cached = prompt if request.output else sequence.cached_tokens if sequence.has_begun else sequence.expected_hit
    return prompt - (1 - _CACHED_COST) * cached + _OUTPUT_COST * output


def _own_place(sequence: Sequence) -> tuple[float, ...]:
    return sequence.key[2:]


class Shares:
    """While a worker has only one flow, every share is 0 and nothing is worked out."""

    def __init__(self, queues: Queues) -> None:
        self.accounts: dict[tuple[str, int], Account] = {}  # By tenant and class.
        self._queues = queues
        self._floors: dict[int, float] = {}  # By class: the lowest account among the flows that wait.
        self.is_shared = False  # Several flows are here, or lately were.
        self._num_sequences = self._visits = self._moves = 0

    def counts(self) -> list[tuple[Flow, int]]:
        """For `Status.flows`."""
        counts = [(it.flow, len(it.sequences)) for it in self.accounts.values() if it.sequences]
        return [] if len(counts) == 1 and counts[0][0] == DEFAULT_FLOW else counts

    def add(self, sequence: Sequence) -> None:
        flow = sequence.flow
        if (account := self.accounts.get(key := (flow.tenant, flow.priority))) is None:
            account = self.accounts[key] = Account(flow, self._floors.get(flow.priority, 0.0))
        elif not sequence.request.attempt:  # A new request has its tenant's newest weight.
            account.flow = flow
        account.sequences[sequence] = None
        self._num_sequences += 1
        if self.is_shared:  # It is the last of its flow until the next update.
            account.owed += _work(sequence) / flow.weight
            self._queues.rekey(sequence, share=account.settled + account.owed)

    def remove(self, sequence: Sequence) -> None:
        account = self.accounts[key := (sequence.flow.tenant, sequence.flow.priority)]
        del account.sequences[sequence]
        self._num_sequences -= 1
        if self.is_shared:
            account.settled += sequence.has_begun * _work(sequence) / account.flow.weight
        elif not account.sequences:
            del self.accounts[key]

    def update(self) -> bool:
        """Gives every sequence its share, if that is due. Returns whether it did."""
        if self.is_shared:
            self._visits += _VISITS if self._moves == self._queues.moves else _VISITS_AFTER_A_MOVE
            if self._visits < self._num_sequences:
                return False
        elif len(self.accounts) < 2:
            return False
        self._visits, self._moves = 0, self._queues.moves
        works = {account: self._measure(account) for account in self.accounts.values()}
        self._settle()
        self.is_shared = len(self.accounts) > 1
        for account in self.accounts.values():
            self._give_shares(account, works[account])
        self._queues.sort()
        return True

    def _measure(self, account: Account) -> list[tuple[Sequence, float]]:
        running, importing, weight = self._queues.running, self._queues.importing, account.flow.weight
        works = [(it, _work(it) / weight) for it in sorted(account.sequences, key=_own_place)]
        account.head = works[0][0] if works else None
        account.owed = sum(work for _, work in works)
        account.is_waiting = any(
            it.num_scheduled < len(it.tokens) - 1 if it.queue is running else it.queue is not importing
            for it in reversed(account.sequences)
        )
        return works

    def _settle(self) -> None:
        """A flow saves nothing up while it has all that it wants, and owes nothing once its whole class has."""
        lowest: dict[int, float] = {}
        for (_, priority), account in self.accounts.items():
            if account.is_waiting:
                lowest[priority] = min(account.settled, lowest.get(priority, account.settled))
        self._floors = lowest
        for (tenant, priority), account in list(self.accounts.items()):
            floor = lowest.get(priority, 0.0)
            if priority not in lowest:
                account.settled = 0.0
            elif not account.is_waiting:
                account.settled = max(account.settled, floor - account.owed)
            if not account.sequences and account.settled <= floor:
                del self.accounts[tenant, priority]

    def _give_shares(self, account: Account, works: list[tuple[Sequence, float]]) -> None:
        running, importing = self._queues.running, self._queues.importing
        share, owed = account.settled if self.is_shared else 0.0, 0.0
        for sequence, work in works:
            if self.is_shared:
                owed += work
                has_place = sequence.queue is running or sequence.queue is importing
                share = max(share, account.settled + (owed / 2 if has_place else owed))
            priority, old, choice, arrival, serial = sequence.key
            if old not in (share, AGED):
                sequence.key = ServiceKey(priority, share, choice, arrival, serial)
