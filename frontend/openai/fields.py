"""The request fields that chat and text completions share. A field works, or is refused by name."""

from abc import abstractmethod
from codecs import BOM_UTF8
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from kvrelay.core.errors import InvalidRequestError
from kvrelay.core.vocabulary import Vocabulary
from kvrelay.frontend.chat_request import Options
from kvrelay.frontend.openai.output_format import parse_output_format
from kvrelay.frontend.request import MAX_CHOICES, GenerationRequest, Prompt
from kvrelay.frontend.responses import Encoder

MAX_LOGPROBS = 20

_SAMPLING_FIELDS = (
    "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty",
    "logit_bias", "min_tokens",
)  # fmt: skip


class Fields(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    # Fields that are not supported, with the values at which they ask for nothing.
    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {}
    # Fields that have no bearing on the reply.
    ignored: ClassVar[frozenset[str]] = frozenset()

    @model_validator(mode="before")
    @classmethod
    def _drop_idle_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {
            name: value
            for name, value in data.items()
            if value is not None and name not in cls.ignored and value not in cls.neutral.get(name, ())
        }


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class StreamOptions(Fields):
    neutral = {"continuous_usage_stats": (False,), "include_obfuscation": (False,)}

    include_usage: bool = False


class GenerationBody(Fields):
    ignored = frozenset({"user", "metadata", "service_tier", "safety_identifier", "prompt_cache_key"})

    model: str = ""
    stream: bool = False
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
        """Whether a small body means little work. A small schema can take long to compile."""
        return not (self.response_format or self.structured_outputs)

    @classmethod
    def parse(cls, raw: bytes) -> Self:
        try:
            data = from_json(raw.removeprefix(BOM_UTF8), allow_inf_nan=False)
        except ValueError as error:
            raise InvalidRequestError(f"The request body is not valid JSON: {error}.") from None
        if not isinstance(data, dict):
            raise InvalidRequestError("The request body must be a JSON object.")
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _describe(error) from None

    @abstractmethod
    def to_request(self) -> GenerationRequest: ...

    @abstractmethod
    def encoder(self, request: GenerationRequest, reply_id: str, model: str, vocabulary: Vocabulary) -> Encoder: ...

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


def _describe(error: ValidationError) -> InvalidRequestError:
    problem = error.errors(include_input=False, include_url=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step[:100]}" for step in problem["loc"] if step != "[key]")
    param = "".join(steps).removeprefix(".")
    match problem["type"]:
        case "extra_forbidden":
            return InvalidRequestError(f"{param} is not supported.", param=param)
        case "missing":
            return InvalidRequestError(f"{param} is required.", param=param)
        case "model_type":
            return InvalidRequestError(f"{param} must be an object.", param=param)
    return InvalidRequestError(f"{param}: {problem['msg'].removeprefix('Value error, ')}.", param=param)
