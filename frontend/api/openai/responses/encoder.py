"""Writes a generation as a response. A whole reply is what the stream's last event would hold."""

import time
from collections.abc import Mapping
from typing import Any

import msgspec

from kvrelay.core.errors import ContextLengthError, RequestError
from kvrelay.core.tokenization.vocabulary import Vocabulary
from kvrelay.frontend.api.openai.encoder import logprob_entries
from kvrelay.frontend.api.openai.errors import error_body
from kvrelay.frontend.api.openai.responses.output import (
    BuiltInCallOutput,
    CallOutput,
    CustomCallOutput,
    Event,
    MessageOutput,
    OutputItem,
    ReasoningOutput,
)
from kvrelay.frontend.api.openai.responses.toolset import Callee
from kvrelay.frontend.http.delivery import KEEP_ALIVE_COMMENT
from kvrelay.frontend.output.events import Call, Delta, Finish, Part, ScoredText, Usage
from kvrelay.frontend.parsing.reasoning import Thought
from kvrelay.frontend.parsing.tools import Text

_DONE = b"data: [DONE]\n\n"


class _Output:
    """Sorts a reply's parts into items, of which one is open at a time."""

    def __init__(self, reply_id: str, callees: Mapping[str, Callee], vocabulary: Vocabulary) -> None:
        self.items: list[OutputItem] = []
        self.finish: Finish | None = None
        self._reply_id = reply_id
        self._callees = callees
        self._vocabulary = vocabulary
        self._open: OutputItem | None = None
        self._spaces: list[Text] = []  # Whitespace starts no message: around calls it is only layout.
        self._postponed: list[Part] = []  # What came in the middle of a call.

    def push(self, delta: Delta) -> list[Event]:
        events = [event for part in delta.parts for event in self._add(part)]
        if delta.finish:
            self.finish = delta.finish
            events += self._end(cut_off=delta.finish.reason == "length")
        return events

    def _add(self, part: Part) -> list[Event]:
        item = self._open
        if isinstance(part, Call):
            events = [] if part.name is None else self._resume() + self._start(self._call(part.id, part.name))
            self._spaces.clear()
            # Nothing but whitespace can follow arguments that were whole when their item closed.
            return events + (self._open.add(part.arguments) if isinstance(self._open, CallOutput) else [])
        if not part.text:
            return []
        if isinstance(item, CallOutput) and (self._postponed or not item.is_whole):
            self._postponed.append(part)
            return []
        if isinstance(part, Thought):
            if isinstance(item, ReasoningOutput):
                return item.add(part.text)
            self._spaces.clear()
            return self._start(ReasoningOutput(self._reply_id, len(self.items)), part.text)
        if isinstance(item, MessageOutput):
            return self._write(item, part)
        self._spaces.append(part)
        if part.text.strip():
            return self._start_message()
        return self._close() if isinstance(item, CallOutput) else []

    def _call(self, call_id: str | None, name: str) -> CallOutput:
        callee = self._callees.get(name) or Callee(name)  # The model may have made the name up.
        kind = {"function": CallOutput, "custom": CustomCallOutput}.get(callee.type, BuiltInCallOutput)
        return kind(self._reply_id, len(self.items), call_id, callee)

    def _start_message(self) -> list[Event]:
        held, self._spaces = Delta(0, [*self._spaces], []), []
        item = MessageOutput(self._reply_id, len(self.items))
        return self._start(item) + self._write(item, ScoredText(held.text, held.text_tokens))

    def _write(self, item: MessageOutput, part: Text) -> list[Event]:
        if isinstance(part, ScoredText):
            return item.add_scored(part.text, logprob_entries(part.tokens, self._vocabulary))
        return item.add(part.text)

    def _start(self, item: OutputItem, text: str = "") -> list[Event]:
        events = self._close() + item.open() + item.add(text)
        self.items.append(item)
        self._open = item
        return events

    def _close(self, *, cut_off: bool = False) -> list[Event]:
        item, self._open = self._open, None
        if item is None:
            return []
        whole = item.is_whole if isinstance(item, CallOutput) else not cut_off
        return item.close("completed" if whole else "incomplete")

    def _resume(self) -> list[Event]:
        parts, self._postponed = self._postponed, []
        return self._close() + [event for part in parts for event in self._add(part)] if parts else []

    def _end(self, *, cut_off: bool) -> list[Event]:
        events = self._resume()
        answered = any(not isinstance(item, ReasoningOutput) for item in self.items)
        if not answered and (self._spaces or not cut_off):
            events += self._start_message()
        return events + self._close(cut_off=cut_off)


