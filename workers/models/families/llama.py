"""Llama and the models that differ from it in a few traits: Mistral, Mixtral, SmolLM3, and Qwen 2, 3 and 3-VL."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kvrelay.workers.engine.cache.groups import Window
from kvrelay.workers.kernels.specs import Routing
from kvrelay.workers.models.layers.attention import Attention, AttentionTraits, head_dim, sliding_window
from kvrelay.workers.models.layers.block import Block, Mixer, Stack, standard_layer, standard_stack
from kvrelay.workers.models.layers.builder import Builder
from kvrelay.workers.models.layers.deepstack import with_image_features
from kvrelay.workers.models.layers.mlp import Mlp
from kvrelay.workers.models.layers.moe import MoE, Router, load_experts
from kvrelay.workers.models.layers.rope import Rope

_QWEN_VL = ("qwen3_vl_text", "qwen3_vl_moe_text")


def _biases(c: Any) -> dict[str, bool]:
    return {"qkv_bias": c.attention_bias, "out_bias": c.attention_bias}


# From the config and a layer's index, to fields of `AttentionTraits`.
_TRAITS: dict[str, Callable[[Any, int], dict[str, Any]]] = {
    "llama": lambda c, _: _biases(c),
    "mistral": lambda c, _: {"window": Window(c.sliding_window or 0)},
    "mixtral": lambda c, _: {"window": Window(c.sliding_window or 0)},
    "qwen2": lambda c, index: {"qkv_bias": True, "window": sliding_window(c, index)},
    "qwen3": lambda c, index: {**_biases(c), "head_norms": True, "window": sliding_window(c, index)},
    "qwen3_moe": lambda c, _: {**_biases(c), "head_norms": True, "window": Window(c.sliding_window or 0)},
    **dict.fromkeys(_QWEN_VL, lambda c, _: {**_biases(c), "head_norms": True}),
    "smollm3": lambda c, index: {**_biases(c), "window": sliding_window(c, index)},
}


def build(builder: Builder) -> Stack:
    c = builder.config
    c.head_dim = head_dim(c)  # transformers' RoPE scalings fail on a null one, which is Mixtral's default.
    is_qwen_vl = c.model_type in _QWEN_VL
    rope = Rope(c, c.head_dim, builder.weights.device, default_sections=(24, 20, 20) if is_qwen_vl else ())
    blocks: list[Block] = []
    for index, layer in builder.layers():
        traits = AttentionTraits(rope, **_TRAITS[c.model_type](c, index))
        if c.model_type == "smollm3" and not c.no_rope_layers[index]:
            traits = replace(traits, rope=None)
        attention = Attention(builder, f"{layer}.self_attn", traits)
        blocks += standard_layer(builder, layer, attention, _mlp(builder, index, layer))
        if is_qwen_vl:
            blocks[-1] = with_image_features(blocks[-1], index)
    return standard_stack(builder, blocks)


def has_qwen_experts(c: Any, index: int) -> bool:
    return bool(c.num_experts > 0 and index not in c.mlp_only_layers and (index + 1) % c.decoder_sparse_step == 0)


def _mlp(builder: Builder, index: int, layer: str) -> Mixer:
    c = builder.config
    if c.model_type == "mixtral":
        module, count = f"{layer}.block_sparse_moe", c.num_local_experts
        experts = load_experts(builder, f"{module}.experts", count, c.intermediate_size, names=("w1", "w3", "w2"))
        return MoE(Router(builder, f"{module}.gate", count, Routing(c.num_experts_per_tok, True)), experts)
    if c.model_type == "qwen3_moe" and has_qwen_experts(c, index):
        router = Router(builder, f"{layer}.mlp.gate", c.num_experts, Routing(c.num_experts_per_tok, c.norm_topk_prob))
        return MoE(router, load_experts(builder, f"{layer}.mlp.experts", c.num_experts, c.moe_intermediate_size))
    if c.model_type == "qwen3_vl_moe_text" and has_qwen_experts(c, index):
        return _qwen_vl_moe(builder, f"{layer}.mlp")
    return Mlp(builder, f"{layer}.mlp", c.intermediate_size, bias=c.model_type in ("llama", "smollm3") and c.mlp_bias)


def _qwen_vl_moe(builder: Builder, module: str) -> MoE:
    """The published experts are transposed. transformers 5 saves them the other way round, under the same names."""
    c, experts, has_shape = builder.config, f"{module}.experts", builder.weights.has_shape
    count, width = c.num_experts, c.moe_intermediate_size
    shapes = {"gate_up_proj": (2 * width, builder.hidden), "down_proj": (builder.hidden, width)}
    is_resaved = all(has_shape(f"{experts}.{name}", count, *shape) for name, shape in shapes.items())
    router = Router(builder, f"{module}.gate", count, Routing(c.num_experts_per_tok, True))
    return MoE(
        router, load_experts(builder, experts, count, width, published="stacked" if is_resaved else "transposed")
    )
