# Config: the copy in github.com/ai-dynamo/aiconfigurator. V3 and R1 have the same sizes. Tensors: a public dump of
# V3.2's headers, less its indexer and with 16-bit norms. The totals are that dump's, less the indexer's.
DeepSeek-V3.1:
  ranks: 16
  totals: {tensors: 91_991, values: 684_531_386_000}
  kept_layers: [0, 3, 4]
  when_cut: {first_k_dense_replace: 1}
  config:
    <<: &v3 {
      architectures: [DeepseekV3ForCausalLM], model_type: deepseek_v3, attention_bias: false, attention_dropout: 0.0,
      bos_token_id: 0, eos_token_id: 1, ep_size: 1, first_k_dense_replace: 3, hidden_act: silu, hidden_size: 7168,
      intermediate_size: 18432, kv_lora_rank: 512, max_position_embeddings: 163840, moe_intermediate_size: 2048,
      moe_layer_freq: 1, n_group: 8, n_routed_experts: 256, n_shared_experts: 1, norm_topk_prob: true,
      num_attention_heads: 128, num_experts_per_tok: 8, num_hidden_layers: 61, num_key_value_heads: 128,
      num_nextn_predict_layers: 1, q_lora_rank: 1536, qk_nope_head_dim: 128, qk_rope_head_dim: 64, rms_norm_eps: 1.0e-6,
      rope_theta: 10000, routed_scaling_factor: 2.5, scoring_func: sigmoid, tie_word_embeddings: false, topk_group: 4,
      topk_method: noaux_tc, torch_dtype: bfloat16, v_head_dim: 128, vocab_size: 129280,
      rope_scaling: &yarn {
        beta_fast: 32, beta_slow: 1, factor: 40, mscale: 1.0, mscale_all_dim: 1.0,
        original_max_position_embeddings: 4096, type: yarn },
      auto_map: {
        AutoConfig: configuration_deepseek.DeepseekV3Config, AutoModel: modeling_deepseek.DeepseekV3Model,
        AutoModelForCausalLM: modeling_deepseek.DeepseekV3ForCausalLM } }
    quantization_config:
      {activation_scheme: dynamic, fmt: e4m3, quant_method: fp8, weight_block_size: [128, 128], scale_fmt: ue8m0}
  tensors:
    (lm_head|model.embed_tokens).weight: BF16 129280 7168
    model.norm.weight: BF16 7168
    model.layers.(0-61):
      <<: &norms
        (input|post_attention)_layernorm.weight: BF16 7168
        self_attn.kv_a_layernorm.weight: BF16 512
        self_attn.q_a_layernorm.weight: BF16 1536
      self_attn: &attention
        q_a_proj: {weight: F8_E4M3 1536 7168, weight_scale_inv: F32 12 56}
        q_b_proj: {weight: F8_E4M3 24576 1536, weight_scale_inv: F32 192 12}
        kv_a_proj_with_mqa: {weight: F8_E4M3 576 7168, weight_scale_inv: F32 5 56}
        kv_b_proj: {weight: F8_E4M3 32768 512, weight_scale_inv: F32 256 4}
        o_proj: {weight: F8_E4M3 7168 16384, weight_scale_inv: F32 56 128}
    model.layers.(0-2).mlp: &mlp
      (gate|up)_proj: {weight: F8_E4M3 18432 7168, weight_scale_inv: F32 144 56}
      down_proj: {weight: F8_E4M3 7168 18432, weight_scale_inv: F32 56 144}
    model.layers.(3-61).mlp:
      gate: {weight: BF16 256 7168, e_score_correction_bias: F32 256}
      (shared_experts|experts.0-255): &expert
        (gate|up)_proj: {weight: F8_E4M3 2048 7168, weight_scale_inv: F32 16 56}
        down_proj: {weight: F8_E4M3 7168 2048, weight_scale_inv: F32 56 16}
    model.layers.61:
      eh_proj.weight: BF16 7168 14336
      (embed_tokens|shared_head.head).weight: BF16 129280 7168
      (enorm|hnorm|shared_head.norm).weight: BF16 7168

