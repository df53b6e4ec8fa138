"""The request fields that chat and text completions share. A field works, or is refused by name."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from kvrelay.frontend.bodies import Fields, GenerationBody
from kvrelay.frontend.chat_request import Options
from kvrelay.frontend.openai.output_format import parse_output_format
from kvrelay.frontend.request import MAX_CHOICES, GenerationRequest, Prompt
from kvrelay.frontend.sampling_fields import MAX_STOPS, SamplingFields, StopString

MAX_LOGPROBS = 20


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class StreamOptions(Fields):
    neutral = {"continuous_usage_stats": (False,)}
    ignored = frozenset({"include_obfuscation"})

    include_usage: bool = False


class OpenAIBody(GenerationBody, SamplingFields):
    ignored = frozenset({"user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key"})

    stream_options: StreamOptions | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        default=None, max_length=4096
    )
    stop: Annotated[
        list[StopString],
        Field(max_length=MAX_STOPS),
        BeforeValidator(_as_list, json_schema_input_type=StopString | list[StopString]),
    ] = []
    return_token_ids: bool = False
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None

    @property
    def is_quick_to_plan(self) -> bool:
        return not (self.response_format or self.structured_outputs)

    def _request(self, prompts: list[Prompt], logprobs: int | None, **particular: Any) -> GenerationRequest:
        options = Options(
            self._sampling("presence_penalty", "frequency_penalty", "logit_bias") | {"logprobs": logprobs},
            self.n,
            parse_output_format(self.response_format, self.structured_outputs),
            self.stream,
            self.stream_options.include_usage if self.stream_options else None,
        )
        return GenerationRequest(
            prompts,
            options,
            stop=[stop for stop in self.stop if stop],
            return_token_ids=self.return_token_ids,
            **self._request_fields(),
            **particular,
        )
