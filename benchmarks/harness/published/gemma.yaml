# Config, text names and total: the config.json and index of MedGemma 27B, a fine-tune, in
# github.com/Ibtasam-98/medgemma-27b-it. Shapes and the tower's names and sizes are reconstructed, and agree with
# the total.
gemma-3-27b:
  totals: {values: 27_432_406_640}
  kept_layers: [0, 5]
  processor: {preprocessor_config.json: {size: {height: 896, width: 896}}}
  config: {
    architectures: [Gemma3ForConditionalGeneration], model_type: gemma3, eos_token_id: [1, 106],
    image_token_index: 262144, mm_tokens_per_image: 256, torch_dtype: bfloat16,
    vision_config: {
      model_type: siglip_vision_model, hidden_size: 1152, image_size: 896, intermediate_size: 4304,
      num_attention_heads: 16, num_hidden_layers: 27, patch_size: 14 },
    text_config: {
      model_type: gemma3_text, attention_bias: false, attention_dropout: 0.0, attn_logit_softcapping: null,
      final_logit_softcapping: null, head_dim: 128, hidden_activation: gelu_pytorch_tanh, hidden_size: 5376,
      intermediate_size: 21504, max_position_embeddings: 131072, num_attention_heads: 32, num_hidden_layers: 62,
      num_key_value_heads: 16, query_pre_attn_scalar: 168, rms_norm_eps: 1.0e-6, rope_local_base_freq: 10000,
      rope_scaling: {factor: 8.0, rope_type: linear}, rope_theta: 1000000, sliding_window: 1024, vocab_size: 262208,
      layer_types: &five_to_one [&window sliding_attention, *window, *window, *window, *window, full_attention] } }
  tensors:
    language_model.model:
      embed_tokens.weight: BF16 262208 5376
      norm.weight: BF16 5376
      layers.(0-61):
        (input|post_attention|pre_feedforward|post_feedforward)_layernorm.weight: BF16 5376
        mlp: &mlp_21504 {(gate|up)_proj.weight: BF16 21504 5376, down_proj.weight: BF16 5376 21504}
        self_attn:
          (q|k)_norm.weight: BF16 128
          q_proj.weight: BF16 4096 5376
          (k|v)_proj.weight: BF16 2048 5376
          o_proj.weight: BF16 5376 4096
    multi_modal_projector: {mm_input_projection_weight: BF16 1152 5376, mm_soft_emb_norm.weight: BF16 1152}
    vision_tower.vision_model:
      embeddings.patch_embedding: {weight: BF16 1152 3 14 14, bias: BF16 1152}
      embeddings.position_embedding.weight: BF16 4096 1152
      post_layernorm.(weight|bias): BF16 1152
      encoder.layers.(0-26):
        layer_norm(1|2).(weight|bias): BF16 1152
        mlp.fc1: {weight: BF16 4304 1152, bias: BF16 4304}
        mlp.fc2: {weight: BF16 1152 4304, bias: BF16 1152}
        self_attn.(q|k|v|out)_proj: {weight: BF16 1152 1152, bias: BF16 1152}

