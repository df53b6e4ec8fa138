"""Runs the requests that are suspected of killing workers, one at a time and with no other in their steps.

The router is told before each begins. If the worker then dies, the router knows which request killed it, even though
it cannot see the requests of other frontends.
"""

from collections.abc import Callable

from kvrelay.core.protocol import wire
from kvrelay.workers.engine.scheduling.queues import by_key
from kvrelay.workers.engine.scheduling.scheduler import Scheduler
from kvrelay.workers.engine.sequence import Sequence

# No step begins for this long before and after a suspect, so that its notice and its last token go out before a crash.
QUIET_S = 0.025


class Isolation:
    def __init__(self, scheduler: Scheduler, clock: Callable[[], float]) -> None:
        self.waiting: dict[Sequence, None] = {}  # These are not in the scheduler yet.
        self.notices: list[tuple[bytes, wire.Message]] = []  # To be sent.
        self.quiet_until = 0.0
        self._scheduler = scheduler
        self._clock = clock
        self._suspect: Sequence | None = None
        self._others_are_due = False  # The other requests get a step between two suspects.

    def add(self, sequence: Sequence) -> None:
        sequence.source, sequence.plan = None, wire.FetchPlan()
        self.waiting[sequence] = None

    def discard(self, sequence: Sequence) -> None:
        self.waiting.pop(sequence, None)

    def holds_steps(self) -> bool:
        """Call it before each step is scheduled. True: none may be scheduled now."""
        scheduler, now = self._scheduler, self._clock()
        if (suspect := self._suspect) and (suspect.queue is None or is_cleared(suspect)):
            scheduler.isolate(None)
            self._suspect, self.quiet_until, self._others_are_due = None, now + QUIET_S, True
        if now < self.quiet_until:
            return True
        others_are_due, self._others_are_due = self._others_are_due, False
        if self._suspect or not self.waiting or (others_are_due and (scheduler.running or scheduler.waiting)):
            return False
        if not scheduler.in_flight:
            self._suspect = suspect = min(self.waiting, key=by_key)
            del self.waiting[suspect]
            scheduler.add(suspect)
            scheduler.isolate(suspect)
            self.notices.append((suspect.owner, wire.Isolated(suspect.request.key)))
            self.quiet_until = now + QUIET_S
        return True


def is_cleared(suspect: Sequence) -> bool:
    return suspect.num_output >= len(suspect.request.output) + suspect.request.isolated_tokens
