"""Refuses the models that config.json alone shows to be unsupported, before any weight is downloaded.

These give the quick, specific message. What they miss is caught when the model is loaded.
"""

import re
from collections.abc import Mapping
from typing import Any

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig, flag_name
from kvrelay.core.errors import UnsupportedModelError
from kvrelay.workers.models.architectures import architecture_of, fallback_cause, unhandled
from kvrelay.workers.models.formats.declared import quantization_obstacle, read_quantization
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
_OVERFLOW_FLOAT16 = {"gemma2", "gemma3", "gemma3_text", "glm4"}  # vLLM refuses the same.
_SPARSE_TYPES = ("deepseek_v32", "deepseek_v4", "glm_moe_dsa", "minimax_m3")
# A class with no head, such as LlamaModel, may still generate: with tied embeddings, it has all the weights.
_OTHER_HEAD = re.compile(r"For(?!CausalLM|ConditionalGeneration)[A-Z]")


def check_supported(checkpoint: Checkpoint, trust_remote_code: bool = False, quantization: str | None = None) -> None:
    if reason := _other_task(checkpoint):
        raise UnsupportedModelError(_name(checkpoint), reason, vllm_may_help=False)
    if checkpoint.has_mistral_config:
        raise refusal(checkpoint, "it is in Mistral's own format, with params.json and no config.json")
    if _has_sparse_attention(checkpoint):
        raise refusal(checkpoint, "it has sparse attention, which the native engine lacks")
    if (architecture := architecture_of(checkpoint)) and (
        it := unhandled(checkpoint.text_config, architecture.assumed)
    ):
        raise unhandled_field(checkpoint, it)
    if cause := fallback_cause(checkpoint, trust_remote_code):
        check_fallback(checkpoint, cause, quantization)
        return
    try:
        read_quantization(checkpoint, quantization)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(_name(checkpoint), *error.args[1:]) from error


def check_fallback(checkpoint: Checkpoint, cause: str, quantization: str | None) -> None:
    """For a model that would run through transformers' code, because it has `cause`."""
    config = checkpoint.text_config
    if reason := quantization_obstacle(checkpoint, quantization):
        raise refusal(checkpoint, f"{reason}. It has {cause}")
    if config.get("kv_lora_rank"):
        need = "latent attention (kv_lora_rank)"
    elif keys := [key for key in _RECURRENT_KEYS if config.get(key)]:
        need = f"recurrent state ({keys[0]})"
    elif others := sorted(set(config.get("layer_types") or ()) - _PAGED_LAYER_TYPES):
        need = f"{', '.join(others)} layers"
    else:
        return
    raise refusal(checkpoint, f"it has {cause}, and transformers' model code cannot be served with {need}")


def check_draft(checkpoint: Checkpoint, config: ServeConfig) -> None:
    """For a draft model of the native engine."""
    check_supported(checkpoint, config.trust_remote_code)
    check_dtype(checkpoint, config)
    if cause := fallback_cause(checkpoint, config.trust_remote_code):
        raise refusal(checkpoint, f"it has {cause}, and a draft model must run on the native decoder")
    if any(checkpoint.text_config.get(key) for key in _RECURRENT_KEYS):
        reason = "it has recurrent layers, whose state cannot be rolled back after a rejected draft"
        raise UnsupportedModelError(_name(checkpoint), reason, vllm_may_help=False)


def check_dtype(checkpoint: Checkpoint, config: ServeConfig) -> None:
    """An overflow would be no error, only wrong tokens."""
    if config.abilities.is_native and config.dtype == "float16" and _OVERFLOW_FLOAT16 & set(checkpoint.model_types):
        reason = "its activations outgrow that format. Use bfloat16 or float32"
        raise UnsupportedModelError(f"{checkpoint.name} with --dtype float16", reason, vllm_may_help=False)


def check_parallel(checkpoint: Checkpoint, config: ServeConfig) -> None:
    """An empty pool's size is checked too, as the pool may be resized."""
    for role in ("prefill", "decode") if config.abilities.is_native else ():
        size, own = config.devices_of(role), f"{role}_tensor_parallel_size"
        is_native = not fallback_cause(checkpoint, config.trust_remote_code)
        if size > 1 and (reason := split_obstacle(checkpoint.text_config, size) if is_native else ONLY_NATIVE_SPLITS):
            flag = flag_name(own if getattr(config, own) else "tensor_parallel_size")
            raise UnsupportedModelError(f"{checkpoint.name} with {flag} {size}", reason)


def split_obstacle(config: Mapping[str, Any], size: int) -> str | None:
    """For a native model. A count that config.json leaves out has a default of the family's, which the worker knows."""

    def counts(*values: Any) -> list[int]:
        return sorted({value for value in values if type(value) is int and value > 0})

    by_layer = layers.values() if isinstance(layers := config.get("per_layer_config"), dict) else ()
    kv_heads = counts(
        *(level.get("num_key_value_heads") for level in (config, *by_layer) if isinstance(level, Mapping)),
        config.get("attention_k_eq_v") and config.get("num_global_key_value_heads"),
    )
    groups = counts(config.get("linear_num_key_heads"), config.get("mamba_n_groups", config.get("n_groups")))
    if not (heads := counts(config.get("num_attention_heads"))):
        return None
    return size_obstacle(size, heads[0], () if config.get("kv_lora_rank") else kv_heads, groups)


def refusal(checkpoint: Checkpoint, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(_name(checkpoint), reason)


def unhandled_field(checkpoint: Checkpoint, setting: str) -> UnsupportedModelError:
    return refusal(checkpoint, f"its config.json has {setting}, which changes the computation and is not handled")


def _name(checkpoint: Checkpoint) -> str:
    return f"{checkpoint.name} ({checkpoint.config.get('model_type', 'no model_type')})"


def _has_sparse_attention(checkpoint: Checkpoint) -> bool:
    config = checkpoint.text_config
    if config.get("index_topk") or config.get("sparse_attention_config"):
        return True
    is_all_paged = set(config.get("layer_types") or ["unlisted"]) <= _PAGED_LAYER_TYPES
    return any(kind.startswith(_SPARSE_TYPES) for kind in checkpoint.model_types) and not is_all_paged


def _other_task(checkpoint: Checkpoint) -> str | None:
    architectures = checkpoint.config.get("architectures") or ()
    if checkpoint.text_config.get("is_encoder_decoder"):
        return "it is an encoder-decoder model, not a causal one"
    if architectures and all(_OTHER_HEAD.search(name) for name in architectures):
        return f"{architectures[0]} is not a causal language model"
    return None
