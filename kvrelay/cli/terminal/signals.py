"""The signals that stop a command which runs a cluster."""

import signal
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

_NUMBERS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class StopSignals:
    """Counts stop signals. They interrupt only what runs through `interruptible`, and so never a clean-up."""

    def __init__(self) -> None:
        self._count = 0
        self._limit: int | None = None

    def __enter__(self) -> "StopSignals":
        for number in _NUMBERS:
            # Under nohup, a hang-up stays ignored.
            if number != signal.SIGHUP or signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._receive)
        return self

    def __exit__(self, *_: object) -> None:
        for number in _NUMBERS:  # Python restores the default action as it exits, unless a signal is ignored.
            signal.signal(number, signal.SIG_IGN)

    def interruptible(self, work: Callable[[], T], by_signal: int = 1) -> T:
        """Raises KeyboardInterrupt once that many have come, before or during the work."""
        try:
            self._limit = by_signal
            self._check()
            return work()
        finally:
            self._limit = None

    def _receive(self, number: int, _: object) -> None:
        # A terminal that closes sends two hang-ups, the shell's and the kernel's, so hang-ups count only once.
        self._count = max(self._count, 1) if number == signal.SIGHUP else self._count + 1
        self._check()

    def _check(self) -> None:
        if self._limit is not None and self._count >= self._limit:
            raise KeyboardInterrupt
