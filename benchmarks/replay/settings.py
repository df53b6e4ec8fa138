"""The flags of `kvrelay replay` and `kvrelay profile`."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

START_S = 120.0
DEFAULT_TOKEN_BYTES = 131072  # Llama 3.1 8B's.
MAX_TOKEN_BYTES = 2**40
PLANNER_FLAGS = ["min_prefill", "min_decode", "min_devices", "max_devices", "drain_timeout_s"]
SIM_FLAGS = ["sim_token_ms", "sim_prefill_tokens_per_s"]
_POOL_FLAGS = ["max_model_len", "block_size", "kv_blocks", "max_num_seqs", "max_num_batched_tokens"]
# The fields of `ServeConfig` that each command takes.
REPLAY_FLAGS = [
    "prefill", "decode", "frontends", "tensor_parallel_size", "prefill_tensor_parallel_size",
    "decode_tensor_parallel_size", *_POOL_FLAGS, "kv_host_gb", "kv_host_blocks", "kv_disk_gb",
    "router", "disagg", "max_queued_requests", *SIM_FLAGS,
    "ttft_target_ms", "itl_target_ms", "planner", *PLANNER_FLAGS,
]  # fmt: skip
PROFILE_FLAGS = [
    "model", "revision", "trust_remote_code", "load_format", "device", "dtype", "quantization", "kv_cache_dtype",
    *_POOL_FLAGS, "gpu_memory_utilization", "transfer",
]  # fmt: skip


class ReplaySettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    trace: Path = Field(description="A trace in Mooncake's format.")
    profile: Path | None = Field(default=None, description="Timings from `kvrelay profile`, in place of --sim-*.")
    prefill_profile: Path | None = Field(default=None, description="Likewise, for prefill workers of another size.")
    speed: float = Field(default=1, ge=1e-6, description="Requests arrive this many times as fast.")
    requests: int | None = Field(default=None, ge=1, description="Replay only the first N.")
    worker_start_s: float = Field(default=START_S, ge=0, description="How long a worker that is added takes to start.")
    kv_token_bytes: int | None = Field(
        default=None,
        ge=1,
        le=MAX_TOKEN_BYTES,
        description="A token's KV, for sizes and speeds in GB. "
        f"Default: the profile's, or with no profile Llama 3.1 8B's {DEFAULT_TOKEN_BYTES}.",
    )
    host_gb_per_s: float = Field(default=25, ge=1e-6, description="Between a worker's device and its host tier.")
    disk_gb_per_s: float = Field(default=6, ge=1e-6, description="Between its host memory and its disk tier.")
    link_gb_per_s: float | None = Field(
        default=None, ge=1e-6, description="Between workers. Default: the profile's speed, or else no delay."
    )
    sweep: int | None = Field(
        default=None, ge=0, le=1024, description="Rank every split of N devices. With no N, those of the two pools."
    )
