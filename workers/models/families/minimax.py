"""MiniMax M2: experts in every layer, and one norm across all of a token's queries and one across all of its keys."""

import torch
from torch import Tensor

from kvrelay.workers.kernels.specs import Routing
from kvrelay.workers.models.layers.attention import Attention, AttentionTraits
from kvrelay.workers.models.layers.block import Block, Stack, standard_layer, standard_stack
from kvrelay.workers.models.layers.builder import Builder
from kvrelay.workers.models.layers.forward_pass import ForwardPass
from kvrelay.workers.models.layers.moe import MoE, Router, load_experts
from kvrelay.workers.models.layers.rope import Rope


def build(builder: Builder) -> Stack:
    c = builder.config
    traits, count = AttentionTraits(Rope(c, c.head_dim, builder.weights.device)), c.num_local_experts
    blocks: list[Block] = []
    for _, layer in builder.layers():
        module = f"{layer}.block_sparse_moe"
        bias = builder.weights.get(f"{module}.e_score_correction_bias", count, dtype=torch.float32)
        router = Router(builder, f"{module}.gate", count, Routing(c.num_experts_per_tok, True, True, bias), wide=True)
        experts = load_experts(builder, f"{module}.experts", count, c.intermediate_size, names=("w1", "w3", "w2"))
        blocks += standard_layer(
            builder, layer, _Attention(builder, f"{layer}.self_attn", traits), MoE(router, experts)
        )
    return standard_stack(builder, blocks)


class _Attention(Attention):
    def __init__(self, builder: Builder, module: str, traits: AttentionTraits) -> None:
        super().__init__(builder, module, traits)
        assert self.rope
        parts, size, device = {"q": self.heads, "k": self.kv_heads}, builder.shard.size, builder.weights.device
        norms = [builder.norm(f"{module}.{name}_norm", heads.times(self.dim)) for name, heads in parts.items()]
        self._weight = torch.cat([norm.weight for norm in norms]).view(-1, self.dim)[:, self.rope.order].float()
        self._eps = builder.eps
        # [this rank's query and key heads, 2]: which of the two norms each head is under.
        self._members = torch.block_diag(*(torch.ones(it.length, 1) for it in parts.values())).to(device)
        # A KV head that several ranks hold is in the sum once for each, and so it is in the count.
        self._shares = self._members / (self._members.sum(0) * size * self.dim)

    def project(self, x: Tensor, run: ForwardPass) -> Tensor:
        qkv = super().project(x, run)
        normed = qkv[:, : len(self._weight)]
        wide = normed.float()
        means = run.sum(wide.square().sum(2) @ self._shares)  # [tokens, 2]
        scales = means.add_(self._eps).rsqrt_() @ self._members.T
        normed.copy_(wide * scales[:, :, None] * self._weight)
        return qkv
