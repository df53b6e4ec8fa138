# Config, tensors and totals: a public dump of the files. Eight ranks cut its experts inside a block of scales.
MiniMax-M2.7:
  ranks: 8
  totals: {tensors: 96_103, values: 228_703_644_928}
  kept_layers: [0, 1]
  config: {
    architectures: [MiniMaxM2ForCausalLM], model_type: minimax_m2, attn_type_list: [1], dtype: bfloat16, head_dim: 128,
    hidden_act: silu, hidden_size: 3072, intermediate_size: 1536, max_position_embeddings: 204800,
    mtp_transformer_layers: 1, num_attention_heads: 48, num_experts_per_tok: 8, num_hidden_layers: 62,
    num_key_value_heads: 8, num_local_experts: 256, num_mtp_modules: 3, qk_norm_type: per_layer, rms_norm_eps: 1.0e-6,
    rope_theta: 5000000, rotary_dim: 64, scoring_func: sigmoid, shared_intermediate_size: 0, tie_word_embeddings: false,
    use_mtp: true, use_qk_norm: true, use_routing_bias: true, vocab_size: 200064,
    auto_map: {
      AutoConfig: configuration_minimax_m2.MiniMaxM2Config,
      AutoModelForCausalLM: modeling_minimax_m2.MiniMaxM2ForCausalLM },
    quantization_config: {
      activation_scheme: dynamic, fmt: float8_e4m3fn, quant_method: fp8, weight_block_size: [128, 128],
      modules_to_not_convert: [gate, e_score_correction_bias, lm_head] } }
  tensors:
    (lm_head|model.embed_tokens).weight: BF16 200064 3072
    model.norm.weight: BF16 3072
    model.layers.(0-61):
      (input|post_attention)_layernorm.weight: BF16 3072
      block_sparse_moe:
        e_score_correction_bias: F32 256
        gate.weight: F32 256 3072
        experts.(0-255).(w1|w3): {weight: F8_E4M3 1536 3072, weight_scale_inv: F32 12 24}
        experts.(0-255).w2: {weight: F8_E4M3 3072 1536, weight_scale_inv: F32 24 12}
      self_attn:
        q_norm.weight: BF16 6144
        k_norm.weight: BF16 1024
        q_proj: {weight: F8_E4M3 6144 3072, weight_scale_inv: F32 48 24}
        (k|v)_proj: {weight: F8_E4M3 1024 3072, weight_scale_inv: F32 8 24}
        o_proj: {weight: F8_E4M3 3072 6144, weight_scale_inv: F32 24 48}
