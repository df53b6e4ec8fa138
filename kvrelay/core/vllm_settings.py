"""What our settings mean with `--engine vllm`."""

import shlex
from collections.abc import Callable

from kvrelay.core.config import FORMAT_FIELDS, SPECULATION_FIELDS, VLLM_ARGS_FIELDS, VLLM_FIELDS, ServeConfig, flag_name
from kvrelay.core.errors import StartupError
from kvrelay.core.protocol.membership import Role
from kvrelay.core.vllm.arguments import flags_in
from kvrelay.core.vllm.engine_flags import conflict, is_server_only, matches
from kvrelay.core.vllm.flags import RENAMED

# Our settings that must keep their defaults, by the reason.
UNUSABLE = {
    "kvrelay does not measure the links that vLLM uses": ["require_fast_transfer", "fast_transfer_gb_per_s"],
    "vLLM sizes its own cache of embeddings": ["image_cache_tokens"],
    "it is for --engine sim": ["sim_token_ms", "sim_prefill_tokens_per_s"],
}
# vLLM's flag may stand in for one of these, as when the two pools need different values.
PER_POOL_FIELDS = [
    "max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization", "kv_blocks", "block_size", "async_scheduling",
    "load_format", *FORMAT_FIELDS,
]  # fmt: skip


def engine_arguments(config: ServeConfig, role: Role) -> list[str]:
    """The arguments of vLLM's engine that follow from our settings, and then the user's own."""
    values = {
        "--tensor-parallel-size": config.tensor_size_of(role),
        "--load-format": None if config.load_format == "auto" else config.load_format,
        "--dtype": None if config.dtype == "auto" else config.dtype,
        "--quantization": config.quantization,
        "--kv-cache-dtype": None if config.kv_cache_dtype == "auto" else config.kv_cache_dtype,
        "--max-model-len": config.max_model_len or "auto",  # As much as the model and the pool allow.
        "--block-size": None if config.leaves_block_size else config.block_size,
        "--num-gpu-blocks-override": config.kv_blocks,
        "--max-num-seqs": config.max_num_seqs,
        "--max-num-batched-tokens": config.max_num_batched_tokens,
    }
    switches = {"--trust-remote-code": config.trust_remote_code, "--no-async-scheduling": not config.async_scheduling}
    return [
        *(word for flag, value in values.items() if value is not None for word in (flag, str(value))),
        *(flag for flag, is_on in switches.items() if is_on),
        *config.vllm_args_of(role),
    ]


def check_engine_settings(config: ServeConfig, source_of: Callable[[str], str]) -> None:
    """Refuses a setting that the engine would not obey. `source_of` a field says where the user gave it."""
    formats = [it for it in FORMAT_FIELDS if getattr(config, it) not in (None, "auto")]
    if formats and not config.abilities.loads_model:
        raise StartupError(f"{flag_name(formats[0])} has no effect with --engine {config.engine}, which has no model.")
    if config.engine != "vllm":
        if field := next((it for it in VLLM_FIELDS if getattr(config, it)), None):
            raise StartupError(f"{flag_name(field)} has no effect without --engine vllm.")
        return
    if config.transfer == "tcp":
        raise StartupError("--transfer tcp is refused with --engine vllm, whose KV blocks move through NIXL.")
    for reason, fields in UNUSABLE.items():
        for field in fields:
            if getattr(config, field) != ServeConfig.model_fields[field].default:
                raise StartupError(f"{flag_name(field)} is refused with --engine vllm, since {reason}.")
    for field in VLLM_ARGS_FIELDS:
        for name, values in flags_in(shlex.split(getattr(config, field) or "")).items():
            if advice := _objection(config, name, values[0] if values else None):
                raise StartupError(f"--{name} is refused in {source_of(field)}. {advice}.")


def field_for(name: str) -> str:
    """Our setting that does the work of that flag of vLLM's, if we have one."""
    switch = name.removeprefix("no-")
    return "kv_blocks" if name == "kv-cache-memory-bytes" else RENAMED.get(switch, switch).replace("-", "_")


def _objection(config: ServeConfig, name: str, value: str | None) -> str | None:
    field = field_for(name)
    # With dummy weights, kvrelay must know not to download the real ones.
    if field in PER_POOL_FIELDS and (field, value) != ("load_format", "dummy"):
        return _set_too(config, [field])
    if matches(name, "speculative-config spec-*"):
        return _set_too(config, SPECULATION_FIELDS)
    if field in ServeConfig.model_fields:
        return f"Use kvrelay's own {flag_name(field)}"
    if name.startswith("kv-offloading-") and config.may_hand_off:
        return "Its connector would replace the one for hand-offs, so it needs --disagg never"
    if is_server_only(name):
        return "It is for vLLM's HTTP server, which does not run"
    return conflict(name, value)


def _set_too(config: ServeConfig, fields: list[str]) -> str | None:
    given = (it for it in fields if it in config.model_fields_set and getattr(config, it) not in (None, "auto"))
    return next((f"kvrelay's own {flag_name(field)} is set too. Give one of the two" for field in given), None)
