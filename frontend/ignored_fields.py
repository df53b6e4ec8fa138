"""The fields and parts of a request that had no effect. Its reply names them in a header."""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar
from urllib.parse import quote

from kvrelay.core.errors import InvalidRequestError

logger = logging.getLogger(__name__)

A = TypeVar("A")
T = TypeVar("T")

HEADER = "x-kvrelay-ignored"

_MAX_NAME_CHARS = 100
_MAX_NAMES = 256  # For one request, and in the log.
_MAX_HEADER_CHARS = 2000  # nginx takes 4 KiB for all of a reply's headers.

_logged: set[str] = set()


class Ignored:
    """The ignored fields of one request. With `strict`, what the server does not know is refused instead."""

    def __init__(self, *, strict: bool) -> None:
        self.strict = strict
        self.names: dict[str, None] = {}

    def collect(self, work: Callable[[A], T], argument: A) -> T:
        """Runs `work`, and takes the notes that are made in it."""
        previous = _current.set(self)
        try:
            return work(argument)
        finally:
            _current.reset(previous)

    def headers(self) -> dict[str, str]:
        if not self.names:
            return {}
        value = ", ".join(map(_as_text, self.names))
        if len(value) > _MAX_HEADER_CHARS:
            value = value[: value.rindex(", ", 0, _MAX_HEADER_CHARS)] + ", ..."
        return {HEADER: value}


_current: ContextVar[Ignored | None] = ContextVar("ignored", default=None)


def is_strict() -> bool:
    return (ignored := _current.get()) is not None and ignored.strict


def note_ignored(name: str) -> None:
    """For what the server knows, and leaves out on purpose."""
    if (ignored := _current.get()) is not None and len(ignored.names) < _MAX_NAMES:
        ignored.names[name[:_MAX_NAME_CHARS]] = None


def note_unknown(name: str) -> None:
    name = name[:_MAX_NAME_CHARS]
    if is_strict():
        raise InvalidRequestError(f"{name} is not supported.", param=name)
    note_ignored(name)
    if name not in _logged and len(_logged) < _MAX_NAMES:
        _logged.add(name)
        logger.warning("A request has %s, which is unknown and ignored. --strict-requests refuses it.", _as_text(name))


def _as_text(name: str) -> str:
    return quote(name, safe="[]") or "%22%22"
