"""The flags of `kvrelay replay` and `kvrelay profile`."""

from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

SIM_FLAGS = ["sim_token_ms", "sim_prefill_tokens_per_s"]
_POOL_FLAGS = ["max_model_len", "block_size", "kv_blocks", "max_num_seqs", "max_num_batched_tokens"]
# The fields of `ServeConfig` that each command takes.
REPLAY_FLAGS = ["prefill", "decode", "frontends", *_POOL_FLAGS, "router", "disagg", "max_queued_requests", *SIM_FLAGS]
PROFILE_FLAGS = [
    "model", "revision", "trust_remote_code", "load_format", "device", "dtype", *_POOL_FLAGS,
    "gpu_memory_utilization", "transfer",
]  # fmt: skip


class ReplaySettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    trace: Path = Field(description="A trace in Mooncake's format.")
    profile: Path | None = Field(default=None, description="Timings from `kvrelay profile`, in place of --sim-*.")
    speed: float = Field(default=1, ge=1e-6, description="Requests arrive this many times as fast.")
    requests: int | None = Field(default=None, ge=1, description="Replay only the first N.")
    ttft_target_ms: float = Field(default=2000, gt=0, description="For goodput: the time to first token.")
    itl_target_ms: float = Field(default=50, gt=0, description="For goodput: a request's mean inter-token latency.")
    sweep: int | None = Field(
        default=None, ge=0, le=1024, description="Rank every split of N devices. With no N, of --prefill plus --decode."
    )
