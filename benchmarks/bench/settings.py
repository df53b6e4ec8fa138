"""The flags of `kvrelay bench`. One that the chosen workload would not read is refused."""

import secrets
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from kvrelay.benchmarks.harness.client.settings import ClientSettings
from kvrelay.benchmarks.records.results import Targets

_MAX_TOKENS = 10**7
_DEFAULT_CONCURRENCY = 8
_DEFAULT_REQUESTS = 100
_DEFAULT_PREFIX_TOKENS = 1024

_LENGTHS = {"input_tokens", "output_tokens"}
_PREFIXES = {"prefix_tokens", "prefixes"}
_WORKLOAD_FLAGS = {
    "fixed": _LENGTHS,
    "shared-prefix": _LENGTHS | _PREFIXES,
    "multi-turn": _LENGTHS | _PREFIXES | {"turns", "think_ms"},
    "trace": {"trace", "speed"},
}


class BenchSettings(ClientSettings):
    api: Literal["chat", "completions"] = Field(default="chat", description="The route to load.")

    workload: Literal["fixed", "shared-prefix", "multi-turn", "trace"] = Field(
        default="fixed", description="What is sent. --trace implies trace."
    )
    requests: int | None = Field(
        default=None, ge=1, description=f"Requests in all. Default: {_DEFAULT_REQUESTS}, or the whole trace."
    )
    input_tokens: int = Field(
        default=256, ge=1, le=_MAX_TOKENS, description="New tokens in a prompt, after any prefix or history."
    )
    output_tokens: int = Field(default=64, ge=1, le=_MAX_TOKENS, description="Tokens in a reply.")
    prefix_tokens: int | None = Field(
        default=None,
        ge=0,
        le=_MAX_TOKENS,
        description=f"Tokens in a shared prefix. Default: {_DEFAULT_PREFIX_TOKENS}, and none with multi-turn.",
    )
    prefixes: int = Field(default=1, ge=1, description="Different shared prefixes.")
    turns: int = Field(default=4, ge=1, description="Turns in a conversation.")
    think_ms: float = Field(default=0, ge=0, description="The pause between a reply and the next turn.")
    trace: Path | None = Field(default=None, description="A trace in Mooncake's format.")

    concurrency: int | None = Field(
        default=None,
        ge=1,
        description=f"Users in a closed loop ({_DEFAULT_CONCURRENCY} by default). With --rate or --speed, a cap.",
    )
    rate: float | None = Field(default=None, gt=0, description="Poisson arrivals, in requests a second.")
    speed: float | None = Field(
        default=None, gt=0, description="Keep the trace's own times, this many times as fast (1 by default)."
    )

    ttft_target_ms: float | None = Field(default=None, gt=0, description="For goodput: the time to first token.")
    itl_target_ms: float | None = Field(
        default=None, gt=0, description="For goodput: a request's mean inter-token latency."
    )

    seed: int = Field(default=0, description="Fixes the arrival times and the choice of prefixes.")
    salt: str | None = Field(
        default=None, min_length=1, description="Fixes the prompts' text. Default: new, so that no run warms the next."
    )
    label: str | None = Field(default=None, min_length=1, description="The run's name in tables and plots.")

    @model_validator(mode="before")
    @classmethod
    def _fill_dependent_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        workload = given.get("workload", "trace" if "trace" in given else "fixed")
        defaults: dict[str, Any] = {"workload": workload, "salt": secrets.token_hex(6)}
        if workload != "trace":
            defaults["requests"] = _DEFAULT_REQUESTS
        if workload == "shared-prefix":
            defaults["prefix_tokens"] = _DEFAULT_PREFIX_TOKENS
        if not {"concurrency", "rate", "speed"} & given.keys():
            defaults |= {"speed": 1} if workload == "trace" else {"concurrency": _DEFAULT_CONCURRENCY}
        return defaults | given

    @model_validator(mode="after")
    def _refuse_unused_flags(self) -> Self:
        if idle := sorted(self._foreign_flags & self.model_fields_set):
            raise ValueError(f"--{idle[0].replace('_', '-')} does not apply to --workload {self.workload}")
        if self.workload == "trace" and not self.trace:
            raise ValueError("--workload trace needs --trace FILE")
        if self.rate and self.speed:
            raise ValueError("--rate and --speed each set the arrival times. Give one of them")
        if not self.prefix_tokens and (self.workload == "shared-prefix" or "prefixes" in self.model_fields_set):
            raise ValueError("Shared prefixes need --prefix-tokens above 0")
        return self

    @property
    def targets(self) -> Targets:
        return Targets(self.ttft_target_ms, self.itl_target_ms)

    def in_effect(self) -> dict[str, Any]:
        """The settings that shape the run, as JSON. The key is never among them."""
        return self.model_dump(mode="json", exclude=self._foreign_flags, exclude_none=True)

    @property
    def _foreign_flags(self) -> set[str]:
        return set().union(*_WORKLOAD_FLAGS.values()) - _WORKLOAD_FLAGS[self.workload]
