"""Cooperative cancellation of work on a thread. Outside `Cancellation.run`, the checks do nothing.

The exceptions derive from `BaseException`, so that handlers of a template's or a plug-in's errors let them pass.
"""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


class WorkCancelled(BaseException):
    """Nobody waits for the result any more."""


class WorkTooLarge(BaseException):
    """The work must start again on the thread that is kept for large work."""


@dataclass(slots=True)
class Cancellation:
    may_be_large: bool
    is_requested: bool = False  # Any thread may set it.

    def run(self, work: Callable[[], T]) -> T:
        token = _current.set(self)
        try:
            return work()
        finally:
            _current.reset(token)


_current: ContextVar[Cancellation | None] = ContextVar("cancellation", default=None)


def stop_if_cancelled() -> None:
    if (current := _current.get()) and current.is_requested:
        raise WorkCancelled


def declare_large() -> None:
    """Call it before a step that takes seconds, or memory of the order of 100 MB."""
    if (current := _current.get()) and not current.may_be_large:
        raise WorkTooLarge
