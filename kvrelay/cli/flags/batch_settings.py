"""The flags of `kvrelay batch`."""

from pydantic import Field

from kvrelay.benchmarks.harness.client.settings import ClientSettings


class BatchSettings(ClientSettings):
    model: str | None = Field(default=None, min_length=1, description="Replaces the model that each line names.")
    timeout_s: float = Field(
        default=21600, gt=0, le=10**6, description="A request that has had no reply for this long is sent again."
    )
    max_outage_s: float = Field(default=300, ge=0, description="Stop once the server has been down for this long.")

    max_concurrency: int = Field(
        default=4096, ge=1, description="Most open requests. Below this, their number follows the cluster's room."
    )
    group_prefixes: bool = Field(
        default=True, description="Send lines that share a prefix together, and not in the file's order."
    )
    retry_failed: bool = Field(default=False, description="Take the failed lines out of OUT, and run them again.")


BATCH_FLAGS = tuple(name for name in BatchSettings.model_fields if name != "extra_body")
