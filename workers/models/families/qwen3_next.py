"""Qwen3-Next, and Qwen3.5 with its MoE: three gated delta nets to a layer of attention, whose output is gated too."""

import torch
from torch import Tensor

from kvrelay.workers.kernels.specs import Routing
from kvrelay.workers.models.families.llama import has_qwen_experts
from kvrelay.workers.models.layers.attention import Attention, AttentionTraits
from kvrelay.workers.models.layers.block import Block, Mixer, Stack, standard_layer, standard_stack
from kvrelay.workers.models.layers.builder import Builder, Projection
from kvrelay.workers.models.layers.forward_pass import ForwardPass
from kvrelay.workers.models.layers.mlp import Mlp
from kvrelay.workers.models.layers.moe import MoE, Router, load_experts
from kvrelay.workers.models.layers.recurrent import DeltaNet
from kvrelay.workers.models.layers.rope import Rope


def build(builder: Builder) -> Stack:
    c = builder.config
    is_next = c.model_type == "qwen3_next"
    rope = Rope(c, c.head_dim, builder.weights.device, default_sections=() if is_next else (11, 11, 10))
    bias = c.attention_bias
    traits = AttentionTraits(rope, qkv_bias=bias, out_bias=bias, head_norms=True, plus_one=True)
    blocks: list[Block] = []
    for index, layer in builder.layers():
        first: Mixer
        if c.layer_types[index] == "linear_attention":
            first = DeltaNet(builder, f"{layer}.linear_attn", is_grouped=is_next)
        else:
            first = _GatedAttention(builder, f"{layer}.self_attn", traits)
        is_sparse = has_qwen_experts(c, index) if is_next else c.model_type == "qwen3_5_moe_text"
        module = f"{layer}.mlp"
        mlp = _moe(builder, module, is_next) if is_sparse else Mlp(builder, module, c.intermediate_size)
        blocks += standard_layer(builder, layer, first, mlp, plus_one=True)
    return standard_stack(builder, blocks, plus_one=True)


def _moe(builder: Builder, module: str, is_next: bool) -> MoE:
    c = builder.config
    routing = Routing(c.num_experts_per_tok, c.norm_topk_prob if is_next else True)
    sizes = c.num_experts, c.moe_intermediate_size
    experts = load_experts(builder, f"{module}.experts", *sizes, published="apart" if is_next else "stacked")
    shared = Mlp(builder, f"{module}.shared_expert", c.shared_expert_intermediate_size)
    gate = builder.plain_linear(f"{module}.shared_expert_gate", 1, builder.hidden)
    router = Router(builder, f"{module}.gate", c.num_experts, routing)
    return MoE(router, experts, lambda x, run: shared(x, run).mul_(gate(x).sigmoid_()))


class _GatedAttention(Attention):
    def load_projections(self, builder: Builder, module: str) -> list[Projection]:
        """`q_proj` holds each head's query and then its gate."""
        assert self.rope
        both = builder.projection(
            f"{module}.q_proj", self.heads.times(2 * self.dim), builder.hidden, self.traits.qkv_bias
        )
        queries, gates = torch.arange(2 * self.heads.length * self.dim).view(-1, 2, self.dim).unbind(1)
        self._gate = builder.merge(both.take(gates.flatten()))
        return [both.take(queries[:, self.rope.order].flatten()), *self.load_kv(builder, module)]

    def __call__(self, x: Tensor, run: ForwardPass) -> Tensor:
        return self.out(self._gate(run.keep(x)).sigmoid_().mul_(self.attend(self.store(x, run), run)))
