"""Llama 4: three layers that attend within a chunk to a full one with no RoPE, and experts beside a shared one."""

import torch
from torch import Tensor

from kvrelay.workers.engine.cache.groups import FULL, Window
from kvrelay.workers.kernels.specs import HeadNorms, Routing
from kvrelay.workers.models.layers.attention import Attention, AttentionTraits
from kvrelay.workers.models.layers.block import Block, Mixer, Stack, standard_layer, standard_stack
from kvrelay.workers.models.layers.builder import Builder
from kvrelay.workers.models.layers.forward_pass import ForwardPass
from kvrelay.workers.models.layers.mlp import Mlp
from kvrelay.workers.models.layers.moe import Router, load_experts
from kvrelay.workers.models.layers.rope import Rope


def build(builder: Builder) -> Stack:
    c = builder.config
    rope = Rope(c, c.head_dim, builder.weights.device, neighbours=True)
    blocks: list[Block] = []
    for index, layer in builder.layers():
        window = Window(c.attention_chunk_size, True) if c.layer_types[index] == "chunked_attention" else FULL
        traits = AttentionTraits(rope if c.no_rope_layers[index] else None, window, c.attention_bias, c.attention_bias)
        module = f"{layer}.feed_forward"
        mlp = _moe(builder, module) if index in c.moe_layers else Mlp(builder, module, c.intermediate_size_mlp)
        blocks += standard_layer(builder, layer, _Attention(builder, f"{layer}.self_attn", traits), mlp)
    return standard_stack(builder, blocks)


class _Attention(Attention):
    def __init__(self, builder: Builder, module: str, traits: AttentionTraits) -> None:
        super().__init__(builder, module, traits)
        c = builder.config
        self._temperature = (c.floor_scale, c.attn_scale) if c.attn_temperature_tuning and not self.rope else None

    def load_head_norms(self, builder: Builder, module: str) -> HeadNorms | None:
        """The model norms after RoPE and the kernels before. That is the same, once RoPE's own scale is undone."""
        if not (self.rope and builder.config.use_qk_norm):
            return None
        weight = builder.ones(self.dim).float() / self.rope.scale
        return HeadNorms(weight, weight, builder.eps / self.rope.scale**2)

    def project(self, x: Tensor, run: ForwardPass) -> Tensor:
        qkv = super().project(x, run)
        if self._temperature:
            stride, slope = self._temperature
            scales = ((run.batch.positions + 1) // stride).float().log1p_().mul_(slope).add_(1)
            qkv[:, : self.heads.length].mul_(scales[:, None, None])
        return qkv


def _moe(builder: Builder, module: str) -> Mixer:
    c = builder.config
    count, per_token = c.num_local_experts, c.num_experts_per_tok
    router = Router(builder, f"{module}.router", count, Routing(per_token, normalised=False, sigmoid=True))
    experts = load_experts(builder, f"{module}.experts", count, c.intermediate_size, published="transposed")
    shared = Mlp(builder, f"{module}.shared_expert", c.intermediate_size)

    def moe(x: Tensor, run: ForwardPass) -> Tensor:
        """A share scales the expert's input and not its output, so each choice is a row of its own."""
        chosen, shares = (part.reshape(-1, 1) for part in router(x, run))
        scaled = (x[:, None] * shares.view(len(x), -1, 1).to(x.dtype)).flatten(0, 1)
        routed = run.kernels.mix_experts(scaled, experts, chosen, torch.ones_like(shares))
        return shared(x, run).add_(routed if per_token == 1 else routed.view(len(x), per_token, -1).sum(1))

    return moe
