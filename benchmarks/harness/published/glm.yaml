# Config: a public training log's copy. Tensors: reconstructed, from a public dump of the headers of GLM-4.5V, whose text
# model this is, and with a prediction layer as in GLM-4.7-Flash.
GLM-4.5-Air:
  ranks: 4
  kept_layers: [0, 1, 2]
  config: {
    architectures: [Glm4MoeForCausalLM], model_type: glm4_moe, attention_bias: true, attention_dropout: 0.0,
    eos_token_id: [151329, 151336, 151338], first_k_dense_replace: 1, head_dim: 128, hidden_act: silu,
    hidden_size: 4096, intermediate_size: 10944, max_position_embeddings: 131072, moe_intermediate_size: 1408,
    n_group: 1, n_routed_experts: 128, n_shared_experts: 1, norm_topk_prob: true, num_attention_heads: 96,
    num_experts_per_tok: 8, num_hidden_layers: 46, num_key_value_heads: 8, num_nextn_predict_layers: 1,
    pad_token_id: 151329, partial_rotary_factor: 0.5, rms_norm_eps: 1.0e-5, rope_scaling: null, rope_theta: 1000000,
    routed_scaling_factor: 1.0, tie_word_embeddings: false, topk_group: 1, torch_dtype: bfloat16, use_qk_norm: false,
    vocab_size: 151552 }
  tensors:
    (lm_head|model.embed_tokens).weight: BF16 151552 4096
    model.norm.weight: BF16 4096
    model.layers.(0-46):
      (input|post_attention)_layernorm.weight: BF16 4096
      self_attn:
        q_proj: {weight: BF16 12288 4096, bias: BF16 12288}
        (k|v)_proj: {weight: BF16 1024 4096, bias: BF16 1024}
        o_proj.weight: BF16 4096 12288
    model.layers.0.mlp: {(gate|up)_proj.weight: BF16 10944 4096, down_proj.weight: BF16 4096 10944}
    model.layers.(1-46).mlp:
      gate: {weight: BF16 128 4096, e_score_correction_bias: F32 128}
      (shared_experts|experts.0-127): {(gate|up)_proj.weight: BF16 1408 4096, down_proj.weight: BF16 4096 1408}
    model.layers.46:
      eh_proj.weight: BF16 4096 8192
      (embed_tokens|shared_head.head).weight: BF16 151552 4096
      (enorm|hnorm|shared_head.norm).weight: BF16 4096

# Config, tensors and totals: a public dump of the files.
GLM-4.7-Flash:
  totals: {tensors: 9703, values: 31_221_488_576}
  kept_layers: [0, 1, 2]
  config: {
    architectures: [Glm4MoeLiteForCausalLM], model_type: glm4_moe_lite, attention_bias: false, attention_dropout: 0.0,
    pad_token_id: 154820, eos_token_id: [154820, 154827, 154829], hidden_act: silu, hidden_size: 2048,
    intermediate_size: 10240, max_position_embeddings: 202752, moe_intermediate_size: 1536, topk_method: noaux_tc,
    norm_topk_prob: true, num_attention_heads: 20, n_group: 1, topk_group: 1, n_routed_experts: 64, n_shared_experts: 1,
    routed_scaling_factor: 1.8, num_experts_per_tok: 4, first_k_dense_replace: 1, num_hidden_layers: 47,
    num_key_value_heads: 20, num_nextn_predict_layers: 1, partial_rotary_factor: 1.0, rms_norm_eps: 1.0e-5,
    rope_scaling: null, rope_theta: 1000000, tie_word_embeddings: false, dtype: bfloat16, q_lora_rank: 768,
    kv_lora_rank: 512, qk_nope_head_dim: 192, qk_rope_head_dim: 64, v_head_dim: 256, vocab_size: 154880 }
  tensors:
    (lm_head|model.embed_tokens).weight: BF16 154880 2048
    model.norm.weight: BF16 2048
    model.layers.(0-47):
      (input|post_attention)_layernorm.weight: BF16 2048
      self_attn:
        kv_a_layernorm.weight: BF16 512
        kv_a_proj_with_mqa.weight: BF16 576 2048
        kv_b_proj.weight: BF16 8960 512
        o_proj.weight: BF16 2048 5120
        q_a_layernorm.weight: BF16 768
        q_a_proj.weight: BF16 768 2048
        q_b_proj.weight: BF16 5120 768
    model.layers.0.mlp: {(gate|up)_proj.weight: BF16 10240 2048, down_proj.weight: BF16 2048 10240}
    model.layers.(1-47).mlp:
      gate: {weight: BF16 64 2048, e_score_correction_bias: F32 64}
      (shared_experts|experts.0-63): {(gate|up)_proj.weight: BF16 1536 2048, down_proj.weight: BF16 2048 1536}
    model.layers.47:
      eh_proj.weight: BF16 2048 4096
      (embed_tokens|shared_head.head).weight: BF16 154880 2048
      (enorm|hnorm|shared_head.norm).weight: BF16 2048
