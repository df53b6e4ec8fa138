"""Traces in Mooncake's format: JSON Lines of arrival times, lengths and shared prefixes, with no text."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from kvrelay.core.errors import StartupError

TRACE_BLOCK_TOKENS = 512

_Length = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]


@dataclass(frozen=True, slots=True)
class TraceRequest:
    """Each hash id covers `TRACE_BLOCK_TOKENS` of the prompt, the last perhaps fewer. Equal ids mean equal text.

    Tokens that no id covers are shared with no other request.
    """

    timestamp_ms: float
    input_length: int
    output_length: int
    hash_ids: tuple[int, ...]


class _Line(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=0)]
    input_length: _Length
    output_length: _Length
    hash_ids: tuple[int, ...] | None = None


def read_trace(path: Path) -> list[TraceRequest]:
    """The requests in order of time. Those with equal times keep the file's order."""
    requests = []
    for number, line in enumerate(_read_text(path).split("\n"), 1):
        if line.strip():
            try:
                requests.append(_parse(line))
            except (ValueError, RecursionError) as error:
                cause = str(error).replace("`$.", "`").rstrip(".")
                raise StartupError(f"{path}, line {number}: {cause}.") from None
    if not requests:
        raise StartupError(f"{path} holds no requests.")
    return sorted(requests, key=lambda request: request.timestamp_ms)


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartupError(f"Cannot read the trace {path}: {error.strerror}.") from None
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        number = error.object[: error.start].decode(error.encoding, "replace").count("\n") + 1
        raise StartupError(f"{path}, line {number}: This is not {error.encoding.upper()} text.") from None


def _parse(text: str) -> TraceRequest:
    line = msgspec.json.decode(text, type=_Line)
    hash_ids = line.hash_ids or ()
    # A trace with smaller blocks would otherwise be replayed with far too much sharing.
    if len(hash_ids) > (most := -(-line.input_length // TRACE_BLOCK_TOKENS)):
        raise ValueError(
            f"`hash_ids` has {len(hash_ids)} ids, but {line.input_length} tokens make only {most} "
            f"block(s) of {TRACE_BLOCK_TOKENS}"
        )
    return TraceRequest(line.timestamp, line.input_length, line.output_length, hash_ids)
