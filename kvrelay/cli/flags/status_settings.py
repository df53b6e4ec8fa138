"""The flags of `kvrelay status`."""

from pydantic import Field

from kvrelay.benchmarks.harness.client.settings import ClientSettings

STATUS_FLAGS = ("api_key", "timeout_s", "watch")


class StatusSettings(ClientSettings):
    timeout_s: float = Field(default=10, gt=0, le=10**6, description="The longest that the answer may take.")
    watch: bool = Field(default=False, description="Show it anew each second, until Ctrl-C.")