# Config: that of NVIDIA's NVFP4 copy in github.com/ai-dynamo/aiconfigurator, less its quantization_config. Text tensors
# and totals: a public dump of the files' headers. The tower's are reconstructed, and agree with the totals.
gemma-4-31B:
  totals: {tensors: 1188, values: 31_273_088_876}
  kept_layers: [0, 5]
  processor: {processor_config.json: {image_processor: {max_soft_tokens: 280, patch_size: 16, pooling_kernel_size: 3}}}
  config:
    <<: &gemma_4 {
      architectures: [Gemma4ForConditionalGeneration], model_type: gemma4, audio_config: null, dtype: bfloat16,
      image_token_id: 258880, tie_word_embeddings: true, vision_soft_tokens_per_image: 280,
      vision_config: {
        model_type: gemma4_vision, head_dim: 72, hidden_size: 1152, intermediate_size: 4304, num_attention_heads: 16,
        num_hidden_layers: 27, num_key_value_heads: 16, standardize: true } }
    text_config: &gemma_4_text {
      model_type: gemma4_text, attention_bias: false, attention_dropout: 0.0, attention_k_eq_v: true, bos_token_id: 2,
      enable_moe_block: false, eos_token_id: 1, expert_intermediate_size: null, final_logit_softcapping: 30.0,
      global_head_dim: 512, head_dim: 256, hidden_activation: gelu_pytorch_tanh, hidden_size: 5376,
      hidden_size_per_layer_input: 0, intermediate_size: 21504, layer_types: *five_to_one,
      max_position_embeddings: 262144, num_attention_heads: 32, num_experts: null, num_global_key_value_heads: 4,
      num_hidden_layers: 60, num_key_value_heads: 16, num_kv_shared_layers: 0, pad_token_id: 0, rms_norm_eps: 1.0e-6,
      sliding_window: 1024, tie_word_embeddings: true, top_k_experts: null, use_bidirectional_attention: vision,
      use_double_wide_mlp: false, vocab_size: 262144, vocab_size_per_layer_input: 262144,
      rope_parameters: {
        full_attention: {partial_rotary_factor: 0.25, rope_theta: 1000000.0, rope_type: proportional},
        sliding_attention: {rope_theta: 10000.0, rope_type: default} } }
  tensors:
    model.language_model:
      embed_tokens.weight: BF16 262144 5376
      norm.weight: BF16 5376
      layers.(0-59):
        (input|post_attention|pre_feedforward|post_feedforward)_layernorm.weight: BF16 5376
        layer_scalar: BF16 1
        mlp: *mlp_21504
      layers.(0-59 but 5-59/6).self_attn:
        (q|k)_norm.weight: BF16 256
        q_proj.weight: BF16 8192 5376
        (k|v)_proj.weight: BF16 4096 5376
        o_proj.weight: BF16 5376 8192
      layers.(5-59/6).self_attn:
        (q|k)_norm.weight: BF16 512
        q_proj.weight: BF16 16384 5376
        k_proj.weight: BF16 2048 5376
        o_proj.weight: BF16 5376 16384
    model.embed_vision.embedding_projection.weight: BF16 5376 1152
    model.vision_tower: &gemma_4_tower
      patch_embedder: {input_proj.weight: BF16 1152 768, position_embedding_table: BF16 2 10240 1152}
      std_(bias|scale): BF16 1152
      encoder.layers.(0-26):
        (input|post_attention|pre_feedforward|post_feedforward)_layernorm.weight: BF16 1152
        mlp: {(gate|up)_proj.linear.weight: BF16 4304 1152, down_proj.linear.weight: BF16 1152 4304}
        self_attn: {(q|k)_norm.weight: BF16 72, (q|k|v|o)_proj.linear.weight: BF16 1152 1152}

