"""How a process of the cluster writes its log, and how a line names its request.

A record may carry `extra={"request_id": ...}`, with an HTTP request's id or a `choice_id`, and `"figures": {...}`.
"""

import json
import logging
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import msgspec

from kvrelay.core.process.ray_log_stream import RayLogStream

_MARK = "#"  # No HTTP request's id has one.

Figures = dict[str, Any]
Line = tuple[str, Figures]  # A request's id, and its figures. They begin with `time`, and none is None.


def choice_id(request_id: str, unique: str, index: int) -> str:
    """A choice's id in the router and the workers. `unique` is needed because clients may repeat a request's id."""
    return f"{request_id}{_MARK}{unique}-{index}"


def log_as(name: str, log_format: str = "text") -> None:
    """Replaces the root logger's handlers, so it may be called again, and after Ray has set up its own."""
    # Ray Serve may have swapped `sys.stderr` for an object that wraps each line in a format of Serve's.
    handler = logging.StreamHandler(RayLogStream(sys.__stderr__))
    handler.setFormatter(_Json(name) if log_format == "json" else _Text(name))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(log_format == "json")


def log_lines(logger: logging.Logger, message: str, lines: Sequence[Line]) -> None:
    """As `logger.info` for each line, at a fraction of the cost: it makes no records, and writes once."""
    if not (lines and logger.isEnabledFor(logging.INFO)):
        return
    match logging.root.handlers:
        case [logging.StreamHandler(formatter=_Lines() as formatter) as handler]:
            handler.stream.write(formatter.format_lines(logger.name, message, lines))
        case _:  # Somebody else has set logging up.
            for request_id, figures in lines:
                logger.info(message, extra={"request_id": request_id, "figures": figures})


def timestamp(seconds: float) -> str:
    """Of a `time.time()`, in UTC."""
    return f"{_whole_second(int(seconds))}.{int(seconds % 1 * 1000):03}+00:00"


@lru_cache(maxsize=2)
def _whole_second(second: int) -> str:
    return f"{datetime.fromtimestamp(second, UTC):%Y-%m-%dT%H:%M:%S}"


class _Lines(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process

    def format_lines(self, logger: str, message: str, lines: Sequence[Line]) -> str:
        """What `format` would give for each as a record of the level INFO, with a newline after each."""
        raise NotImplementedError


class _Text(_Lines):
    def formatMessage(self, record: logging.LogRecord) -> str:
        request_id = _request_id(record)
        about = f" [{request_id}]" if request_id and request_id not in (record.args or ()) else ""
        figures = "".join(f" {name}={value}" for name, value in _figures(record).items())
        return f"{record.levelname} {self._process}{about}: {record.message}{figures}"

    def format_lines(self, logger: str, message: str, lines: Sequence[Line]) -> str:
        start = f"INFO {self._process}"
        texts = [f"{start} [{id_}]: {message}{_template(tuple(it)) % tuple(it.values())}\n" for id_, it in lines]
        return "".join(texts)


@lru_cache(maxsize=256)
def _template(names: tuple[str, ...]) -> str:
    return "".join(f" {name}=%s" for name in names)


class _Json(_Lines):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": timestamp(record.created),
            "level": record.levelname,
            "process": self._process,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if request_id := _request_id(record):
            line["request_id"] = request_id
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line | _figures(record), default=str)

    def format_lines(self, logger: str, message: str, lines: Sequence[Line]) -> str:
        head = {"time": "", "level": "INFO", "process": self._process, "logger": logger, "message": message}
        encode, spaced = msgspec.json.encode, msgspec.json.format
        texts = [spaced(encode({**head, "request_id": id_, **figures}), indent=0) for id_, figures in lines]
        return b"\n".join([*texts, b""]).decode()


def _request_id(record: logging.LogRecord) -> str:
    return str(getattr(record, "request_id", "")).partition(_MARK)[0]


def _figures(record: logging.LogRecord) -> Figures:
    return {name: value for name, value in getattr(record, "figures", {}).items() if value is not None}
