"""The sampling fields that mean the same on all four APIs."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field

from kvrelay.frontend.api.fields.bodies import Fields
from kvrelay.frontend.generation.request import NO_LIMIT

MAX_STOPS = 64
StopString = Annotated[str, Field(max_length=1024)]

_SAMPLING = (
    "temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty",
    "logit_bias", "allowed_token_ids", "min_tokens",
)  # fmt: skip
_OF_THE_REQUEST = ("seed", "stop_token_ids", "ignore_eos", "skip_special_tokens", "cache_salt", "sim_output")


def _not_zero(limit: int) -> int:
    if not limit:
        raise ValueError("it must be at least 1, or -1 for no limit")
    return limit


TokenLimit = Annotated[int, Field(ge=NO_LIMIT), AfterValidator(_not_zero)]


class SamplingFields(Fields):
    min_tokens: int | None = Field(default=None, ge=0)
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
    allowed_token_ids: list[int] | None = Field(default=None, min_length=1)
    stop_token_ids: list[int] = Field(default_factory=list, max_length=1024)
    include_stop_str_in_output: bool = False
    no_stop_trim: bool = False  # SGLang's name for the same.
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = Field(default="", max_length=1024)
    sim_output: str | None = None

    def _sampling(self) -> dict[str, Any]:
        """For `Options.sampling`."""
        return {name: value for name in _SAMPLING if (value := getattr(self, name)) is not None}

    def _request_fields(self) -> dict[str, Any]:
        """For `GenerationRequest`."""
        keeps_stop = self.include_stop_str_in_output or self.no_stop_trim
        return {name: getattr(self, name) for name in _OF_THE_REQUEST} | {"keeps_stop": keeps_stop}