class ResponsesEncoder:
    def __init__(
        self,
        reply_id: str,
        settings: dict[str, Any],
        callees: Mapping[str, Callee],
        vocabulary: Vocabulary,
        *,
        fails_when_cut_off: bool = False,
    ) -> None:
        """`settings` are repeated in the response."""
        self._head = {"id": f"resp_{reply_id}", "object": "response", "created_at": int(time.time())} | settings
        self._output = _Output(reply_id, callees, vocabulary)
        self._fails_when_cut_off = fails_when_cut_off
        self._num_events = 0

    def whole(self, choices: list[Delta], usage: Usage) -> dict[str, Any]:
        self._output.push(choices[0])
        return self._finished(usage)

    def stream_start(self, num_choices: int, usage: Usage) -> bytes:
        return self._frames(self._opening())

    def stream_delta(self, delta: Delta) -> bytes:
        return self._frames(self._output.push(delta))

    def stream_keep_alive(self) -> bytes:
        return KEEP_ALIVE_COMMENT

    def stream_end(self, usage: Usage) -> bytes:
        response = self._finished(usage)
        return self._frames([{"type": f"response.{response['status']}", "response": response}]) + _DONE

    def stream_error(self, error: RequestError) -> bytes:
        """The open item gets no `done` event, on which an agent would run a call."""
        for item in self._output.items:
            if item.status == "in_progress":
                item.status = "incomplete"
        # Codex reads `response.failed`. The SDKs hand that on quietly, and raise for an event with an `error` object.
        code = "server_error" if error.status >= 500 else "rate_limit_exceeded" if error.status == 429 else None
        problem = {"code": code or "invalid_prompt", "message": str(error)}
        events = [] if self._num_events else self._opening()
        events.append({"type": "error", **problem, "param": error.param, **error_body(error)})
        events.append({"type": "response.failed", "response": self._response("failed", error=problem)})
        return self._frames(events) + _DONE

    def _opening(self) -> list[Event]:
        response = self._response("in_progress")
        return [{"type": f"response.{name}", "response": response} for name in ("created", "in_progress")]

    def _finished(self, usage: Usage) -> dict[str, Any]:
        finish = self._output.finish
        assert finish is not None
        counted = {"usage": _usage(usage), "kvrelay": finish.timing}
        if finish.reason == "length" and self._fails_when_cut_off:
            problem = {"code": ContextLengthError.code, "message": "The reply has filled the model's context."}
            return self._response("failed", error=problem, **counted)
        if finish.reason == "length":
            return self._response("incomplete", incomplete_details={"reason": "max_output_tokens"}, **counted)
        return self._response("completed", completed_at=int(time.time()), **counted)

    def _response(self, status: str, **fields: Any) -> dict[str, Any]:
        unset = dict.fromkeys(("error", "incomplete_details", "completed_at", "usage"))
        output = [item.to_dict() for item in self._output.items]
        return self._head | {"status": status, "output": output} | unset | fields

    def _frames(self, events: list[Event]) -> bytes:
        frames = []
        for event in events:
            event["sequence_number"] = self._num_events
            self._num_events += 1
            frames.append(b"event: %b\ndata: %b\n\n" % (event["type"].encode(), msgspec.json.encode(event)))
        return b"".join(frames)


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "input_tokens": usage.prompt_tokens,
        # Caching is automatic and costs nothing extra, so no token counts as a write.
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
