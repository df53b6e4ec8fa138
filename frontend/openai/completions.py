"""POST /v1/completions."""

from collections import Counter
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from kvrelay.core.vocabulary import Vocabulary
from kvrelay.frontend.events import Delta
from kvrelay.frontend.openai.encoder import OpenAIEncoder, finite
from kvrelay.frontend.openai.fields import MAX_LOGPROBS, OpenAIBody
from kvrelay.frontend.request import GenerationRequest

_DEFAULT_MAX_TOKENS = 16  # OpenAI's.


def _as_prompts(value: Any) -> list[str | list[int]]:
    def is_prompt(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and all(type(i) is int for i in item))

    if is_prompt(value):
        return [value]
    if isinstance(value, list) and all(map(is_prompt, value)):
        return value
    raise ValueError("it must be a string, a list of token ids, or a list of either")


class CompletionBody(OpenAIBody):
    neutral = {"echo": (False,), "best_of": (1,), "suffix": ("",)}

    prompt: Annotated[list[str | list[int]], PlainValidator(_as_prompts)]
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)

    def to_request(self) -> GenerationRequest:
        return self._request(
            list(self.prompt),
            self.logprobs,
            max_tokens=self.max_tokens,
            default_max_tokens=_DEFAULT_MAX_TOKENS,
        )

    def encoder(
        self, request: GenerationRequest, reply_id: str, model: str, vocabulary: Vocabulary
    ) -> "CompletionEncoder":
        return CompletionEncoder(request, reply_id, model, vocabulary)


class CompletionEncoder(OpenAIEncoder):
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"

    def __init__(self, request: GenerationRequest, reply_id: str, model: str, vocabulary: Vocabulary) -> None:
        super().__init__(request, reply_id, model, vocabulary)
        self._characters: Counter[int] = Counter()  # So far, by choice.
        skips = request.skip_special_tokens and request.options.output_format is None
        self._skipped = vocabulary.special_ids if skips else set()

    def _content(self, delta: Delta, *, whole: bool) -> dict[str, Any]:
        return {"text": delta.text}

    def _logprobs(self, delta: Delta) -> dict[str, Any]:
        offsets = []
        for token in delta.tokens:
            offsets.append(self._characters[delta.index])
            if token.id not in self._skipped:  # In UTF-8, a character has one byte that is not 10xxxxxx.
                self._characters[delta.index] += sum(b & 0xC0 != 0x80 for b in self._vocabulary.bytes_of(token.id))
        return {
            "tokens": [self._token_text(token.id) for token in delta.tokens],
            "token_logprobs": [finite(token.logprob) for token in delta.tokens],
            # As at OpenAI, the chosen token is always among the alternatives.
            "top_logprobs": [
                {self._token_text(i): finite(logprob) for i, logprob in [*t.top_logprobs, (t.id, t.logprob)]}
                for t in delta.tokens
            ],
            "text_offset": offsets,
        }
