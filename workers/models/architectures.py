"""Which checkpoints the native decoder computes, as far as config.json shows. It needs no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kvrelay.core.checkpoints.checkpoint import Checkpoint

Values = Mapping[str, tuple[Any, ...]]  # For each field of config.json, the values that are handled.

_SILU: Values = {"hidden_act": ("silu",)}
_GELU: Values = {"hidden_activation": ("gelu_pytorch_tanh",)}
_SIGMOID_ROUTER: Values = {"scoring_func": ("sigmoid",), "topk_method": ("noaux_tc",), "moe_layer_freq": (1,)}


@dataclass(frozen=True, slots=True)
class Architecture:
    family: str  # Its module in families/.
    # Fields that transformers' code reads. With another value, the model is left to that code if it can be.
    options: Values = field(default_factory=lambda: _SILU)
    # Fields that only the publisher's code reads. With another value, nothing here would compute the model.
    assumed: Values = field(default_factory=dict)
    also_reads: tuple[str, ...] = ()  # Fields of `FOREIGN` that not every version of transformers' config declares.
    text_type: str | None = None  # The `model_type` of transformers' config for the text model, if it is another.
    prefix: str = "model"  # Of the text model's tensors, as published.
    partial_rope: bool = False  # It honours `partial_rotary_factor`.
    ships_code: bool = False  # The published checkpoints have an `auto_map` to code that computes the same.


_LLAMA = Architecture("llama")
# Its text model may be of any type. Where `text_config` names none, it is a Llama, and the outer type shows through.
_SMOLVLM = Architecture(
    "llama", {**_SILU, "model_type": ("llama", "idefics3", "smolvlm")}, text_type="llama", prefix="model.text_model"
)
_QWEN_VL = Architecture("llama", assumed={"norm_topk_prob": (True,)}, prefix="model.language_model")
_GEMMA3 = Architecture(
    "gemma3",
    {**_GELU, "use_bidirectional_attention": (False,)},
    {"attn_logit_softcapping": ()},
    text_type="gemma3_text",
)
_GEMMA4 = Architecture("gemma4", {**_GELU, "use_bidirectional_attention": ("vision",)}, text_type="gemma4_text")
_QWEN_NEXT = Architecture("qwen3_next", assumed={"use_sliding_window": (False,)}, partial_rope=True)
_QWEN_3_5 = replace(
    _QWEN_NEXT,
    assumed={
        "attn_output_gate": (True,),
        "output_gate_type": ("silu", "swish"),
        "mlp_only_layers": ([],),
        "norm_topk_prob": (True,),
    },
)
_DEEPSEEK = Architecture("deepseek", assumed=_SIGMOID_ROUTER, text_type="deepseek_v3", ships_code=True)
_LLAMA4 = Architecture("llama4", text_type="llama4_text")

ARCHITECTURES: dict[str, Architecture] = {
    **dict.fromkeys(("llama", "mixtral", "qwen2", "qwen3", "qwen3_moe", "smollm3"), _LLAMA),
    "mistral": replace(_LLAMA, options={**_SILU, "layer_types": ()}),  # With those, transformers takes it as Ministral.
    **dict.fromkeys(("idefics3", "smolvlm"), _SMOLVLM),
    "qwen3_vl": replace(_QWEN_VL, text_type="qwen3_vl_text"),
    "qwen3_vl_moe": replace(_QWEN_VL, text_type="qwen3_vl_moe_text"),
    "gpt_oss": Architecture("gpt_oss", {}, also_reads=("swiglu_limit",)),
    "gemma3_text": _GEMMA3,
    "gemma3": replace(_GEMMA3, prefix="language_model.model"),
    "gemma4_text": _GEMMA4,
    "gemma4": replace(_GEMMA4, prefix="model.language_model"),
    "qwen3_next": _QWEN_NEXT,
    "qwen3_5_text": _QWEN_3_5,
    "qwen3_5": replace(_QWEN_3_5, text_type="qwen3_5_text", prefix="model.language_model"),
    "qwen3_5_moe_text": _QWEN_3_5,
    "qwen3_5_moe": replace(_QWEN_3_5, text_type="qwen3_5_moe_text", prefix="model.language_model"),
    "deepseek_v3": _DEEPSEEK,
    "kimi_k2": _DEEPSEEK,
    "kimi_k25": replace(_DEEPSEEK, prefix="language_model.model"),
    "glm4_moe": Architecture("glm", assumed=_SIGMOID_ROUTER, partial_rope=True),
    "glm4_moe_lite": Architecture("deepseek", assumed=_SIGMOID_ROUTER),
    "minimax_m2": Architecture(
        "minimax",
        assumed={
            "scoring_func": ("sigmoid",),
            "use_routing_bias": (True,),
            "use_qk_norm": (True,),
            "qk_norm_type": ("per_layer",),
            "shared_intermediate_size": (0,),
            "sliding_window": (),
        },
        partial_rope=True,
        ships_code=True,
    ),
    "nemotron_h": Architecture(
        "nemotron",
        {"mlp_hidden_act": ("relu2",), "mamba_hidden_act": ("silu",)},
        {"sliding_window": (), "attention_bias": (False,), "mamba_proj_bias": (False,), "n_shared_experts": (1,)},
        prefix="backbone",
        partial_rope=True,  # It has no RoPE.
        ships_code=True,
    ),
    "llama4_text": _LLAMA4,
    "llama4": replace(_LLAMA4, prefix="language_model.model"),
}

# Fields by which other families change the computation, with the values that change nothing. A model whose own code
# does not read one would be computed without it.
FOREIGN: Values = {
    **dict.fromkeys(("attn_logit_softcapping", "final_logit_softcapping", "clip_qkv", "swiglu_limit"), (0,)),
    **dict.fromkeys(("kv_lora_rank", "attention_chunk_size", "num_kv_shared_layers"), (0,)),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier", "logits_scaling", "logit_scale"), (1,)),
    **dict.fromkeys(("attention_multiplier", "query_pre_attn_scalar", "llama_4_scaling"), ()),
}


def architecture_of(checkpoint: Checkpoint) -> Architecture | None:
    return ARCHITECTURES.get(str(checkpoint.config.get("model_type")))


def unhandled(config: Mapping[str, Any], values: Values) -> str | None:
    """The first field with another value, and that value. A null one counts as left out."""
    others = (name for name, handled in values.items() if config.get(name) not in (None, *handled))
    return next((f"{name} {config[name]!r:.60}" for name in others), None)


def fallback_cause(checkpoint: Checkpoint, trust_remote_code: bool) -> str | None:
    """What keeps a checkpoint from the native decoder, in words that follow "it has". None if nothing does."""
    if (architecture := architecture_of(checkpoint)) is None:
        return "no native family"
    has_code = "AutoModelForCausalLM" in checkpoint.config.get("auto_map", {})
    if trust_remote_code and has_code and not architecture.ships_code:
        return "model code of its own"
    return unhandled(checkpoint.text_config, {**architecture.options, "is_causal": (True,)})
