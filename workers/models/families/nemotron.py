"""Nemotron 3 and Nemotron-H. A layer is one block: Mamba-2, attention with no positions, an MLP, or experts."""

from torch import Tensor

from kvrelay.workers.kernels.specs import Activation
from kvrelay.workers.models.layers.attention import Attention, AttentionTraits
from kvrelay.workers.models.layers.block import Block, Mixer, Residual, Stack
from kvrelay.workers.models.layers.builder import Builder
from kvrelay.workers.models.layers.forward_pass import ForwardPass
from kvrelay.workers.models.layers.mlp import Mlp
from kvrelay.workers.models.layers.moe import MoE, grouped_router, load_experts
from kvrelay.workers.models.layers.recurrent import Mamba

_RELU2 = Activation("relu2")


def build(builder: Builder) -> Stack:
    blocks: list[Block] = [
        Residual(builder.norm(f"{layer}.norm"), _mixer(builder, builder.config.layer_types[index], f"{layer}.mixer"))
        for index, layer in builder.layers()
    ]
    return Stack(blocks, builder.norm(f"{builder.prefix}.norm_f"), embeddings="embeddings")


def _mixer(builder: Builder, kind: str, module: str) -> Mixer:
    c = builder.config
    if kind == "linear_attention":
        return Mamba(builder, module)
    if kind == "full_attention":
        return Attention(builder, module, AttentionTraits(rope=None))
    if kind == "mlp":
        return Mlp(builder, module, c.intermediate_size, _RELU2, bias=c.mlp_bias)
    sizes, latent = (c.n_routed_experts, c.moe_intermediate_size), c.moe_latent_size
    router = grouped_router(builder, f"{module}.gate")
    experts = load_experts(builder, f"{module}.experts", *sizes, _RELU2, hidden=latent)
    shared = Mlp(builder, f"{module}.shared_experts", c.moe_shared_expert_intermediate_size, _RELU2, bias=c.mlp_bias)
    if not latent:
        return MoE(router, experts, shared)
    narrow = builder.linear(f"{module}.fc1_latent_proj", latent, builder.hidden, c.mlp_bias)
    widen = builder.output(f"{module}.fc2_latent_proj", latent, c.mlp_bias)

    def latent_moe(x: Tensor, run: ForwardPass) -> Tensor:
        """The experts work on narrower rows. Widening is linear, so each rank widens its own part."""
        return widen(run.kernels.mix_experts(narrow(x), experts, *router(x, run))).add_(shared(x, run))

    return latent_moe
