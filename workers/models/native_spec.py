"""How each Llama-like architecture differs. One is native if it has an entry here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from kvrelay.workers.tensors.shard import Shard


@dataclass(frozen=True, slots=True)
class MoE:
    """A layer's experts, and what the published checkpoints call them."""

    count: int
    per_token: int
    width: int
    normalised: bool  # The chosen experts' shares are scaled to add up to 1.
    module: str = "mlp"
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True, slots=True)
class Traits:
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    window: int = 0
    rope: bool = True
    moe: MoE | None = None


def _window(config: Any, layer: int) -> int:
    return (config.sliding_window or 0) if config.layer_types[layer] == "sliding_attention" else 0


def _mixtral(c: Any, _: int) -> Traits:
    sizes = c.num_local_experts, c.num_experts_per_tok, c.intermediate_size
    return Traits(window=c.sliding_window or 0, moe=MoE(*sizes, True, "block_sparse_moe", ("w1", "w3", "w2")))


def _qwen3_moe(c: Any, layer: int) -> Traits:
    sparse = c.num_experts > 0 and layer not in c.mlp_only_layers and (layer + 1) % c.decoder_sparse_step == 0
    moe = MoE(c.num_experts, c.num_experts_per_tok, c.moe_intermediate_size, c.norm_topk_prob)
    window = c.sliding_window or 0
    return Traits(c.attention_bias, c.attention_bias, head_norms=True, window=window, moe=moe if sparse else None)


ARCHITECTURES: dict[str, Callable[[Any, int], Traits]] = {
    "llama": lambda c, _: Traits(c.attention_bias, c.attention_bias, c.mlp_bias),
    "mistral": lambda c, _: Traits(window=c.sliding_window or 0),
    "mixtral": _mixtral,
    "qwen2": lambda c, layer: Traits(qkv_bias=True, window=_window(c, layer)),
    "qwen3": lambda c, layer: Traits(c.attention_bias, c.attention_bias, head_norms=True, window=_window(c, layer)),
    "qwen3_moe": _qwen3_moe,
    "smollm3": lambda c, layer: Traits(
        c.attention_bias, c.attention_bias, c.mlp_bias, window=_window(c, layer), rope=bool(c.no_rope_layers[layer])
    ),
}


@dataclass(frozen=True, slots=True)
class NativeSpec:
    config: Any  # transformers' config object.
    head_dim: int
    layers: list[Traits]

    @property
    def has_stray_window(self) -> bool:
        """The family reads no `sliding_window`, and yet transformers' cache would drop what lies beyond it."""
        stated = getattr(self.config, "sliding_window", None) and not getattr(self.config, "layer_types", None)
        return bool(stated) and not any(layer.window for layer in self.layers)

    def count_parameters(self, shard: Shard) -> int:
        """Of one rank's matrices, which is nearly all that it holds."""
        c = self.config
        heads = shard.slice_of(c.num_attention_heads).length + shard.kv_heads(c.num_key_value_heads).length
        rows = shard.slice_of(c.vocab_size).length * (1 if c.tie_word_embeddings else 2)
        for moe in (layer.moe for layer in self.layers):
            count, width = (moe.count, moe.width) if moe else (1, c.intermediate_size)
            rows += 2 * heads * self.head_dim + 3 * count * shard.slice_of(width).length
        return int(c.hidden_size * rows)


def native_spec(config: Any) -> NativeSpec | None:
    """None for a model that the native decoder does not compute exactly. It goes through transformers."""
    # Here, because it imports torch, and `ARCHITECTURES` is also read before the cluster starts.
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    family = ARCHITECTURES.get(config.model_type)
    if (
        family is None
        or config.hidden_act != "silu"
        or config.rope_parameters.get("partial_rotary_factor", 1) != 1
        or config.rope_parameters.get("rope_type") not in ("default", *ROPE_INIT_FUNCTIONS)
        or not getattr(config, "is_causal", True)
    ):
        return None
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    config.head_dim = head_dim  # transformers' RoPE scalings fail on a null one, which is Mixtral's default.
    return NativeSpec(config, head_dim, [family(config, layer) for layer in range(config.num_hidden_layers)])
