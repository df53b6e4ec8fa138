"""POST /v1/chat/completions."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from kvrelay.core.errors import InvalidRequestError
from kvrelay.frontend.detokenizer import Vocabulary
from kvrelay.frontend.events import Delta
from kvrelay.frontend.openai.encoder import OpenAIEncoder, finite
from kvrelay.frontend.openai.fields import MAX_LOGPROBS, Fields, GenerationBody
from kvrelay.frontend.request import Chat, GenerationRequest


def _join_parts(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind != "text":
            raise ValueError(f"only parts of type 'text' are supported, not {str(kind)[:50]!r}")
        if not isinstance(part.get("text"), str):
            raise ValueError("a text part needs a string under 'text'")
    return "\n".join(part["text"] for part in content)


class Message(Fields):
    neutral = {"tool_calls": ([],)}
    ignored = frozenset({"annotations"})

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[str, BeforeValidator(_join_parts)]
    name: str | None = None


class ChatBody(GenerationBody):
    neutral = {
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "parallel_tool_calls": (True, False),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "store": (False,),
    }

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(default=0, ge=0, le=MAX_LOGPROBS)
    chat_template_kwargs: dict[str, Any] = {}
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False

    def to_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidRequestError(
                "continue_final_message and add_generation_prompt cannot both be true.",
                param="add_generation_prompt",
            )
        chat = Chat(
            [message.model_dump(exclude_none=True) for message in self.messages],
            self.chat_template_kwargs,
            add_generation_prompt=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_final_message=self.continue_final_message,
        )
        return self._request(
            [chat],
            self.top_logprobs if self.logprobs else None,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            max_tokens_field="max_completion_tokens" if self.max_completion_tokens else "max_tokens",
            prompt_field="messages",
        )

    def encoder(self, reply_id: str, model: str, vocabulary: Vocabulary) -> "ChatEncoder":
        return ChatEncoder(self, reply_id, model, vocabulary)


class ChatEncoder(OpenAIEncoder):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def stream_start(self, num_choices: int) -> bytes:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return b"".join(self._chunk(choices=[{"index": index, **opening}]) for index in range(num_choices))

    def _content(self, text: str, *, whole: bool) -> dict[str, Any]:
        if whole:
            return {"message": {"role": "assistant", "content": text, "refusal": None}}
        return {"delta": {"content": text} if text else {}}

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        content = [
            self._entry(token.id, token.logprob) | {"top_logprobs": [self._entry(*top) for top in token.top_logprobs]}
            for token in delta.tokens
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token_id: int, logprob: float | None) -> dict[str, Any]:
        data = self._vocabulary.bytes_of(token_id)
        return {"token": self._token_text(token_id), "logprob": finite(logprob), "bytes": list(data)}
