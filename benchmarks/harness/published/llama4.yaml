# Config: the copy in github.com/ai-dynamo/aiconfigurator. Tensors: reconstructed, with only a few of the tower's.
Llama-4-Scout:
  ranks: 8
  kept_layers: [0, 3]
  when_cut: {no_rope_layer_interval: 2}
  config: {
    architectures: [Llama4ForConditionalGeneration], model_type: llama4, image_token_index: 200092,
    torch_dtype: bfloat16, vision_config: {model_type: llama4_vision_model, hidden_size: 1408, num_hidden_layers: 34},
    text_config: {
      model_type: llama4_text, attention_bias: false, attention_chunk_size: 8192, attention_dropout: 0.0, head_dim: 128,
      hidden_act: silu, hidden_size: 5120, interleave_moe_layer_step: 1, intermediate_size: 8192,
      intermediate_size_mlp: 16384, max_position_embeddings: 10485760, num_attention_heads: 40, num_experts_per_tok: 1,
      num_hidden_layers: 48, num_key_value_heads: 8, num_local_experts: 16, output_router_logits: false,
      rms_norm_eps: 1.0e-5, rope_theta: 500000.0, router_aux_loss_coef: 0.001, use_qk_norm: true, vocab_size: 202048,
      rope_scaling: {
        factor: 16.0, high_freq_factor: 1.0, low_freq_factor: 1.0, original_max_position_embeddings: 8192,
        rope_type: llama3 } } }
  tensors:
    language_model.(lm_head|model.embed_tokens).weight: BF16 202048 5120
    language_model.model.norm.weight: BF16 5120
    language_model.model.layers.(0-47):
      (input|post_attention)_layernorm.weight: BF16 5120
      self_attn: {(q|o)_proj.weight: BF16 5120 5120, (k|v)_proj.weight: BF16 1024 5120}
      feed_forward:
        router.weight: BF16 16 5120
        experts: {gate_up_proj: BF16 16 5120 16384, down_proj: BF16 16 8192 5120}
        shared_expert: {(gate|up)_proj.weight: BF16 8192 5120, down_proj.weight: BF16 5120 8192}
    multi_modal_projector.linear_1.weight: BF16 5120 4096
    vision_model:
      class_embedding: BF16 1408
      model.layers.(0-33).self_attn.(q|k|v|o)_proj: {weight: BF16 1408 1408, bias: BF16 1408}
      vision_adapter.mlp.fc1.weight: BF16 4096 5632
