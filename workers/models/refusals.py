"""Refuses the models that config.json alone shows to be unsupported, before any weight is downloaded.

These give the quick, specific message. What they miss is caught when the model is probed.
"""

import re

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig, flag_name
from kvrelay.core.errors import UnsupportedModelError
from kvrelay.workers.models.formats.declared import quantization_obstacle
from kvrelay.workers.models.native_spec import ARCHITECTURES
from kvrelay.workers.tensors.shard import size_obstacle

ONLY_NATIVE_SPLITS = (
    "it runs through transformers' model code, which is not split between devices. The only size that works is 1"
)

_PAGED_LAYER_TYPES = {"full_attention", "sliding_attention", "attention"}
_RECURRENT_KEYS = (
    "state_size",
    "mamba_d_state",
    "ssm_state_size",
    "linear_conv_kernel_dim",
    "lru_width",
    "rescale_every",
    "mlstm_round_up_to_multiple_of",
)
# A class with no head, such as LlamaModel, may still generate: with tied embeddings, it has all the weights.
_OTHER_HEAD = re.compile(r"For(?!CausalLM|ConditionalGeneration)[A-Z]")


def check_supported(checkpoint: Checkpoint) -> None:
    name = f"{checkpoint.name} ({checkpoint.config.get('model_type', 'no model_type')})"
    if reason := _other_task(checkpoint):
        raise UnsupportedModelError(name, reason, vllm_may_help=False)
    if reason := _obstacle(checkpoint):
        raise UnsupportedModelError(name, reason)


def check_parallel(checkpoint: Checkpoint, config: ServeConfig) -> None:
    """An empty pool's size is checked too, as the pool may be resized."""
    for role in ("prefill", "decode") if config.abilities.is_native else ():
        size, own = config.devices_of(role), f"{role}_tensor_parallel_size"
        if size > 1 and (reason := _obstacle_to_splitting(checkpoint, size, config.trust_remote_code)):
            flag = flag_name(own if getattr(config, own) else "tensor_parallel_size")
            raise UnsupportedModelError(f"{checkpoint.name} with {flag} {size}", reason)


def runs_own_code(checkpoint: Checkpoint, trust_remote_code: bool) -> bool:
    return trust_remote_code and "AutoModelForCausalLM" in checkpoint.config.get("auto_map", {})


def _obstacle_to_splitting(checkpoint: Checkpoint, size: int, trust_remote_code: bool) -> str | None:
    config = checkpoint.config
    is_native = str(config.get("model_type")) in ARCHITECTURES and config.get("hidden_act", "silu") == "silu"
    if not is_native or runs_own_code(checkpoint, trust_remote_code):
        return ONLY_NATIVE_SPLITS
    heads = config.get("num_attention_heads", 0)
    kv_heads = config.get("num_key_value_heads", 0)
    # A count that is left out has a default of the family's, which the worker knows.
    given = all(type(count) is int and count > 0 for count in (heads, kv_heads))
    return size_obstacle(size, heads, kv_heads) if given else None


def _obstacle(checkpoint: Checkpoint) -> str | None:
    config = checkpoint.text_config
    if checkpoint.has_mistral_config:
        return "it is in Mistral's own format, with params.json and no config.json"
    if reason := quantization_obstacle(checkpoint, is_native=str(config.get("model_type")) in ARCHITECTURES):
        return reason
    if config.get("kv_lora_rank"):
        return "it uses a latent-attention cache (kv_lora_rank), which is not supported"
    if keys := [key for key in _RECURRENT_KEYS if config.get(key)]:
        return f"it keeps recurrent state ({keys[0]}), which a KV pool cannot hold"
    if others := sorted(set(config.get("layer_types") or ()) - _PAGED_LAYER_TYPES):
        return f"it has {', '.join(others)} layers, and only full and sliding attention is supported"
    return None


def _other_task(checkpoint: Checkpoint) -> str | None:
    architectures = checkpoint.config.get("architectures") or ()
    if checkpoint.text_config.get("is_encoder_decoder"):
        return "it is an encoder-decoder model, not a causal one"
    if architectures and all(_OTHER_HEAD.search(name) for name in architectures):
        return f"{architectures[0]} is not a causal language model"
    return None
