"""The sampling fields that mean the same on OpenAI's and Anthropic's APIs."""

from typing import Annotated, Any

from pydantic import Field

from kvrelay.frontend.bodies import Fields

MAX_STOPS = 64
StopString = Annotated[str, Field(max_length=1024)]

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "min_tokens")
_OF_THE_REQUEST = ("seed", "stop_token_ids", "ignore_eos", "skip_special_tokens", "cache_salt", "sim_output")


class SamplingFields(Fields):
    min_tokens: int | None = Field(default=None, ge=0)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_k: int | None = Field(default=None, ge=-1)
    top_p: float | None = Field(default=None, ge=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    stop_token_ids: list[int] = Field(default=[], max_length=1024)
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    cache_salt: str = Field(default="", max_length=1024)
    sim_output: str | None = None

    def _sampling(self, *more: str) -> dict[str, Any]:
        """For `Options.sampling`. `more` names the API's own fields."""
        return {name: value for name in (*_SAMPLING, *more) if (value := getattr(self, name)) is not None}

    def _request_fields(self) -> dict[str, Any]:
        """For `GenerationRequest`."""
        return {name: getattr(self, name) for name in _OF_THE_REQUEST}
