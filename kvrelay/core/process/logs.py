"""How a process of the cluster writes its log, and how a line names its request.

A record may carry `extra={"request_id": ...}`, with an HTTP request's id or a `choice_id`, and `"figures": {...}`.
"""

import json
import logging
import sys
from datetime import UTC, datetime
from typing import Any

from kvrelay.core.process.streams import lossy

_MARK = "#"  # No HTTP request's id has one.


def choice_id(request_id: str, unique: str, index: int) -> str:
    """A choice's id in the router and the workers. `unique` is needed because clients may repeat a request's id."""
    return f"{request_id}{_MARK}{unique}-{index}"


def log_as(name: str, log_format: str = "text") -> None:
    """Replaces the root logger's handlers, so it may be called again, and after Ray has set up its own."""
    # Ray Serve may have swapped `sys.stderr` for an object that wraps each line in a format of Serve's.
    handler = logging.StreamHandler(lossy(sys.__stderr__))
    handler.setFormatter(_Json(name) if log_format == "json" else _Text(name))
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    logging.captureWarnings(log_format == "json")


class _Lines(logging.Formatter):
    def __init__(self, process: str) -> None:
        super().__init__()
        self._process = process


class _Text(_Lines):
    def formatMessage(self, record: logging.LogRecord) -> str:
        request_id = _request_id(record)
        about = f" [{request_id}]" if request_id and request_id not in (record.args or ()) else ""
        figures = "".join(f" {name}={value}" for name, value in _figures(record).items())
        return f"{record.levelname} {self._process}{about}: {record.message}{figures}"


class _Json(_Lines):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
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


def _request_id(record: logging.LogRecord) -> str:
    return str(getattr(record, "request_id", "")).partition(_MARK)[0]


def _figures(record: logging.LogRecord) -> dict[str, Any]:
    return {name: value for name, value in getattr(record, "figures", {}).items() if value is not None}
