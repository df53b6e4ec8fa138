"""One line of a batch's output, and the totals over such lines. It does no I/O."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from kvrelay.cli.batch.requests import CustomId

_ID_PREFIX = "batch_req_"
# JSON allows these in a string, but some readers, such as Python's `splitlines`, end a line at them.
_LINE_BREAKS = {character.encode(): b"\\u%04x" % ord(character) for character in "\x85\u2028\u2029"}
_MAX_CAUSES = 20


class Response(msgspec.Struct):
    status_code: int
    request_id: str | None
    body: Any


class Failure(msgspec.Struct):
    code: str
    message: str


class Result(msgspec.Struct):
    id: str
    custom_id: CustomId | None
    response: Response | None  # None if the server gave no answer, or was not asked.
    error: Failure | None

    def encode(self) -> bytes:
        line = msgspec.json.encode(self)
        for character, escape in _LINE_BREAKS.items():
            line = line.replace(character, escape)
        return line + b"\n"

    @property
    def line_id(self) -> bytes:
        """Raises ValueError unless `result_id` could have made the id."""
        return bytes.fromhex(self.id.removeprefix(_ID_PREFIX))


decode_result = msgspec.json.Decoder(Result).decode


def result_id(line_id: bytes) -> str:
    return _ID_PREFIX + line_id.hex()


def opening(line_id: bytes) -> bytes:
    """The bytes with which that line's result begins."""
    return b'{"id":"%b"' % result_id(line_id).encode()


@dataclass(slots=True)
class Cause:
    count: int
    example: str


@dataclass(slots=True)
class Totals:
    succeeded: int = 0
    failed: int = 0
    prompt_tokens: int = 0  # With the cached ones.
    cached_tokens: int = 0
    output_tokens: int = 0
    causes: dict[str, Cause] = field(default_factory=dict)  # By the error's code.

    @property
    def done(self) -> int:
        return self.succeeded + self.failed

    def add(self, result: Result) -> None:
        if result.error:
            self.failed += 1
            code = result.error.code
            if code not in self.causes and len(self.causes) >= _MAX_CAUSES:
                code = "other"
            self.causes.setdefault(code, Cause(0, result.error.message)).count += 1
            return
        self.succeeded += 1
        usage = _at(result.response and result.response.body, "usage")
        # Messages leaves the cached tokens out of `input_tokens`, and Responses does not.
        beside = _count(usage, "cache_read_input_tokens")
        self.prompt_tokens += (_count(usage, "prompt_tokens") or _count(usage, "input_tokens")) + beside
        self.output_tokens += _count(usage, "completion_tokens") or _count(usage, "output_tokens")
        details = _at(usage, "prompt_tokens_details") or _at(usage, "input_tokens_details")
        self.cached_tokens += beside or _count(details, "cached_tokens")


def _at(value: object, name: str) -> object:
    return value.get(name) if isinstance(value, dict) else None


def _count(value: object, name: str) -> int:
    return count if isinstance(count := _at(value, name), int) else 0
