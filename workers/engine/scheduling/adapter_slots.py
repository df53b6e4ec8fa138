"""Decides which LoRA adapters are on the device.

A sequence has a slot for as long as it has blocks, and all those with one adapter share it. A slot that nobody uses
keeps its adapter until another needs the room, least recently used first.

When all are in use, the best sequence that lacks one is the *heir*. One slot is closed to the sequences after it, so
that it empties, and the others go on filling the batch. Its last users are preempted if they take too long.
"""

from collections import deque
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass
from itertools import chain, count
from math import inf
from typing import NamedTuple, Protocol

from kvrelay.core.protocol import wire
from kvrelay.workers.engine.scheduling.queues import Queues, by_key
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.step import NO_ADAPTER, Step


class AdapterLoad(NamedTuple):
    slot: int  # No step reads it until the load has ended.
    adapter: wire.Adapter


LoadEnded = Callable[[str | None], None]  # With the error, if there is one. Any thread may call it.


class AdapterLoader(Protocol):
    def load(self, load: AdapterLoad, ended: LoadEnded) -> None:
        """Returns at once."""


@dataclass(slots=True, eq=False)
class _Slot:
    index: int
    digest: str = ""
    loading_since: float | None = None
    taken_at: int = -1  # A serial number.


class AdapterSlots:
    def __init__(self, num_slots: int, queues: Queues, in_flight: Iterable[tuple[Step, list[Sequence]]]) -> None:
        self.loads: deque[AdapterLoad] = deque()  # To be started. Each is answered with `end_load`.
        self._slots = list(map(_Slot, range(num_slots)))
        self._by_digest: dict[str, _Slot] = {}
        self._queues = queues
        self._in_flight = in_flight
        self._by_slot: dict[int, list[Sequence]] = {}
        self._counted_at = -1
        self._heir: Sequence | None = None
        self._closed: _Slot | None = None
        self._serials = count()
        self._counts = wire.Transfers()

    def is_loaded(self, sequence: Sequence) -> bool:
        return self._slots[sequence.adapter_slot].loading_since is None

    def request(self, sequence: Sequence, now: float) -> list[Sequence] | None:
        """Returns the sequences to preempt so that this waiting one can `take` a slot. None: it must wait."""
        heir = self._heir if self._heir and self._lacks_slot(self._heir) else None
        is_behind = heir is not None and heir.key < sequence.key
        if slot := self._by_digest.get(_digest(sequence)):
            return None if is_behind and slot is self._closed else []
        idle = self._idle(users) if len(users := self._users()) < len(self._slots) else []
        if is_behind:
            return [] if len(idle) > 1 else None
        # A slot that has emptied stays closed until it is taken.
        if heir is not sequence or (self._closed and self._closed.index in users):
            self._heir, self._closed = sequence, None
        if idle:
            return []
        firsts = {it: min(map(by_key, users[it.index])) for it in self._slots if it.index in users}
        settled = [it for it in firsts if it.loading_since is None]
        if not settled or len(firsts) < len(self._slots):  # A step or a load is about to leave one idle.
            return None
        slot, patience_s = max(settled, key=firsts.__getitem__), self._queues.patience_s
        is_due = firsts[slot] > sequence.key
        if is_due or sequence.num_output or now - sequence.key.arrival >= patience_s:
            self._closed = slot
        sequence.slot_due_at = min(sequence.slot_due_at, now + patience_s) if is_due else inf
        is_urgent = firsts[slot].priority > sequence.key.priority or now >= sequence.slot_due_at
        return users[slot.index] if is_urgent else None

    def take(self, sequence: Sequence, now: float) -> None:
        """Call it when the sequence gets its blocks, and before it changes queue."""
        assert sequence.request.adapter
        if (slot := self._by_digest.get(digest := _digest(sequence))) is None:
            slot = min(self._idle(self._users()), key=lambda it: it.taken_at)
            self._by_digest.pop(slot.digest, None)
            self._by_digest[digest], slot.digest, slot.loading_since = slot, digest, now
            self.loads.append(AdapterLoad(slot.index, sequence.request.adapter))
        sequence.adapter_slot, sequence.slot_due_at, slot.taken_at = slot.index, inf, next(self._serials)

    def end_load(self, index: int, now: float, *, has_failed: bool) -> list[Sequence]:
        """Returns the sequences that cannot be served, which must be ended."""
        slot = self._slots[index]
        assert slot.loading_since is not None
        seconds, slot.loading_since = now - slot.loading_since, None
        if not has_failed:
            self._counts.done += 1
            self._counts.seconds += seconds
            return []
        self._counts.failed += 1
        del self._by_digest[slot.digest]
        slot.digest, slot.taken_at = "", -1
        return self._users().get(index, [])

    def status(self) -> wire.AdapterStatus | None:
        if not self._slots:
            return None
        return wire.AdapterStatus(len(self._slots), list(self._by_digest), len(self._users()), copy(self._counts))

    def _lacks_slot(self, sequence: Sequence) -> bool:
        queues = self._queues
        is_waiting = sequence.queue is queues.waiting or sequence.queue is queues.waiting_imports
        return is_waiting and _digest(sequence) not in self._by_digest

    def _users(self) -> dict[int, list[Sequence]]:
        """By slot. It is worked out again only after a sequence has changed queue."""
        if self._counted_at != (queues := self._queues).moves:
            self._counted_at, self._by_slot = queues.moves, {}
            for sequence in chain(queues.running, queues.suspended, queues.importing):
                if sequence.adapter_slot != NO_ADAPTER:
                    self._by_slot.setdefault(sequence.adapter_slot, []).append(sequence)
        return self._by_slot

    def _idle(self, users: dict[int, list[Sequence]]) -> list[_Slot]:
        busy = {*users, *(chunk.adapter_slot for step, _ in self._in_flight for chunk in step)}
        return [it for it in self._slots if it.index not in busy and it.loading_since is None]


def _digest(sequence: Sequence) -> str:
    assert sequence.request.adapter
    return sequence.request.adapter.digest
