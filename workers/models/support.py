"""Refusals that config.json alone justifies, made before any weight is downloaded.

These give the quick, specific message. What they miss is caught when the model is probed.
"""

from kvrelay.core.checkpoint import Checkpoint
from kvrelay.core.errors import UnsupportedModelError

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
_GENERATING_HEADS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def check_supported(checkpoint: Checkpoint) -> None:
    if reason := _obstacle(checkpoint):
        kind = checkpoint.config.get("model_type", "no model_type")
        raise UnsupportedModelError(f"{checkpoint.name} ({kind})", reason)


def _obstacle(checkpoint: Checkpoint) -> str | None:
    config = checkpoint.text_config
    if quantisation := config.get("quantization_config") or config.get("quantization"):
        method = quantisation.get("quant_method", "unnamed") if isinstance(quantisation, dict) else quantisation
        return f"its weights are quantised ({method}), and only unquantised weights are supported"
    if config.get("kv_lora_rank"):
        return "it uses a latent-attention cache (kv_lora_rank), which is not supported"
    if keys := [key for key in _RECURRENT_KEYS if config.get(key)]:
        return f"it keeps recurrent state ({keys[0]}), which a KV pool cannot hold"
    if others := sorted(set(config.get("layer_types") or ()) - _PAGED_LAYER_TYPES):
        return f"it has {', '.join(others)} layers, and only full and sliding attention is supported"
    architectures = checkpoint.config.get("architectures") or ()
    if config.get("is_encoder_decoder"):
        return "it is an encoder-decoder model, not a causal one"
    if architectures and not any(name.endswith(_GENERATING_HEADS) for name in architectures):
        return f"{architectures[0]} is not a causal language model"
    return None
