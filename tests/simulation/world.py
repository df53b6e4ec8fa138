"""Virtual time, the run's only source of chance, and the record of what happened."""

import heapq
import random
from collections import Counter
from dataclasses import dataclass
from itertools import count


class ViolationError(AssertionError):
    """A promise was broken."""


@dataclass(slots=True)
class Fault:
    kind: str
    seat: str  # Whom it hit. A process and its replacements share a seat.
    start: float
    end: float


class World:
    def __init__(self, seed, trace=None):
        self.now = 0.0
        self.rng = random.Random(seed)
        self.trace = trace  # Takes each line, if anyone wants them.
        self.counts = Counter()
        self.faults = []
        self.is_disturbed = False  # There has been a fault, however long ago.
        self._events = []
        self._order = count()

    def clock(self):
        return self.now

    def after(self, delay, action, *args):
        heapq.heappush(self._events, (self.now + delay, next(self._order), action, args))

    def advance(self, seconds):
        events, end = self._events, self.now + seconds
        while events and events[0][0] <= end:
            self.now, _, action, args = heapq.heappop(events)
            action(*args)
        self.now = end

    def log(self, who, text):
        if self.trace:
            self.trace(f"{self.now:9.4f} {who:<10} {text}")

    def reach(self, path, who, detail=""):
        self.counts[path] += 1
        self.log(who, f"[{path}] {detail}")

    def fault(self, kind, seat, seconds=0.0, detail=""):
        self.reach(f"fault: {kind}", seat, detail)
        self.is_disturbed = True
        self.faults.append(fault := Fault(kind, seat, self.now, self.now + seconds))
        return fault

    def faults_since(self, moment):
        return [fault for fault in self.faults if fault.end >= moment]

    @property
    def calm_at(self):
        """When the last fault so far is over."""
        return max((fault.end for fault in self.faults), default=0.0)


class Process:
    """What it is due to do waits while it is frozen, and is lost when it dies."""

    def __init__(self, world, seat, name):
        self.world, self.seat, self.name = world, seat, name
        self.address = f"tcp://{name}:1"  # Only a name here, but workers check its form.
        self.alive = True
        self.frozen = False
        self._overdue = []

    def after(self, delay, action, *args):
        self.world.after(delay, self.do, action, *args)

    def do(self, action, *args):
        if self.frozen:
            self._overdue.append((action, args))
        elif self.alive:
            action(*args)

    def freeze(self, seconds):
        self.frozen = True
        self.world.after(seconds, self._thaw)

    def _thaw(self):
        self.frozen = False
        if self.alive:
            self.world.log(self.name, "wakes")
        overdue, self._overdue = self._overdue, []
        for action, args in overdue:
            self.do(action, *args)
