"""POST /v1/completions."""

from typing import Annotated, Any

from pydantic import Field, PlainValidator

from kvrelay.core.tokenization.vocabulary import Vocabulary
from kvrelay.frontend.api.openai.completion_encoder import CompletionEncoder
from kvrelay.frontend.api.openai.fields import MAX_LOGPROBS, OpenAIBody
from kvrelay.frontend.generation.request import NO_LIMIT, ChildRequest, GenerationRequest

_DEFAULT_MAX_TOKENS = 16  # OpenAI's.

_Prompt = str | list[int]


def _as_prompts(value: Any) -> list[_Prompt]:
    def is_prompt(item: Any) -> bool:
        return isinstance(item, str) or (isinstance(item, list) and all(type(i) is int for i in item))

    if is_prompt(value):
        return [value]
    if isinstance(value, list) and all(map(is_prompt, value)):
        return value
    raise ValueError("it must be a string, a list of token ids, or a list of either")


class CompletionBody(OpenAIBody):
    # No template is applied.
    ignored = OpenAIBody.ignored | {"chat_template_kwargs", "enable_thinking", "thinking", "reasoning_effort"}

    prompt: Annotated[list[_Prompt], PlainValidator(_as_prompts, json_schema_input_type=_Prompt | list[_Prompt])]
    max_tokens: int | None = Field(default=None, ge=NO_LIMIT)
    echo: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)

    def to_request(self) -> GenerationRequest:
        return self._request(list(self.prompt), self.logprobs, default_max_tokens=_DEFAULT_MAX_TOKENS, echo=self.echo)

    def encoder(
        self, request: GenerationRequest, child: ChildRequest, reply_id: str, model: str, vocabulary: Vocabulary
    ) -> CompletionEncoder:
        return CompletionEncoder(request, reply_id, model, vocabulary)
