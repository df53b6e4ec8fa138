"""What our settings mean with `--engine vllm`."""

from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol.wire import Role


def engine_arguments(config: ServeConfig, role: Role) -> list[str]:
    """The arguments of vLLM's engine that follow from our settings, and then the user's own."""
    values = {
        "--tensor-parallel-size": config.tensor_size_of(role),
        "--load-format": None if config.load_format == "auto" else config.load_format,
        "--dtype": None if config.dtype == "auto" else config.dtype,
        "--max-model-len": config.max_model_len,
        # vLLM's attention backends need sizes of their own, so our default is not imposed.
        "--block-size": config.block_size if "block_size" in config.model_fields_set else None,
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