# Config: the copy in github.com/ai-dynamo/aiconfigurator. Tensors: reconstructed, from the 31B's and from the names
# that public loaders of this checkpoint use.
gemma-4-26B-A4B:
  kept_layers: [0, 5]
  config:
    <<: *gemma_4
    text_config: {
      <<: *gemma_4_text, enable_moe_block: true, hidden_size: 2816, intermediate_size: 2112, moe_intermediate_size: 704,
      num_attention_heads: 16, num_experts: 128, num_global_key_value_heads: 2, num_hidden_layers: 30,
      num_key_value_heads: 8, top_k_experts: 8 }
  tensors:
    model.language_model:
      embed_tokens.weight: BF16 262144 2816
      norm.weight: BF16 2816
      layers.(0-29):
        (input|post_attention|pre_feedforward|post_feedforward)_layernorm.weight: BF16 2816
        (post_feedforward_layernorm_1|post_feedforward_layernorm_2|pre_feedforward_layernorm_2).weight: BF16 2816
        layer_scalar: BF16 1
        mlp: {(gate|up)_proj.weight: BF16 2112 2816, down_proj.weight: BF16 2816 2112}
        experts: {gate_up_proj: BF16 128 1408 2816, down_proj: BF16 128 2816 704}
        router: {proj.weight: BF16 128 2816, scale: BF16 2816, per_expert_scale: BF16 128}
      layers.(0-29 but 5-29/6).self_attn:
        (q|k)_norm.weight: BF16 256
        q_proj.weight: BF16 4096 2816
        (k|v)_proj.weight: BF16 2048 2816
        o_proj.weight: BF16 2816 4096
      layers.(5-29/6).self_attn:
        (q|k)_norm.weight: BF16 512
        q_proj.weight: BF16 8192 2816
        k_proj.weight: BF16 1024 2816
        o_proj.weight: BF16 2816 8192
    model.embed_vision.embedding_projection.weight: BF16 2816 1152
    model.vision_tower: *gemma_4_tower

# Text config: a public conversion script's copy. Tensors: reconstructed, with only a few of the towers'. The layers that
# share KV have their unused matrices here, as the harder case.
gemma-4-E2B:
  kept_layers: [0, 4, 15, 19]
  when_cut: {num_kv_shared_layers: 2}
  config:
    <<: *gemma_4
    audio_config: {model_type: gemma4_audio}
    text_config: {
      <<: *gemma_4_text, attention_k_eq_v: false, hidden_size: 1536, hidden_size_per_layer_input: 256,
      intermediate_size: 6144, layer_types: [*window, *window, *window, *window, full_attention],
      max_position_embeddings: 131072, num_attention_heads: 8, num_global_key_value_heads: null, num_hidden_layers: 35,
      num_key_value_heads: 1, num_kv_shared_layers: 20, sliding_window: 512, use_bidirectional_attention: null,
      use_double_wide_mlp: true }
  tensors:
    model.language_model:
      embed_tokens.weight: BF16 262144 1536
      embed_tokens_per_layer.weight: BF16 262144 8960
      per_layer_model_projection.weight: BF16 8960 1536
      per_layer_projection_norm.weight: BF16 256
      norm.weight: BF16 1536
      layers.(0-34):
        (input|post_attention|pre_feedforward|post_feedforward)_layernorm.weight: BF16 1536
        layer_scalar: BF16 1
        per_layer_input_gate.weight: BF16 256 1536
        per_layer_projection.weight: BF16 1536 256
        post_per_layer_input_norm.weight: BF16 1536
      layers.(0-14).mlp: {(gate|up)_proj.weight: BF16 6144 1536, down_proj.weight: BF16 1536 6144}
      layers.(15-34).mlp: {(gate|up)_proj.weight: BF16 12288 1536, down_proj.weight: BF16 1536 12288}
      layers.(0-34 but 4-34/5).self_attn:
        (q|k)_norm.weight: BF16 256
        q_proj.weight: BF16 2048 1536
        (k|v)_proj.weight: BF16 256 1536
        o_proj.weight: BF16 1536 2048
      layers.(4-34/5).self_attn:
        (q|k)_norm.weight: BF16 512
        q_proj.weight: BF16 4096 1536
        (k|v)_proj.weight: BF16 512 1536
        o_proj.weight: BF16 1536 4096
    model.embed_vision.embedding_projection.weight: BF16 1536 768
    model.embed_audio.embedding_projection.weight: BF16 1536 1536
    model.audio_tower.output_proj: {weight: BF16 1536 1024, bias: BF16 1536}
    model.vision_tower.encoder.layers.(0-15).self_attn.q_proj:
      {linear.weight: BF16 768 768, (input|output)_(min|max): BF16}
  tensors_when_cut:
    model.language_model:
      embed_tokens_per_layer.weight: BF16 262144 1024
      per_layer_model_projection.weight: BF16 1024 1536
