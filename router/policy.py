"""Which workers get a request."""

import random
from dataclasses import dataclass, field
from math import inf

from kvrelay.core.wire import Member, Status


@dataclass(slots=True)
class WorkerView:
    """What one router knows of a worker. All of it is soft state, which the worker's next status refreshes."""

    member: Member
    status: Status = field(default_factory=Status)
    heard_at: float = -inf
    booked: int = 0  # This router's requests, counted when they are sent, because bursts outrun statuses.
    others: int = 0  # Other routers' requests, as of the last status.

    @property
    def load(self) -> int:
        return self.booked + self.others

    def update(self, status: Status) -> None:
        self.status = status
        self.others = max(0, status.running + status.waiting - self.booked)


def least_loaded(workers: list[WorkerView], rng: random.Random) -> WorkerView | None:
    """Ties break at random, or several routers would all pick the same worker."""
    lowest = min((worker.load for worker in workers), default=None)
    return None if lowest is None else rng.choice([worker for worker in workers if worker.load == lowest])
