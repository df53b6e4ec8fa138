"""One line of a batch's input: what it must hold, and what is sent for it. It does no I/O."""

import zlib
from dataclasses import dataclass
from typing import Any

import msgspec

from kvrelay.core.json_input import MAX_NESTING

CustomId = str | int

_LOWEST_CLASS = {"service_tier": "flex"}
_GREETING = [{"role": "user", "content": "Hi"}]
# The routes under /v1, each with the least that it generates from.
_SMALLEST_BODIES: dict[str, dict[str, Any]] = {
    "chat/completions": {"messages": _GREETING, "max_tokens": 1},
    "completions": {"prompt": "Hi", "max_tokens": 1},
    "responses": {"input": "Hi", "max_output_tokens": 16},
    "messages": {"messages": _GREETING, "max_tokens": 1},
}
_ROUTES = {f"/v1/{route}": route for route in _SMALLEST_BODIES}
# What decides a prompt's cached blocks, in the order in which chat templates write it.
_PROMPT_FIELDS = ("model", "cache_salt", "tools", "system", "instructions", "messages", "input", "prompt")
_PIECE_BYTES = 128


class BadLineError(ValueError):
    """The message goes on from "Line 7"."""

    def __init__(self, code: str, message: str, custom_id: CustomId | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.custom_id = custom_id


@dataclass(frozen=True, slots=True)
class Request:
    custom_id: CustomId
    route: str
    body: dict[str, Any]

    @property
    def model(self) -> str | None:
        return model if isinstance(model := self.body.get("model"), str) else None

    def encode(self) -> bytes:
        """A result holds a whole reply, so none is streamed."""
        whole = {name: value for name, value in self.body.items() if name not in ("stream", "stream_options")}
        return msgspec.json.encode(whole | _LOWEST_CLASS)

    def prefix_key(self) -> bytes:
        """Two bytes for each piece of the prompt. Sorted by it, the prompts that share the most are neighbours."""
        prompt = msgspec.json.encode([self.body.get(name) for name in _PROMPT_FIELDS], order="sorted")
        starts = range(0, len(prompt) - _PIECE_BYTES + 1, _PIECE_BYTES)
        return b"".join([(zlib.crc32(prompt[at : at + _PIECE_BYTES]) >> 16).to_bytes(2) for at in starts])


def smallest_body(route: str, model: str | None) -> bytes:
    """A request that any working server answers."""
    return msgspec.json.encode(_SMALLEST_BODIES[route] | _LOWEST_CLASS | ({"model": model} if model else {}))


def parse_request(text: str, model: str | None = None) -> Request:
    """`model` replaces the line's own."""
    fields = _decode(text)
    custom_id, method, url, body = (fields.get(name) for name in ("custom_id", "method", "url", "body"))
    if custom_id is None or custom_id == "":
        raise BadLineError("missing_custom_id", "has no custom_id.")
    if not isinstance(custom_id, CustomId) or isinstance(custom_id, bool):
        raise BadLineError("invalid_custom_id", "has a custom_id that is neither a string nor a whole number.")
    if method is not None and str(method).upper() != "POST":
        raise BadLineError("invalid_method", f"has the method {_quoted(method)}. It must be POST.", custom_id)
    if not isinstance(url, str) or url not in _ROUTES:
        found = "no url" if url is None else f"the url {_quoted(url)}"
        raise BadLineError("invalid_url", f"has {found}. It must be one of {', '.join(_ROUTES)}.", custom_id)
    if not isinstance(body, dict):
        found = "no body" if body is None else "a body that is not a JSON object"
        raise BadLineError("invalid_body", f"has {found}.", custom_id)
    return Request(custom_id, _ROUTES[url], body | {"model": model} if model else body)


def _decode(text: str) -> dict[str, Any]:
    try:
        fields = msgspec.json.decode(text.encode())
        if text.count("{") + text.count("[") > MAX_NESTING:
            _check_nesting(fields)
    except UnicodeEncodeError as error:  # The input file marks bytes that it cannot decode with a surrogate.
        problem = f"has bytes that are not text, at column {error.start + 1}. Save the file as UTF-8."
        raise BadLineError("invalid_encoding", problem) from None
    except (ValueError, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)
        problem = f"is not valid JSON: {cause.removeprefix('JSON is malformed: ')}."
        raise BadLineError("invalid_json_line", f"{problem} Each line must hold one whole object.") from None
    if not isinstance(fields, dict):
        raise BadLineError("invalid_json_line", "is not a JSON object. Each line must hold one request.")
    return fields


def _check_nesting(value: object) -> None:
    """The parser's own limit varies with the stack, and a line must be as good when it is sent as when it was read."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        groups = [it.values() if isinstance(it, dict) else it for it in level if isinstance(it, dict | list)]
        if not (level := [item for group in groups for item in group]):
            return
    raise RecursionError


def _quoted(value: object) -> str:
    return msgspec.json.encode(value).decode()[:100]
