"""DeepSeek V3 and R1, Kimi K2 and GLM-4.7-Flash: latent attention, and many small experts beside a shared one."""

from kvrelay.workers.models.layers.block import Block, Mixer, Stack, standard_layer, standard_stack
from kvrelay.workers.models.layers.builder import Builder
from kvrelay.workers.models.layers.latent_attention import LatentAttention
from kvrelay.workers.models.layers.mlp import Mlp
from kvrelay.workers.models.layers.moe import MoE, grouped_router, load_experts
from kvrelay.workers.models.layers.rope import Rope


def build(builder: Builder) -> Stack:
    c = builder.config
    rope = Rope(c, c.qk_rope_head_dim, builder.weights.device, neighbours=bool(c.rope_interleave))
    blocks: list[Block] = []
    for index, layer in builder.layers():
        attention = LatentAttention(builder, f"{layer}.self_attn", rope)
        blocks += standard_layer(builder, layer, attention, mlp_or_moe(builder, index, f"{layer}.mlp"))
    return standard_stack(builder, blocks)


def mlp_or_moe(builder: Builder, index: int, module: str) -> Mixer:
    c = builder.config
    is_listed = c.model_type == "glm4_moe_lite"
    if c.mlp_layer_types[index] != "sparse" if is_listed else index < c.first_k_dense_replace:
        return Mlp(builder, module, c.intermediate_size)
    width, shared = c.moe_intermediate_size, f"{module}.shared_experts"
    experts = load_experts(builder, f"{module}.experts", c.n_routed_experts, width)
    if not c.n_shared_experts:
        builder.spare.append(shared)  # transformers saves it with no rows.
    mlp = Mlp(builder, shared, width * c.n_shared_experts) if c.n_shared_experts else None
    return MoE(grouped_router(builder, f"{module}.gate"), experts, mlp)
