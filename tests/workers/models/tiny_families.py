"""A tiny config for each native family, with every trait of the published models, and its checkpoint."""

from tests.workers.models.tiny_models import EXPERTS, save_random

YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
WINDOWS = {"head_dim": 16, "sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"] * 2}
GEMMA4 = WINDOWS | {"global_head_dim": 32, "final_logit_softcapping": 30.0, "vocab_size_per_layer_input": 256}
DELTA_NET = {
    "head_dim": 16, "layer_types": ["linear_attention", "full_attention"] * 2, "linear_num_key_heads": 2,
    "linear_num_value_heads": 6, "linear_key_head_dim": 8, "linear_value_head_dim": 12,
}  # fmt: skip
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 24}
GROUPED = {
    "n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "moe_intermediate_size": 16,
    "routed_scaling_factor": 1.5,
}  # fmt: skip
LATENT = GROUPED | {
    "num_key_value_heads": 4, "kv_lora_rank": 24, "q_lora_rank": 20, "qk_rope_head_dim": 8, "qk_nope_head_dim": 12,
    "v_head_dim": 10, "first_k_dense_replace": 1,
}  # fmt: skip
MAMBA = GROUPED | {
    "head_dim": 16, "mamba_num_heads": 6, "mamba_head_dim": 8, "n_groups": 2, "ssm_state_size": 12, "chunk_size": 8,
    "moe_shared_expert_intermediate_size": 24, "num_hidden_layers": 5,
}  # fmt: skip
LLAMA4 = {
    "head_dim": 16, "attention_chunk_size": 10, "no_rope_layer_interval": 2, "floor_scale": 8, "attn_scale": 0.5,
    "num_local_experts": 4, "intermediate_size": 24, "intermediate_size_mlp": 40, "interleave_moe_layer_step": 2,
}  # fmt: skip

FAMILIES = {
    "gpt-oss": ("gpt_oss", WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2, "swiglu_limit": 1.5}),
    "gemma 3": ("gemma3_text", WINDOWS | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "gemma 4 with shared KV": (
        "gemma4_text",
        GEMMA4 | {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8, "use_double_wide_mlp": True},
    ),
    "gemma 4 moe": (
        "gemma4_text",
        GEMMA4
        | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    ),
    "qwen3-next": ("qwen3_next", DELTA_NET | SHARED_EXPERT | {"mlp_only_layers": [1], "rope_parameters": YARN}),
    "qwen3.5": ("qwen3_5_text", DELTA_NET | {"layer_types": ["full_attention", "linear_attention"] * 2}),
    "qwen3.5 moe": ("qwen3_5_moe_text", DELTA_NET | SHARED_EXPERT),
    "deepseek v3": ("deepseek_v3", LATENT | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}),
    "glm-4.5": ("glm4_moe", GROUPED | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True}),
    "glm-4.7-flash": ("glm4_moe_lite", LATENT | {"n_group": 1, "topk_group": 1}),
    "minimax m2": ("minimax_m2", {"head_dim": 16, "rotary_dim": 8, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "nemotron 3": ("nemotron_h", MAMBA | {"hybrid_override_pattern": "ME*M-"}),
    "llama 4": ("llama4_text", LLAMA4),
}
# Options that change a layer, and not the state that it keeps.
VARIANTS = {
    "deepseek v3 with whole queries": (
        "deepseek_v3",
        LATENT | {"q_lora_rank": None, "rope_interleave": False, "attention_bias": True, "norm_topk_prob": False},
    ),
    "minimax m2 with one KV head": ("minimax_m2", FAMILIES["minimax m2"][1] | {"num_key_value_heads": 1}),
    "nemotron 3 with latent experts": (
        "nemotron_h",
        MAMBA | {"hybrid_override_pattern": "*EM-E", "moe_latent_size": 20, "mlp_bias": True, "use_bias": True},
    ),
    "llama 4 with two experts a token": ("llama4_text", LLAMA4 | {"num_experts_per_tok": 2, "rope_parameters": YARN}),
}


def save_family(folder, name, **changes):
    model_type, options = (FAMILIES | VARIANTS)[name]
    return save_random(folder, model_type, options | changes)
