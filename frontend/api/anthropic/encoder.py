"""Writes a reply as content blocks. A whole reply is built from the stream's own events."""

from collections.abc import Iterator
from typing import Any

import msgspec

from kvrelay.core.errors import RequestError
from kvrelay.core.json_input import decode_object
from kvrelay.frontend.api.anthropic.errors import error_body
from kvrelay.frontend.api.anthropic.signatures import signature
from kvrelay.frontend.output.events import Call, Delta, Finish, Part, Usage
from kvrelay.frontend.parsing.reasoning import Thought

Event = dict[str, Any]


class _Blocks:
    """Parts in, block events out. One block is open at a time, and a closed one cannot be added to."""

    def __init__(self, hides_thinking: bool) -> None:
        self._hides_thinking = hides_thinking
        self._index = -1
        self._open: str | None = None
        self._hidden: list[str] = []
        self._postponed: list[Thought] = []  # Reasoning that came in a call, whose arguments may go on.

    def push(self, delta: Delta) -> Iterator[Event]:
        for part in delta.parts:
            if isinstance(part, Call) and part.name is None:
                yield self._delta("input_json_delta", partial_json=part.arguments)
            elif isinstance(part, Thought) and self._open == "tool_use":
                self._postponed.append(part)
            else:
                yield from self._catch_up()
                yield from self._write(part)
        if delta.finish:
            yield from self._catch_up()
            yield from self._close()

    def _catch_up(self) -> Iterator[Event]:
        for thought in self._postponed:
            yield from self._write(thought)
        self._postponed.clear()

    def _write(self, part: Part) -> Iterator[Event]:
        if isinstance(part, Call):
            yield from self._start("tool_use", id=part.id, name=part.name, input={})
            yield self._delta("input_json_delta", partial_json=part.arguments)
        elif not part.text:
            return
        elif isinstance(part, Thought):
            if self._open != "thinking":
                yield from self._start("thinking", thinking="", signature="")
            if self._hides_thinking:
                self._hidden.append(part.text)
            else:
                yield self._delta("thinking_delta", thinking=part.text)
        else:
            if self._open != "text":
                yield from self._start("text", text="")
            yield self._delta("text_delta", text=part.text)

    def _start(self, kind: str, **fields: Any) -> Iterator[Event]:
        yield from self._close()
        self._index, self._open = self._index + 1, kind
        yield {"type": "content_block_start", "index": self._index, "content_block": {"type": kind, **fields}}

    def _close(self) -> Iterator[Event]:
        if self._open == "thinking":
            yield self._delta("signature_delta", signature=signature("".join(self._hidden)))
            self._hidden.clear()
        if self._open:
            yield {"type": "content_block_stop", "index": self._index}
        self._open = None

    def _delta(self, kind: str, **field: str) -> Event:
        return {"type": "content_block_delta", "index": self._index, "delta": {"type": kind, **field}}


class MessagesEncoder:
    def __init__(self, reply_id: str, model: str, max_tokens: int, *, hides_thinking: bool) -> None:
        self._head = {"id": f"msg_{reply_id}", "type": "message", "role": "assistant", "model": model}
        self._max_tokens = max_tokens
        self._blocks = _Blocks(hides_thinking)
        self._finish: Finish | None = None

    def whole(self, choices: list[Delta], usage: Usage) -> dict[str, Any]:
        self._finish = choices[0].finish
        content = _assemble(self._blocks.push(choices[0]))
        return self._head | {"content": content, **self._stop(usage), **self._figures(usage)}

    def stream_start(self, num_choices: int, usage: Usage) -> bytes:
        empty: Event = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": _usage(usage)}
        return _frame({"type": "message_start", "message": self._head | empty})

    def stream_delta(self, delta: Delta) -> bytes:
        self._finish = delta.finish
        return b"".join(map(_frame, self._blocks.push(delta)))

    def stream_keep_alive(self) -> bytes:
        return _frame({"type": "ping"})

    def stream_end(self, usage: Usage) -> bytes:
        ending = {"type": "message_delta", "delta": self._stop(usage), **self._figures(usage)}
        return _frame(ending) + _frame({"type": "message_stop"})

    def stream_error(self, error: RequestError) -> bytes:
        return _frame(error_body(error))

    def _figures(self, usage: Usage) -> dict[str, Any]:
        assert self._finish is not None, "the last delta brings the finish"
        return {"usage": _usage(usage), "kvrelay": self._finish.timing}

    def _stop(self, usage: Usage) -> dict[str, str | None]:
        assert self._finish is not None, "the last delta brings the finish"
        sequence = None
        if self._finish.reason == "tool_calls":
            reason = "tool_use"
        elif self._finish.reason == "length":
            reason = "max_tokens" if usage.completion_tokens == self._max_tokens else "model_context_window_exceeded"
        else:
            sequence = self._finish.stop_string
            reason = "stop_sequence" if sequence else "end_turn"
        return {"stop_reason": reason, "stop_sequence": sequence}


def _assemble(events: Iterator[Event]) -> list[dict[str, Any]]:
    content: list[dict[str, Any]] = []
    pieces: dict[str, list[str]] = {}
    for event in events:
        if event["type"] == "content_block_start":
            content.append(event["content_block"])
        elif event["type"] == "content_block_delta":
            _, (field, piece) = event["delta"].items()
            pieces.setdefault(field, []).append(piece)
        else:
            fields = {field: "".join(texts) for field, texts in pieces.items()}
            content[-1] |= {"input": _input(fields["partial_json"])} if "partial_json" in fields else fields
            pieces.clear()
    return content


def _input(arguments: str) -> Any:
    """A call that was cut off keeps its complete values, as it does when the SDKs parse its stream."""
    return decode_object(arguments, partial=True) or {}


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,  # Clients add the three up, and caching is not a step of its own here.
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
    }


def _frame(event: Event) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event))
