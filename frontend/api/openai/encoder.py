"""What chat and text completions share when they write a reply."""

import time
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import msgspec

from kvrelay.core.errors import RequestError
from kvrelay.core.process.cancellation import stop_if_cancelled
from kvrelay.core.protocol.wire import Token
from kvrelay.core.tokenization.vocabulary import Vocabulary
from kvrelay.frontend.api.openai.errors import error_body
from kvrelay.frontend.generation.request import GenerationRequest
from kvrelay.frontend.http.delivery import KEEP_ALIVE_COMMENT
from kvrelay.frontend.output.dummy_spaces import shown_bytes
from kvrelay.frontend.output.events import Call, Delta, Usage

_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks.


class OpenAIEncoder(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, request: GenerationRequest, reply_id: str, model: str, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._with_usage = bool(request.options.include_usage)
        self._with_token_ids = request.return_token_ids
        self._with_logprobs = request.options.sampling.get("logprobs") is not None
        self._counts_as_it_goes = request.continuous_usage
        self._running_usage: Usage | None = None  # Of the chunks that have been written.
        self._varies = self._with_token_ids or self._with_logprobs or request.continuous_usage
        self._head = {
            "id": self.id_prefix + reply_id,
            "object": self.chunk_object if request.options.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        # The part of every chunk that never changes, without its closing brace.
        self._chunk_start = b"data: " + msgspec.json.encode(self._head)[:-1] + b","
        self._frames: dict[tuple[int, type], list[bytes]] = {}  # By choice and part type: the bytes around the text.

    @abstractmethod
    def _content(self, delta: Delta, *, whole: bool) -> dict[str, Any]:
        """The fields of a choice that hold its text."""

    @abstractmethod
    def _logprobs(self, delta: Delta) -> dict[str, Any]: ...

    def whole(self, choices: list[Delta], usage: Usage) -> dict[str, Any]:
        assert choices[0].finish is not None
        written = []
        for choice in choices:  # One at a time, as log probabilities take many times more memory before they are JSON.
            stop_if_cancelled()
            written.append(msgspec.Raw(msgspec.json.encode(self._choice(choice, whole=True))))
        return self._head | {"choices": written, "usage": _usage(usage), "kvrelay": choices[0].finish.timing}

    def stream_start(self, num_choices: int, usage: Usage) -> bytes:
        if self._counts_as_it_goes:
            self._running_usage = Usage(usage.prompt_tokens, usage.cached_tokens, 0, 0)
        return b""

    def stream_delta(self, delta: Delta) -> bytes:
        """Most deltas are one piece of text, and their chunks differ in nothing else."""
        if self._running_usage:
            self._running_usage = self._running_usage.after(delta)
        if len(delta.parts) != 1 or delta.finish or delta.echo or self._varies:
            return self.stream_in_full(delta)
        if isinstance(part := delta.parts[0], Call) or not part.text:
            return self.stream_in_full(delta)
        if (frame := self._frames.get(key := (delta.index, type(part)))) is None:
            mark = f"text of {self._head['id']}"
            chunk = self.stream_in_full(Delta(delta.index, [type(part)(mark)], []))
            frame = self._frames[key] = chunk.split(msgspec.json.encode(mark))
        return msgspec.json.encode(part.text).join(frame)

    def stream_in_full(self, delta: Delta) -> bytes:
        if delta.finish:
            return self._chunk(choices=[self._choice(delta)], kvrelay=delta.finish.timing)
        if delta.parts or delta.echo or self._with_token_ids or self._has_logprobs(delta):
            return self._chunk(choices=[self._choice(delta)])
        return b""

    def stream_keep_alive(self) -> bytes:
        return KEEP_ALIVE_COMMENT

    def stream_end(self, usage: Usage) -> bytes:
        return (self._chunk(choices=[], usage=_usage(usage)) if self._with_usage else b"") + b"data: [DONE]\n\n"

    def stream_error(self, error: RequestError) -> bytes:
        """No [DONE] follows, so that the stream cannot pass for a complete one."""
        return b"data: " + msgspec.json.encode(error_body(error)) + b"\n\n"

    def _choice(self, delta: Delta, *, whole: bool = False) -> dict[str, Any]:
        choice = {
            "index": delta.index,
            **self._content(delta, whole=whole),
            "logprobs": self._logprobs(delta) if self._has_logprobs(delta) else None,
            "finish_reason": delta.finish.reason if delta.finish else None,
        }
        if self._with_token_ids:
            choice["token_ids"] = [token.id for token in delta.tokens]
        return choice

    def _has_logprobs(self, delta: Delta) -> bool:
        return self._with_logprobs and bool(delta.tokens or delta.finish or delta.echo)

    def _chunk(self, **fields: Any) -> bytes:
        if self._with_usage:
            fields.setdefault("usage", self._running_usage and _usage(self._running_usage))
        return self._chunk_start + msgspec.json.encode(fields)[1:] + b"\n\n"


def token_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:  # Part of a character, written as OpenAI writes it.
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def finite(logprob: float | None) -> float:
    assert logprob is not None
    return max(logprob, _LOWEST_LOGPROB)


def logprob_entries(tokens: list[Token], vocabulary: Vocabulary) -> list[dict[str, Any]]:
    """As chat and Responses list them."""

    def entry(token: Token, token_id: int, logprob: float | None) -> dict[str, Any]:
        data = shown_bytes(vocabulary, token, token_id)
        return {"token": token_text(data), "logprob": finite(logprob), "bytes": list(data)}

    return [
        entry(it, it.id, it.logprob) | {"top_logprobs": [entry(it, *top) for top in it.top_logprobs]} for it in tokens
    ]


def _usage(usage: Usage) -> dict[str, Any]:
    details = {"reasoning_tokens": usage.reasoning_tokens}
    if usage.predicted:
        details["accepted_prediction_tokens"], details["rejected_prediction_tokens"] = usage.predicted
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": details,
    }
