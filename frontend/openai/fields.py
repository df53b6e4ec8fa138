"""The request fields that chat and text completions share. A field works, or is refused by name."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from kvrelay.frontend.bodies import Fields, GenerationBody
from kvrelay.frontend.chat_request import Options
from kvrelay.frontend.openai.output_format import parse_output_format
from kvrelay.frontend.request import MAX_CHOICES, GenerationRequest, Prompt

MAX_LOGPROBS = 20

_SAMPLING_FIELDS = (
    "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty",
    "logit_bias", "min_tokens",
)  # fmt: skip


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class StreamOptions(Fields):
    neutral = {"continuous_usage_stats": (False,), "include_obfuscation": (False,)}

    include_usage: bool = False


class OpenAIBody(GenerationBody):
    ignored = frozenset({"user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key"})

    stream_options: StreamOptions | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    min_tokens: int | None = Field(default=None, ge=0)
    n: int = Field(default=1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_k: int | None = Field(default=None, ge=-1)
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    presence_penalty: float | None = Field(default=None, ge=-2, le=2)
    frequency_penalty: float | None = Field(default=None, ge=-2, le=2)
    logit_bias: dict[Annotated[int, Field(strict=False)], Annotated[float, Field(ge=-100, le=100)]] | None = Field(
        default=None, max_length=4096
    )
    stop: Annotated[list[Annotated[str, Field(max_length=1024)]], BeforeValidator(_as_list)] = Field(
        default=[], max_length=64
    )
    stop_token_ids: list[int] = Field(default=[], max_length=1024)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    return_token_ids: bool = False
    cache_salt: str = Field(default="", max_length=1024)
    response_format: dict[str, Any] | None = None
    structured_outputs: dict[str, Any] | None = None
    sim_output: str | None = None

    @property
    def is_quick_to_plan(self) -> bool:
        return not (self.response_format or self.structured_outputs)

    def _request(self, prompts: list[Prompt], logprobs: int | None, **particular: Any) -> GenerationRequest:
        sampling = {name: value for name in _SAMPLING_FIELDS if (value := getattr(self, name)) is not None}
        options = Options(
            sampling | {"logprobs": logprobs},
            self.n,
            parse_output_format(self.response_format, self.structured_outputs),
            self.stream,
            self.stream_options.include_usage if self.stream_options else None,
        )
        return GenerationRequest(
            prompts,
            options,
            seed=self.seed,
            stop=[stop for stop in self.stop if stop],
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            return_token_ids=self.return_token_ids,
            cache_salt=self.cache_salt,
            sim_output=self.sim_output,
            **particular,
        )
