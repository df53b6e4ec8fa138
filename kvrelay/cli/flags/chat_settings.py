"""The flags of `kvrelay chat`."""

from typing import Any

from pydantic import Field

from kvrelay.benchmarks.harness.client.settings import ClientSettings


class ChatSettings(ClientSettings):
    system_prompt: str | None = Field(default=None, description="The system message.")
    quick: str | None = Field(default=None, min_length=1, description="Send this one message, and leave.")
    image: list[str] | None = Field(default=None, description="A picture's file or URL, for the first message.")

    max_tokens: int | None = Field(default=None, ge=1, description="Most tokens in a reply.")
    temperature: float | None = Field(default=None, ge=0, description="0 is greedy.")
    top_p: float | None = Field(default=None, ge=0, le=1, description="Keep the likeliest tokens, up to this mass.")
    top_k: int | None = Field(default=None, ge=-1, le=2**31, description="Keep this many of the likeliest tokens.")
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64, description="Fixes the sampling noise.")
    reasoning_effort: str | None = Field(default=None, description="Such as none, low or high.")

    def sampling(self) -> dict[str, Any]:
        """Only what was given, so that the server's defaults hold for the rest."""
        names = {"max_tokens", "temperature", "top_p", "top_k", "seed", "reasoning_effort"}
        return self.model_dump(include=names, exclude_none=True)
