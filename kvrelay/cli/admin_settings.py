"""The flags of `kvrelay scale` and `kvrelay doctor`."""

from pydantic import BaseModel, ConfigDict, Field, model_validator

# The fields of `ServeConfig` that shape the doctor's trial cluster.
TRIAL_FLAGS = [
    "prefill", "decode", "device", "transfer", "fast_transfer_gb_per_s", "prefill_labels", "decode_labels",
    "prefill_resources", "decode_resources", "placement_timeout_s",
    "tensor_parallel_size", "prefill_tensor_parallel_size", "decode_tensor_parallel_size",
]  # fmt: skip


class ClusterChoice(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    ray_address: str | None = Field(
        default=None, min_length=1, description="Its Ray: HOST:PORT, or auto. Default: a private one on this machine."
    )
    name: str = Field(default="kvrelay", pattern="^[a-z0-9][a-z0-9-]{0,62}$", description="Its name within Ray.")
    port: int | None = Field(default=None, ge=1, le=65535, description="Its API's port, if this machine runs several.")


class ScaleSettings(ClusterChoice):
    prefill: int | None = Field(default=None, ge=0, le=4096, description="Prefill workers. Default: as it is.")
    decode: int | None = Field(default=None, ge=1, le=4096, description="Decode workers. Default: as it is.")

    @model_validator(mode="after")
    def _has_a_size(self) -> "ScaleSettings":
        if self.prefill is None and self.decode is None:
            raise ValueError("Give --prefill, --decode or both")
        return self