# Config, tensors and totals: a public dump of the files.
Kimi-K2:
  ranks: 16
  totals: {tensors: 139_644, values: 1_026_470_731_056}
  kept_layers: [0, 1, 2]
  config: &k2 {
    <<: *v3, model_type: kimi_k2, aux_loss_alpha: 0.001, bos_token_id: 163584, eos_token_id: 163585,
    first_k_dense_replace: 1, max_position_embeddings: 131072, n_group: 1, n_routed_experts: 384,
    num_attention_heads: 64, num_key_value_heads: 64, num_nextn_predict_layers: 0, pretraining_tp: 1,
    rope_theta: 50000.0, routed_scaling_factor: 2.827, seq_aux: true, topk_group: 1, vocab_size: 163840,
    rope_scaling: {<<: *yarn, beta_fast: 1.0, beta_slow: 1.0, factor: 32.0},
    quantization_config: {activation_scheme: dynamic, fmt: e4m3, quant_method: fp8, weight_block_size: [128, 128]} }
  tensors:
    (lm_head|model.embed_tokens).weight: BF16 163840 7168
    model.norm.weight: BF16 7168
    model.layers.(0-60):
      <<: *norms
      self_attn:
        <<: *attention
        q_b_proj: {weight: F8_E4M3 12288 1536, weight_scale_inv: F32 96 12}
        kv_b_proj: {weight: F8_E4M3 16384 512, weight_scale_inv: F32 128 4}
        o_proj: {weight: F8_E4M3 7168 8192, weight_scale_inv: F32 56 64}
        rotary_emb.inv_freq: BF16 56
    model.layers.0.mlp: *mlp
    model.layers.(1-60).mlp:
      gate: {weight: BF16 384 7168, e_score_correction_bias: F32 384}
      (shared_experts|experts.0-383): *expert

# Config: a copy in github.com/ai-dynamo/aiconfigurator. Tensors and totals: a public dump of the files' headers.
Kimi-K2.5:
  ranks: 16
  totals: {tensors: 208_550, values: 170_738_182_128}
  kept_layers: [0, 1, 2]
  config:
    architectures: [KimiK25ForConditionalGeneration]
    model_type: kimi_k25
    auto_map: {
      AutoConfig: configuration_kimi_k25.KimiK25Config,
      AutoModelForCausalLM: modeling_kimi_k25.KimiK25ForConditionalGeneration }
    dtype: bfloat16
    tie_word_embeddings: false
    vision_config: {_attn_implementation: flash_attention_2, vt_hidden_size: 1152, vt_num_hidden_layers: 27}
    text_config: {
      <<: *k2, max_position_embeddings: 262144, pad_token_id: 163839, rms_norm_eps: 1.0e-5,
      rope_scaling: {<<: *yarn, beta_fast: 32.0, beta_slow: 1.0, factor: 64.0},
      _name_or_path: "", add_cross_attention: false, bad_words_ids: null, do_sample: false, is_decoder: false,
      is_encoder_decoder: false, max_length: 20, num_beams: 1, pruned_heads: {}, repetition_penalty: 1.0,
      temperature: 1.0, top_k: 50, top_p: 1.0, torchscript: false, use_bfloat16: false,
      quantization_config: {
        quant_method: compressed-tensors, format: pack-quantized, quantization_status: compressed,
        kv_cache_scheme: null,
        ignore: [lm_head, 're:.*self_attn.*', 're:.*shared_experts.*', 're:.*mlp\.(gate|up|gate_up|down)_proj.*'],
        config_groups: {group_0: {
          input_activations: null, output_activations: null, targets: [Linear],
          weights: {
            actorder: null, block_structure: null, dynamic: false, group_size: 32, num_bits: 4, observer: minmax,
            observer_kwargs: {}, strategy: group, symmetric: true, type: int } } } } }
  tensors:
    language_model.(lm_head|model.embed_tokens).weight: BF16 163840 7168
    language_model.model:
      norm.weight: BF16 7168
      layers.(0-60):
        <<: *norms
        self_attn:
          q_a_proj.weight: BF16 1536 7168
          q_b_proj.weight: BF16 12288 1536
          kv_a_proj_with_mqa.weight: BF16 576 7168
          kv_b_proj.weight: BF16 16384 512
          o_proj.weight: BF16 7168 8192
      layers.0.mlp: {(gate|up)_proj.weight: BF16 18432 7168, down_proj.weight: BF16 7168 18432}
      layers.(1-60).mlp:
        gate: {weight: BF16 384 7168, e_score_correction_bias: F32 384}
        shared_experts: {(gate|up)_proj.weight: BF16 2048 7168, down_proj.weight: BF16 7168 2048}
        experts.(0-383):
          (gate|up)_proj: {weight_packed: I32 2048 896, weight_scale: BF16 2048 224, weight_shape: I32 2}
          down_proj: {weight_packed: I32 7168 256, weight_scale: BF16 7168 64, weight_shape: I32 2}
    mm_projector:
      pre_norm.(weight|bias): BF16 1152
      proj.0: {weight: BF16 4608 4608, bias: BF16 4608}
      proj.2: {weight: BF16 7168 4608, bias: BF16 7168}
    vision_tower:
      encoder.blocks.(0-26):
        mlp.fc0: {weight: BF16 4304 1152, bias: BF16 4304}
        mlp.fc1: {weight: BF16 1152 4304, bias: BF16 1152}
        norm(0|1).(weight|bias): BF16 1152
        wo: {weight: BF16 1152 1152, bias: BF16 1152}
        wqkv: {weight: BF16 3456 1152, bias: BF16 3456}
      encoder.final_layernorm.(weight|bias): BF16 1152
      patch_embed: {pos_emb.weight: BF16 64 64 1152, proj.weight: BF16 1152 3 14 14, proj.bias: BF16 1152}
