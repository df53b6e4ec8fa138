"""The request fields that chat and text completions share."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from kvrelay.frontend.api.fields.bodies import Fields, GenerationBody
from kvrelay.frontend.api.fields.formats import FormatFields
from kvrelay.frontend.api.fields.sampling import MAX_STOPS, SamplingFields, StopString, TokenLimit
from kvrelay.frontend.chat_request import Options
from kvrelay.frontend.generation.request import MAX_CHOICES, GenerationRequest, Prompt

MAX_LOGPROBS = 20


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class StreamOptions(Fields):
    path = "stream_options."
    neutral = {"include_internal_content": (False,)}
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False
    continuous_usage_stats: bool = False


class OpenAIBody(GenerationBody, SamplingFields, FormatFields):
    stream_options: StreamOptions | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    stop: Annotated[
        list[StopString],
        Field(max_length=MAX_STOPS),
        BeforeValidator(_as_list, json_schema_input_type=StopString | list[StopString]),
    ] = []
    return_token_ids: bool = False

    @property
    def is_quick_to_preprocess(self) -> bool:
        return not self._has_format

    def _request(self, prompts: list[Prompt], logprobs: int | None, **particular: Any) -> GenerationRequest:
        streaming = self.stream_options
        options = Options(
            self._sampling() | {"logprobs": logprobs},
            self.n,
            self._output_format(),
            self.stream,
            streaming.include_usage or streaming.continuous_usage_stats if streaming else None,
        )
        return GenerationRequest(
            prompts,
            options,
            max_tokens=self.max_completion_tokens or self.max_tokens,
            max_tokens_field="max_completion_tokens" if self.max_completion_tokens else "max_tokens",
            n_is_unset="n" not in self.model_fields_set,
            stop=[stop for stop in self.stop if stop],
            add_special_tokens=self.add_special_tokens,
            return_token_ids=self.return_token_ids,
            continuous_usage=streaming is not None and streaming.continuous_usage_stats,
            **self._request_fields(),
            **particular,
        )
