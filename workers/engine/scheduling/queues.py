"""The scheduler's queues, one for each state of a sequence. Each is sorted by `ServiceKey`, best first."""

from bisect import bisect_left, insort
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from operator import attrgetter
from typing import Any

from kvrelay.workers.engine.sequence import NO_ROW, Sequence

by_key = attrgetter("key")


def num_ahead(queue: list[Sequence], sequence: Sequence) -> int:
    return bisect_left(queue, sequence.key, key=by_key)


@dataclass(slots=True, eq=False)
class _Group:
    """The unfinished choices of one client's request on this worker."""

    served_at: float  # When one of its later choices last ran or was imported.
    choices: list[Sequence] = field(default_factory=list)
    num_first: int = 1  # This many count as first choices: their keys have the index 0.


class Queues:
    def __init__(self, num_rows: int, most_blocks: Callable[[int], int]) -> None:
        self.running: list[Sequence] = []  # These have a row in the batch.
        self.suspended: list[Sequence] = []  # These have blocks with their KV, and wait for a row.
        self.importing: list[Sequence] = []  # These have blocks that a hand-off or a fetch will fill.
        self.waiting: list[Sequence] = []  # These have no blocks, and will be computed here.
        self.waiting_imports: list[Sequence] = []  # These have no blocks, and will be computed by another worker.
        self.patience_s = 5.0  # How long a sequence may be passed over before it gains priority.
        self.moves = 0  # Counts the changes of queue.
        self.num_rows = num_rows
        self.free_rows = list(reversed(range(num_rows)))
        # What the waiting sequences need. These are running totals, because every status reports them.
        self.waiting_tokens = self.waiting_blocks = 0
        self._demands: dict[Sequence, tuple[int, int]] = {}
        self._most_blocks = most_blocks  # Of a sequence, by its length.
        self._groups: dict[str, _Group] = {}
        self._changed: dict[_Group, None] = {}  # Their choices' indices are out of date.
        self._next_aging = 0.0

    def add(self, sequence: Sequence) -> None:
        if group_id := sequence.request.order.group:
            group = self._groups.setdefault(group_id, _Group(sequence.arrived_at))
            insort(group.choices, sequence, key=attrgetter("request.order.choice"))
            self._changed[group] = None
        self.move(sequence, self.waiting_imports if sequence.source else self.waiting)

    def remove(self, sequence: Sequence) -> None:
        if group := self._groups.get(group_id := sequence.request.order.group):
            group.choices.remove(sequence)
            self._changed[group] = None
            if not group.choices:
                del self._groups[group_id]
        self.move(sequence, None)

    def move(self, sequence: Sequence, queue: list[Sequence] | None) -> None:
        self.moves += 1
        if sequence.queue is not None:
            del sequence.queue[num_ahead(sequence.queue, sequence)]
        if sequence.row != NO_ROW:  # The row is free at once, because a runner takes steps in order.
            self.free_rows.append(sequence.row)
        sequence.queue, sequence.row = queue, self.free_rows.pop() if queue is self.running else NO_ROW
        if queue is not None:
            insort(queue, sequence, key=by_key)
        self.recount(sequence)

    def recount(self, sequence: Sequence) -> None:
        """Updates its part of `waiting_tokens` and `waiting_blocks`."""
        old_tokens, old_blocks = self._demands.pop(sequence, (0, 0))
        tokens = blocks = 0
        is_waiting = sequence.queue is self.waiting or sequence.queue is self.waiting_imports
        if is_waiting or (sequence.queue is self.importing and sequence.is_fetching):
            tokens = 0 if sequence.source or sequence.prefix_owner else len(sequence.tokens) - sequence.expected_hit
            blocks = self._most_blocks(len(sequence.tokens) + 1) if is_waiting else 0
            self._demands[sequence] = tokens, blocks
        self.waiting_tokens += tokens - old_tokens
        self.waiting_blocks += blocks - old_blocks

    def holders_behind(self, sequence: Sequence) -> Iterator[Sequence]:
        """The sequences that hold blocks and have a worse key than this waiting one."""
        return chain(*(it[num_ahead(it, sequence) :] for it in (self.running, self.suspended, self.importing)))

    def worst_holder(self) -> Sequence:
        return max((it[-1] for it in (self.running, self.suspended, self.importing) if it), key=by_key)

    def has_place(self, sequence: Sequence) -> bool:
        """Whether it can have a row, if need be from a sequence with a worse key. Each import has a row reserved."""
        return num_ahead(self.running, sequence) + num_ahead(self.importing, sequence) < self.num_rows

    def num_choices(self, sequence: Sequence) -> int:
        """How many choices of its request can be in one step here."""
        group = self._groups.get(sequence.request.order.group)
        return min(len(group.choices), self.num_rows) if group else 1

    def rekey(self, sequence: Sequence, **changes: Any) -> None:
        if (queue := sequence.queue) is not None:
            del queue[num_ahead(queue, sequence)]
            sequence.key = sequence.key._replace(**changes)
            insort(queue, sequence, key=by_key)
            self.recount(sequence)

    def sort(self) -> None:
        """Call it after keys have been changed in place."""
        for queue in (self.running, self.suspended, self.importing, self.waiting, self.waiting_imports):
            queue.sort(key=by_key)

    def renumber_choices(self, now: float) -> None:
        """Renumbers each request's unfinished choices, so that each in its turn becomes a first choice.

        If none of its later choices has run for `patience_s`, a request gains a first choice, up to half of the batch.
        """
        if now >= self._next_aging:
            self._next_aging = now + self.patience_s / 10
            for group in self._groups.values():
                self._age(group, now)
        while self._changed:
            group, _ = self._changed.popitem()
            for position, sequence in enumerate(group.choices):
                if sequence.key.choice != (index := max(0, position + 1 - group.num_first)):
                    self.rekey(sequence, choice=index)

    def _age(self, group: _Group, now: float) -> None:
        later = group.choices[group.num_first :]
        if not later or any(it.queue is self.running or it.queue is self.importing for it in later):
            group.served_at = now
        elif now - group.served_at >= self.patience_s and group.num_first < self.num_rows // 2:
            group.served_at, group.num_first = now, group.num_first + 1
            self._changed[group] = None
