"""What a change of each setting reaches: the controller, the frontends, the workers, or the cluster as a whole."""

import hashlib
from importlib.metadata import version

from kvrelay.core.config import PLANNER_FIELDS, ServeConfig
from kvrelay.core.protocol.wire import WIRE_VERSION

# These belong to the processes that hold the port, and `kvrelay apply` restarts none of those.
HOSTING_FIELDS = ["ingress", "name", "host", "port", "frontends", "frontend_labels", "log_format"]

_CONTROLLER_FIELDS = {
    "prefill", "decode", "planner", *PLANNER_FIELDS, "ray_address", "placement_timeout_s",
    "require_fast_transfer", "fast_transfer_gb_per_s",
}  # fmt: skip
_FRONTEND_FIELDS = {
    "api_key", "api_key_file", "no_api_key", "allowed_hosts", "allowed_origins", "enable_log_requests",
    "tenants_file", "access_log", "otlp_traces_endpoint",
    "served_model_name", "model_aliases", "router", "disagg", "strict_requests", "clamp_max_tokens",
    "allow_control_tokens", "chat_template", "allow_request_chat_template", "allow_unused_chat_template_kwargs",
    "reasoning_parser", "tool_call_parser", "serving_extension", "default_thinking", "kimi_param_policy",
    "sse_keep_alive_ms", "sse_keep_alive_scope", "max_request_bytes", "max_queued_requests", "migration_timeout_s",
    "lora_modules", "max_image_pixels", "allowed_media_domains",
}  # fmt: skip
# Any other setting is the workers', which is the safe guess for a new one.
NO_WORKER_FIELDS = _CONTROLLER_FIELDS | _FRONTEND_FIELDS | {*HOSTING_FIELDS} - {"log_format", "name"}
# Workers take only what these come to: a commit, each role's size, their slots, and whether they take images.
_RESOLVED_FIELDS = {
    "revision", "tensor_parallel_size", "prefill_tensor_parallel_size", "decode_tensor_parallel_size",
    "max_loras", "max_lora_rank", "limit_mm_per_prompt",
}  # fmt: skip


def worker_settings(config: ServeConfig) -> str:
    """Of a launch config's `worker_config`."""
    sizes = config.tensor_size_of("prefill"), config.tensor_size_of("decode")
    room = (config.lora_slots, config.lora_rank) if config.lora_slots else None
    resolved = config.may_hand_off, sizes, room, config.max_images > 0
    return f"{_as_text(config, NO_WORKER_FIELDS | _RESOLVED_FIELDS)} {resolved}"


def cluster_identity(config: ServeConfig) -> str:
    """Equal for the settings that a running cluster can move between. Serve replaces the frontends that it hosts."""
    hosting = "" if config.uses_serve else config.model_dump_json(include={*HOSTING_FIELDS} - {"ingress"})
    return f"{version('kvrelay')} {WIRE_VERSION} {hosting}"


def settings_digest(config: ServeConfig) -> str:
    return hashlib.sha256(_as_text(config, {"ray_address"}).encode()).hexdigest()


def _as_text(config: ServeConfig, excluded: set[str]) -> str:
    """vLLM chooses its own block size unless one is given, so the default differs from the same size given."""
    return config.model_dump_json(exclude=excluded | {"block_size"} if config.leaves_block_size else excluded)
