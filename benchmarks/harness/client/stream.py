"""Parses a reply's server-sent events: bytes and their arrival times in, text and timings out. It does no I/O."""

import time
from collections.abc import Callable
from typing import Any

import msgspec

from kvrelay.benchmarks.records.results import SOURCES

_MAX_EVENT_BYTES = 16 * 2**20
_MAX_MESSAGE_CHARACTERS = 400


class ReplyError(RuntimeError):
    """The server gave no whole reply. The message is one line for the user, and may quote the server."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # None unless the server refused the request.


class _Delta(msgspec.Struct, gc=False):
    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[Any] | None = None


class _Choice(msgspec.Struct, gc=False):
    delta: _Delta | None = None
    text: str | None = None
    token_ids: list[Any] | None = None
    finish_reason: str | None = None


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptDetails | None = None

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else None


class _Chunk(msgspec.Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: Usage | None = None
    kvrelay: dict[str, Any] | None = None
    error: Any = None
    object: str | None = None


_decode_chunk = msgspec.json.Decoder(_Chunk).decode
_NO_DELTA = _Delta()


class Reply:
    """One reply so far. Keep-alives and chunks that hold only a role are not output, and move no time."""

    def __init__(self, on_output: Callable[[str, str], None] | None = None) -> None:
        """`on_output` gets each chunk's reasoning and text."""
        self.first_at: float | None = None
        self.second_at: float | None = None
        self.last_at: float | None = None
        self.finish_reason: str | None = None
        self.usage = Usage()
        self.report: dict[str, Any] | None = None  # The reply's `kvrelay` object.
        self.done = False
        self.outputs = 0  # Chunks with text, reasoning or a tool call.
        self.token_ids: list[int] = []  # Only if the request set `return_token_ids`.
        self.token_times: list[float] = []  # When each of those came.
        self._on_output = on_output
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._unfinished_line = b""
        self._event = b""

    @property
    def text(self) -> str:
        return "".join(self._text)

    @property
    def reasoning(self) -> str:
        return "".join(self._reasoning)

    @property
    def cached_from(self) -> dict[str, int] | None:
        """Its cached tokens by source. None unless the server gave a count for each."""
        given = (self.report or {}).get("cached_from")
        if isinstance(given, dict) and all(type(given.get(it)) is int and 0 <= given[it] < 2**63 for it in SOURCES):
            return {source: given[source] for source in SOURCES}
        return None

    def count_output_tokens(self, limit: int | None) -> int:
        """Without usage it is an estimate: the limit if the reply hit it, or else the count of chunks or of words."""
        if self.usage.completion_tokens is not None:
            return self.usage.completion_tokens
        if self.finish_reason == "length" and limit:
            return limit
        return max(self.outputs, len(self.reasoning.split()) + len(self.text.split()))

    def feed(self, data: bytes, now: float) -> None:
        *lines, self._unfinished_line = (self._unfinished_line + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:"):
                self._event += line[5:] + b"\n"
            elif line in (b"", b"\r"):
                event, self._event = self._event.strip(), b""
                if event and not self.done:
                    self._take(event, now)
        if len(self._unfinished_line) + len(self._event) > _MAX_EVENT_BYTES:
            raise ReplyError(f"The server sent an event of over {_MAX_EVENT_BYTES >> 20} MiB.")

    def close(self, now: float) -> None:
        """At the stream's end. Some servers send no [DONE], and some no finish reason, but none leaves out both."""
        if self._unfinished_line.strip().endswith(b"[DONE]") or not self._unfinished_line:
            self.feed(b"\n\n", now)
        cut_in_an_event = not self.done and self._unfinished_line
        if cut_in_an_event or not (self.finish_reason or (self.done and self.outputs)):
            raise ReplyError("The stream ended before the reply did.")

    def _take(self, event: bytes, now: float) -> None:
        if event == b"[DONE]":
            self.done = True
            return
        try:
            chunk = _decode_chunk(event)
        except (ValueError, RecursionError) as error:
            raise ReplyError(f"The server sent a chunk that is not in OpenAI's format: {error}.") from None
        if chunk.error or chunk.object == "error":
            raise ReplyError(f"The reply failed: {server_message(event)}")
        self.usage = chunk.usage or self.usage
        self.report = chunk.kvrelay or self.report
        for choice in chunk.choices or ():
            delta = choice.delta or _NO_DELTA
            reasoning, text = delta.reasoning_content or delta.reasoning or "", delta.content or choice.text or ""
            if reasoning or text or delta.tool_calls:
                self._add_output(reasoning, text, now)
            if choice.token_ids:
                self.token_ids += choice.token_ids
                self.token_times += [now] * len(choice.token_ids)
            if choice.finish_reason in ("abort", "error"):
                raise ReplyError(f"The server ended the reply with the finish reason {choice.finish_reason}.")
            self.finish_reason = choice.finish_reason or self.finish_reason

    def _add_output(self, reasoning: str, text: str, now: float) -> None:
        self.outputs += 1
        if self.outputs == 1:
            self.first_at = now
        elif self.outputs == 2:
            self.second_at = now
        self.last_at = now
        self._reasoning.append(reasoning)
        self._text.append(text)
        if self._on_output:
            self._on_output(reasoning, text)


class Recording:
    """Takes a stream in place of a `Reply`, and parses it only afterwards, to leave the CPU to the measured server."""

    done = False

    def __init__(self) -> None:
        self.sent_at = time.perf_counter()
        self.pieces: list[tuple[float, bytes]] = []

    def feed(self, data: bytes, now: float) -> None:
        self.pieces.append((now, data))

    def close(self, now: float) -> None:
        """`check` finds a stream that ended early."""

    def parse(self) -> Reply:
        reply = Reply()
        for arrival, data in self.pieces:
            reply.feed(data, arrival)
        return reply

    def token_times(self) -> list[float]:
        return self.parse().token_times

    def report(self) -> dict[str, Any]:
        return self.parse().report or {}

    def check(self, input_tokens: int, output_tokens: int, cached_tokens: int | None = 0) -> None:
        """Raises unless the server did all of the work. With `cached_tokens` None, the prompt may be in its cache."""
        usage = self.parse().usage
        if (counts := (usage.prompt_tokens, usage.completion_tokens)) != (input_tokens, output_tokens):
            raise RuntimeError(f"A reply has {counts} tokens in and out, not {(input_tokens, output_tokens)}.")
        if cached_tokens not in (None, cached := usage.cached_tokens or 0):
            raise RuntimeError(f"{cached} tokens of a prompt were found in the cache, not {cached_tokens}.")


def server_message(body: bytes) -> str:
    """The message in an error's body, on one short line."""
    try:
        parsed = msgspec.json.decode(body)
    except (ValueError, RecursionError):
        parsed = None
    match parsed:
        case {"error": {"message": str(text)}} | {"error": str(text)} | {"message": str(text)} | {"detail": str(text)}:
            pass
        case _:
            text = body.decode(errors="replace")
    line = " ".join(text.split())
    # Shorten it between words: half of a quoted API key would escape redaction.
    return line if len(line) <= _MAX_MESSAGE_CHARACTERS else line[:_MAX_MESSAGE_CHARACTERS].rpartition(" ")[0] + " ..."
