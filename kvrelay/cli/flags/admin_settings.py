"""The flags of `kvrelay scale` and `kvrelay doctor`, and those by which they and `kvrelay status` find a cluster."""

from typing import Annotated, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, model_validator

from kvrelay.benchmarks.harness.client.settings import api_root

# The fields of `ServeConfig` that shape the doctor's trial cluster.
TRIAL_FLAGS = [
    "prefill", "decode", "device", "transfer", "fast_transfer_gb_per_s", "prefill_labels", "decode_labels",
    "prefill_resources", "decode_resources", "placement_timeout_s",
    "tensor_parallel_size", "prefill_tensor_parallel_size", "decode_tensor_parallel_size",
    "quantization", "kv_cache_dtype", "engine", "vllm_python", "vllm_args",
]  # fmt: skip


class ClusterChoice(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    url: Annotated[str, AfterValidator(api_root)] | None = Field(
        default=None, description="Its API. Default: the cluster that you run on this machine."
    )
    port: int | None = Field(default=None, ge=1, le=65535, description="Its API's port, if this machine runs several.")
    ray_address: str | None = Field(default=None, min_length=1, description="Its existing Ray: HOST:PORT, or auto.")
    name: str = Field(default="kvrelay", pattern="^[a-z0-9][a-z0-9-]{0,62}$", description="Its name within Ray.")

    @model_validator(mode="after")
    def _has_one_address(self) -> Self:
        if sum(address is not None for address in (self.url, self.port, self.ray_address)) > 1:
            raise ValueError("Give only one of --url, --port and --ray-address")
        return self

    @property
    def is_named(self) -> bool:
        return "name" in self.model_fields_set


class ScaleSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    prefill: int | None = Field(default=None, ge=0, le=4096, description="Prefill workers. Default: as it is.")
    decode: int | None = Field(default=None, ge=1, le=4096, description="Decode workers. Default: as it is.")

    @model_validator(mode="after")
    def _has_a_size(self) -> Self:
        if self.prefill is None and self.decode is None:
            raise ValueError("Give --prefill, --decode or both")
        return self
