"""Gemma 3: five windows to a full layer, each kind with its own RoPE, and a norm after each block as well as before."""

from dataclasses import replace
from functools import partial

from kvrelay.workers.kernels.specs import Activation
from kvrelay.workers.models.layers.attention import Attention, AttentionTraits, sliding_window
from kvrelay.workers.models.layers.block import Block, Residual, Stack
from kvrelay.workers.models.layers.builder import Builder
from kvrelay.workers.models.layers.mlp import Mlp
from kvrelay.workers.models.layers.rope import Rope


def build(builder: Builder) -> Stack:
    c, norm = builder.config, partial(builder.norm, plus_one=True)
    ropes = {kind: Rope(c, c.head_dim, builder.weights.device, layer_type=kind) for kind in set(c.layer_types)}
    blocks: list[Block] = []
    for index, layer in builder.layers():
        traits = AttentionTraits(
            ropes[c.layer_types[index]],
            sliding_window(c, index),
            c.attention_bias,
            c.attention_bias,
            head_norms=True,
            plus_one=True,
            scale=c.query_pre_attn_scalar**-0.5,
        )
        attention = Attention(builder, f"{layer}.self_attn", traits)
        attention.spec = replace(attention.spec, sees_whole_images=True)
        mlp = Mlp(builder, f"{layer}.mlp", c.intermediate_size, Activation("gelu"))
        blocks += [
            Residual(norm(f"{layer}.input_layernorm"), attention, norm(f"{layer}.post_attention_layernorm")),
            Residual(norm(f"{layer}.pre_feedforward_layernorm"), mlp, norm(f"{layer}.post_feedforward_layernorm")),
        ]
    last = norm(f"{builder.prefix}.norm")
    return Stack(blocks, last, embedding_scale=c.hidden_size**0.5, logit_softcap=c.final_logit_softcapping)
