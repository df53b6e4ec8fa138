"""GLM-4.5 to 4.7: DeepSeek's experts, with plain attention that rotates half of each head."""

from kvrelay.workers.models.families.deepseek import mlp_or_moe
from kvrelay.workers.models.layers.attention import Attention, AttentionTraits, head_dim
from kvrelay.workers.models.layers.block import Block, Stack, standard_layer, standard_stack
from kvrelay.workers.models.layers.builder import Builder
from kvrelay.workers.models.layers.rope import Rope


def build(builder: Builder) -> Stack:
    c = builder.config
    rope = Rope(c, head_dim(c), builder.weights.device)
    traits = AttentionTraits(rope, qkv_bias=c.attention_bias, head_norms=c.use_qk_norm)
    blocks: list[Block] = []
    for index, layer in builder.layers():
        attention = Attention(builder, f"{layer}.self_attn", traits)
        blocks += standard_layer(builder, layer, attention, mlp_or_moe(builder, index, f"{layer}.mlp"))
    return standard_stack(builder, blocks)
