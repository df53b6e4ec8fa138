"""How many requests a batch keeps open. It does no I/O, and needs nothing but the server's answers."""

from math import isfinite

_START = 64
_PER_RUNNING = 2  # One request waits behind each that runs, so a step never lacks work.
_SPARE = 32
_MOST_WITHOUT_TIMES = 512  # For a server whose replies do not say how long they waited.
_MAX_OPEN_BYTES = 2**27
_WAITING_STAGES = ("frontend_ms", "queue_ms")
_RUNNING_STAGES = ("prefill_ms", "transfer_ms", "decode_ms")


class Concurrency:
    """Each open request has a slot, which it keeps while it waits to be tried again.

    Replies steer the number of slots to twice the requests that the cluster runs at once. A 429 costs its slot: that
    request waits alone for as long as it was told, and those that the server does take are not held up.
    """

    def __init__(self, most: int) -> None:
        self._most = most
        self._limit = float(min(_START, most))
        self._bytes = 0
        self._was_refused = False  # Since the last tick.
        self.open = 0
        self.refused = 0  # Those of the open ones that are waiting after a 429.

    @property
    def limit(self) -> int:
        return int(self._limit)

    @property
    def has_room(self) -> bool:
        return self.open < self.limit and self._bytes < _MAX_OPEN_BYTES

    def take(self, size: int) -> None:
        self.open += 1
        self._bytes += size

    def release(self, size: int) -> None:
        self.open -= 1
        self._bytes -= size

    def on_reply(self, times: object) -> None:
        """`times` is the reply's `kvrelay` object. A round of replies at most doubles the limit, or halves it."""
        share = _running_share(times)
        # By Little's law, that share of the open requests is running.
        aim = _MOST_WITHOUT_TIMES if share is None else _PER_RUNNING * share * (self.open - self.refused) + _SPARE
        step = max(-0.5, min(1, (aim - self._limit) / self._limit))
        if step < 0 or not self.refused:
            self._set(self._limit + step)

    def begin_refusal(self) -> None:
        self.refused += 1
        self._was_refused = True

    def end_refusal(self) -> None:
        self.refused -= 1
        self._set(min(self._limit, self.open) - 1)

    def tick(self) -> None:
        """Call it each second. After a spell of 429s, the limit need not wait for long replies to grow back."""
        if not (self._was_refused or self.refused) and self._limit < _SPARE:
            self._set(min(_SPARE, 2 * self._limit))
        self._was_refused = False

    def _set(self, limit: float) -> None:
        self._limit = max(1, min(self._most, limit))


def _running_share(times: object) -> float | None:
    if not isinstance(times, dict):
        return None
    waiting, running = (
        sum(ms for stage in stages if isinstance(ms := times.get(stage), int | float) and ms > 0)
        for stages in (_WAITING_STAGES, _RUNNING_STAGES)
    )
    return running / total if isfinite(total := waiting + running) and total else None
