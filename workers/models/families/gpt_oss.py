"""gpt-oss: windows in every other layer, attention sinks, and experts with biases and a clamped activation."""

import torch

from kvrelay.workers.kernels.specs import Activation, Experts, Routing
from kvrelay.workers.models.layers.attention import Attention, AttentionTraits, sliding_window
from kvrelay.workers.models.layers.block import Block, Stack, standard_layer, standard_stack
from kvrelay.workers.models.layers.builder import Builder
from kvrelay.workers.models.layers.moe import MoE, Router
from kvrelay.workers.models.layers.rope import Rope
from kvrelay.workers.tensors.packed import take_rows


def build(builder: Builder) -> Stack:
    c = builder.config
    rope, routing = Rope(c, c.head_dim, builder.weights.device), Routing(c.num_experts_per_tok, normalised=True)
    blocks: list[Block] = []
    for index, layer in builder.layers():
        traits = AttentionTraits(rope, sliding_window(c, index), c.attention_bias, c.attention_bias, sinks=True)
        router = Router(builder, f"{layer}.mlp.router", c.num_local_experts, routing, bias=True)
        moe = MoE(router, _experts(builder, f"{layer}.mlp.experts"))
        blocks += standard_layer(builder, layer, Attention(builder, f"{layer}.self_attn", traits), moe)
    return standard_stack(builder, blocks)


def _experts(builder: Builder, module: str) -> Experts:
    c, weights, hidden = builder.config, builder.weights, builder.hidden
    count, inner = c.num_local_experts, weights.cut(c.intermediate_size, builder.shard)
    gates_first = torch.arange(2 * inner.length).view(-1, 2).T.flatten()  # Gate and up rows alternate in the file.
    gate_up = weights.stacked(f"{module}.gate_up_proj", count, inner.times(2), hidden, transposed=True)
    gate_up = take_rows(gate_up, gates_first)
    return Experts(
        builder.hold(gate_up),
        builder.hold(weights.stacked(f"{module}.down_proj", count, hidden, inner, transposed=True)),
        Activation("clamped", float(getattr(c, "swiglu_alpha", 1.702)), float(getattr(c, "swiglu_limit", 7))),
        weights.get(f"{module}.gate_up_proj_bias", count, inner.times(2))[:, gates_first].contiguous(),
        weights.get(f"{module}.down_proj_bias", count, hidden) if builder.shard.rank == 0 else None,
    )
