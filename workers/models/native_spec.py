"""How each Llama-like family differs. A family is native if it has an entry here."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


@dataclass(frozen=True, slots=True)
class Traits:
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    head_norms: bool = False
    window: int = 0
    rope: bool = True


def _window(config: Any, layer: int) -> int:
    return (config.sliding_window or 0) if config.layer_types[layer] == "sliding_attention" else 0


_FAMILIES: dict[str, Callable[[Any, int], Traits]] = {
    "llama": lambda c, _: Traits(c.attention_bias, c.attention_bias, c.mlp_bias),
    "mistral": lambda c, _: Traits(window=c.sliding_window or 0),
    "qwen2": lambda c, layer: Traits(qkv_bias=True, window=_window(c, layer)),
    "qwen3": lambda c, layer: Traits(c.attention_bias, c.attention_bias, head_norms=True, window=_window(c, layer)),
    "smollm3": lambda c, layer: Traits(
        c.attention_bias,
        c.attention_bias,
        c.mlp_bias,
        window=_window(c, layer),
        rope=bool(c.no_rope_layers[layer]),
    ),
}


@dataclass(frozen=True, slots=True)
class NativeSpec:
    config: Any  # transformers' config object.
    head_dim: int
    layers: list[Traits]

    @property
    def num_parameters(self) -> int:
        """Of the matrices, which is nearly all."""
        c = self.config
        attention = 2 * (c.num_attention_heads + c.num_key_value_heads) * self.head_dim
        embeddings = c.vocab_size * (1 if c.tie_word_embeddings else 2)
        return int(c.hidden_size * (len(self.layers) * (attention + 3 * c.intermediate_size) + embeddings))


def native_spec(config: Any) -> NativeSpec | None:
    """None for a model that the native decoder does not compute exactly. It goes through transformers."""
    family = _FAMILIES.get(config.model_type)
    if (
        family is None
        or config.hidden_act != "silu"
        or config.rope_parameters.get("partial_rotary_factor", 1) != 1
        or config.rope_parameters["rope_type"] not in ("default", *ROPE_INIT_FUNCTIONS)
        or not getattr(config, "is_causal", True)
    ):
        return None
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return NativeSpec(config, head_dim, [family(config, layer) for layer in range(config.num_hidden_layers)])
