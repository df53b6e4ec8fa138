"""The linear layers that can take an adapter, and their shapes as far as config.json shows them.

This lets an adapter be refused before a worker sees it. A worker compares the adapter with the layers that it built.
"""

import re
from collections.abc import Mapping
from typing import Any

Shape = tuple[int | None, int | None]  # Outputs and inputs. None: config.json does not say.

# Text-only classes, and multimodal ones before and since transformers 4.52, differ only in these.
_WRAPPERS = re.compile(r"^((model|language_model|text_model|backbone)\.)+")
_IN_LAYER = re.compile(r"layers\.(\d{1,9})\.(.+)")
_MLP = re.compile(r"(mlp|feed_forward|mixer)(\.shared_experts?)?\.(gate|up|down)_proj")
_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
# The projections that only some families have, by a field that those families' configs have.
_FURTHER = {
    "kv_lora_rank": r"self_attn\.(q_a_proj|q_b_proj|kv_a_proj_with_mqa)",
    "linear_num_key_heads": r"linear_attn\.(in_proj_(qkv|z|b|a|qkvz|ba)|out_proj)",
    "mamba_num_heads": r"mixer\.(in_proj|out_proj|[qkvo]_proj|fc[12]_latent_proj)",
    "shared_expert_intermediate_size": r"mlp\.shared_expert_gate",
    "hidden_size_per_layer_input": r"per_layer_(input_gate|projection|model_projection)",
}
_TO_HIDDEN = ("o_proj", "out_proj", "fc2_latent_proj", "per_layer_projection")


def short_name(module: str) -> str:
    """Such as `layers.0.mlp.up_proj`, under whichever class the module was named."""
    return re.sub(r"^blocks\.", "layers.", _WRAPPERS.sub("", module))


def split_layer(module: str) -> tuple[int | None, str]:
    """A short name's layer, if it is in one, and the rest of the name."""
    found = _IN_LAYER.fullmatch(module)
    return (int(found[1]), found[2]) if found else (None, module)


def has_experts(config: Mapping[str, Any]) -> bool:
    return any(config.get(name) for name in _EXPERT_COUNTS)


def projection_shape(config: Mapping[str, Any], module: str) -> Shape | None:
    """For a native family, by its text config and a short name. None: it has no such layer that takes an adapter."""
    layer, path = split_layer(module)
    hidden, last = _product(config, "hidden_size"), path.rpartition(".")[2]
    if (layer is None) != (path == "per_layer_model_projection"):
        return None
    kinds = config.get("layer_types") or ()
    kind = kinds[layer] if layer is not None and layer < len(kinds) else None
    if kind and path.startswith("self_attn." if kind == "linear_attention" else "linear_attn."):
        return None
    if re.fullmatch(r"self_attn\.[qkvo]_proj", path):
        return _attention_shape(config, last, layer or 0, kind)
    if mlp := _MLP.fullmatch(path):
        if mlp[2] and not has_experts(config):
            return None
        is_uniform = not (has_experts(config) or config.get("use_double_wide_mlp"))
        inner = _product(config, "intermediate_size") if is_uniform else None
        return (hidden, inner) if last == "down_proj" else (inner, hidden)
    if any(config.get(field) and re.fullmatch(paths, path) for field, paths in _FURTHER.items()):
        return (hidden, None) if last in _TO_HIDDEN else (None, None if last == "q_b_proj" else hidden)
    return None


def _attention_shape(config: Mapping[str, Any], name: str, layer: int, kind: str | None) -> Shape | None:
    hidden = _product(config, "hidden_size")
    if name in ("k_proj", "v_proj"):
        sharing = config.get("num_kv_shared_layers")
        if config.get("kv_lora_rank") or (sharing and layer >= config.get("num_hidden_layers", 0) - sharing):
            return None
    if name == "v_proj" and config.get("attention_k_eq_v") and kind == "full_attention":
        return None
    heads = "num_key_value_heads" if name in ("k_proj", "v_proj") else "num_attention_heads"
    width = _product(config, heads, "head_dim")
    if config.get("kv_lora_rank") or str(config.get("model_type")).startswith("gemma4"):  # Heads of several sizes.
        width = None
    elif config.get("model_type") in ("llama", "mistral", "mixtral", "qwen2", "smollm3") and not config.get("head_dim"):
        count, total = _product(config, "num_attention_heads"), _product(config, heads)
        width = total * (hidden // count) if hidden and count and total else None
    elif width and name == "q_proj" and str(config.get("model_type")).startswith(("qwen3_next", "qwen3_5")):
        width *= 2  # With the heads' gates.
    return (hidden, width) if name == "o_proj" else (width, hidden)


def _product(config: Mapping[str, Any], *fields: str) -> int | None:
    product = 1
    for field in fields:
        if type(value := config.get(field)) is not int:
            return None
        product *= value
    return product
