# Config: the copy in github.com/ai-dynamo/aiconfigurator. Tensors and totals: a public dump of the files' headers.
Qwen3-Next-80B-A3B:
  ranks: 4
  totals: {tensors: 75_944, values: 81_324_862_720}
  kept_layers: [0, 3]
  when_cut: {full_attention_interval: 2}
  config: {
    architectures: [Qwen3NextForCausalLM], model_type: qwen3_next, attention_dropout: 0.0, bos_token_id: 151643,
    decoder_sparse_step: 1, eos_token_id: 151645, full_attention_interval: 4, head_dim: 256, hidden_act: silu,
    hidden_size: 2048, intermediate_size: 5120, linear_conv_kernel_dim: 4, linear_key_head_dim: 128,
    linear_num_key_heads: 16, linear_num_value_heads: 32, linear_value_head_dim: 128, max_position_embeddings: 262144,
    mlp_only_layers: [], moe_intermediate_size: 512, norm_topk_prob: true, num_attention_heads: 16, num_experts: 512,
    num_experts_per_tok: 10, num_hidden_layers: 48, num_key_value_heads: 2, output_router_logits: false,
    partial_rotary_factor: 0.25, rms_norm_eps: 1.0e-6, rope_scaling: null, rope_theta: 10000000,
    router_aux_loss_coef: 0.001, shared_expert_intermediate_size: 512, tie_word_embeddings: false,
    torch_dtype: bfloat16, use_sliding_window: false, vocab_size: 151936 }
  tensors:
    (lm_head|model.embed_tokens).weight: BF16 151936 2048
    model.norm.weight: BF16 2048
    model.layers.(0-47): &next_layer
      (input|post_attention)_layernorm.weight: BF16 2048
      mlp.(shared_expert|experts.0-511): &expert
        {(gate|up)_proj.weight: BF16 512 2048, down_proj.weight: BF16 2048 512}
      mlp.gate.weight: BF16 512 2048
      mlp.shared_expert_gate.weight: BF16 1 2048
    model.layers.(0-47 but 3-47/4).linear_attn:
      (A_log|dt_bias): BF16 32
      conv1d.weight: BF16 8192 1 4
      in_proj_ba.weight: BF16 64 2048
      in_proj_qkvz.weight: BF16 12288 2048
      norm.weight: BF16 128
      out_proj.weight: BF16 2048 4096
    model.layers.(3-47/4).self_attn: &attention
      (q|k)_norm.weight: BF16 256
      q_proj.weight: BF16 8192 2048
      (k|v)_proj.weight: BF16 512 2048
      o_proj.weight: BF16 2048 4096
    mtp:
      fc.weight: BF16 2048 4096
      (norm|pre_fc_norm_embedding|pre_fc_norm_hidden).weight: BF16 2048
      layers.0: {<<: *next_layer, self_attn: *attention}

# Config: that of Qwen3.5-122B-A10B in github.com/ai-dynamo/aiconfigurator, with this model's sizes. Tensors and totals:
# a public dump of the files' headers.
Qwen3.5-35B-A3B:
  ranks: 2
  totals: {tensors: 1811, values: 35_951_822_704}
  kept_layers: [0, 3]
  config:
    architectures: [Qwen3_5MoeForConditionalGeneration]
    model_type: qwen3_5_moe
    tie_word_embeddings: false
    vision_config: {model_type: qwen3_5_moe, depth: 27, hidden_size: 1152, deepstack_visual_indexes: []}
    text_config:
      <<: &text {
        attention_bias: false, attention_dropout: 0.0, attn_output_gate: true, dtype: bfloat16, eos_token_id: 248044,
        full_attention_interval: 4, head_dim: 256, hidden_act: silu, linear_conv_kernel_dim: 4,
        layer_types: [linear_attention, linear_attention, linear_attention, full_attention], linear_key_head_dim: 128,
        linear_num_key_heads: 16, linear_value_head_dim: 128, max_position_embeddings: 262144, mlp_only_layers: [],
        mtp_num_hidden_layers: 1, mtp_use_dedicated_embeddings: false, rms_norm_eps: 1.0e-6, vocab_size: 248320,
        mamba_ssm_dtype: float32,
        rope_parameters: {
          mrope_interleaved: true, mrope_section: [11, 11, 10], rope_type: default, rope_theta: 10000000,
          partial_rotary_factor: 0.25 } }
      model_type: qwen3_5_moe_text
      hidden_size: 2048
      linear_num_value_heads: 32
      moe_intermediate_size: 512
      num_attention_heads: 16
      num_experts: 256
      num_experts_per_tok: 8
      num_hidden_layers: 40
      num_key_value_heads: 2
      shared_expert_intermediate_size: 512
  tensors:
    (lm_head|model.language_model.embed_tokens).weight: BF16 248320 2048
    model.language_model:
      norm.weight: BF16 2048
      layers.(0-39): &moe_layer
        (input|post_attention)_layernorm.weight: BF16 2048
        mlp: {gate.weight: BF16 256 2048, shared_expert: *expert, shared_expert_gate.weight: BF16 1 2048}
      layers.(0-39).mlp.experts: {gate_up_proj: BF16 256 1024 2048, down_proj: BF16 256 2048 512}
      layers.(0-39 but 3-39/4).linear_attn:
        A_log: F32 32
        dt_bias: BF16 32
        conv1d.weight: BF16 8192 1 4
        in_proj_(a|b).weight: BF16 32 2048
        in_proj_qkv.weight: BF16 8192 2048
        in_proj_z.weight: BF16 4096 2048
        norm.weight: F32 128
        out_proj.weight: BF16 2048 4096
      layers.(3-39/4).self_attn: *attention
    model.visual: &tower
      blocks.(0-26):
        attn.proj: {weight: BF16 1152 1152, bias: BF16 1152}
        attn.qkv: {weight: BF16 3456 1152, bias: BF16 3456}
        mlp.linear_fc1: {weight: BF16 4304 1152, bias: BF16 4304}
        mlp.linear_fc2: {weight: BF16 1152 4304, bias: BF16 1152}
        norm(1|2).(weight|bias): BF16 1152
      merger.linear_fc1: {weight: BF16 4608 4608, bias: BF16 4608}
      merger.norm.(weight|bias): BF16 1152
      patch_embed.proj: {weight: BF16 1152 3 2 16 16, bias: BF16 1152}
      pos_embed.weight: BF16 2304 1152
    model.visual.merger.linear_fc2: {weight: BF16 2048 4608, bias: BF16 2048}
    mtp:
      fc.weight: BF16 2048 4096
      (norm|pre_fc_norm_embedding|pre_fc_norm_hidden).weight: BF16 2048
      layers.0: {<<: *moe_layer, self_attn: *attention, mlp.experts.(0-255): *expert}

# Config, tensors and totals: a public audit of the files of Qwen3.8-27B-FP8, which has this architecture and these
# sizes. The list of plain modules is shortened: the published one names each layer's.
Qwen3.5-27B-FP8:
  totals: {tensors: 1606, values: 27_782_935_472}
  kept_layers: [0, 3]
  config:
    <<: &dense
      architectures: [Qwen3_5ForConditionalGeneration]
      model_type: qwen3_5
      language_model_only: false
      tie_word_embeddings: false
      vision_config: {model_type: qwen3_5, depth: 27, hidden_size: 1152, deepstack_visual_indexes: []}
      text_config: {
        <<: *text, model_type: qwen3_5_text, hidden_size: 5120, intermediate_size: 17408, linear_num_value_heads: 48,
        num_attention_heads: 24, num_hidden_layers: 64, num_key_value_heads: 4, output_gate_type: swish,
        partial_rotary_factor: 0.25 }
    quantization_config: {
      quant_method: fp8, fmt: e4m3, activation_scheme: dynamic, weight_block_size: [128, 128],
      modules_to_not_convert: [
        lm_head, model.language_model.embed_tokens, linear_attn.conv1d, linear_attn.in_proj_a, linear_attn.in_proj_b,
        model.visual, mtp.fc ] }
  tensors:
    <<: &unquantised
      (lm_head|model.language_model.embed_tokens).weight: BF16 248320 5120
      (model.language_model.norm|mtp.norm|mtp.pre_fc_norm_embedding|mtp.pre_fc_norm_hidden).weight: BF16 5120
      (model.language_model.layers.0-63|mtp.layers.0).(input|post_attention)_layernorm.weight: BF16 5120
      (model.language_model.layers.3-63/4|mtp.layers.0).self_attn.(q|k)_norm.weight: BF16 256
      model.language_model.layers.(0-63 but 3-63/4):
        linear_attn.(A_log|dt_bias): BF16 48
        linear_attn.conv1d.weight: BF16 10240 1 4
        linear_attn.in_proj_(a|b).weight: BF16 48 5120
        linear_attn.norm.weight: BF16 128
      model.visual: *tower
      model.visual.merger.linear_fc2: {weight: BF16 5120 4608, bias: BF16 5120}
      mtp.fc.weight: BF16 5120 10240
    (model.language_model.layers.0-63|mtp.layers.0).mlp:
      (gate|up)_proj: {weight: F8_E4M3 17408 5120, weight_scale_inv: BF16 136 40}
      down_proj: {weight: F8_E4M3 5120 17408, weight_scale_inv: BF16 40 136}
    (model.language_model.layers.3-63/4|mtp.layers.0).self_attn:
      q_proj: {weight: F8_E4M3 12288 5120, weight_scale_inv: BF16 96 40}
      (k|v)_proj: {weight: F8_E4M3 1024 5120, weight_scale_inv: BF16 8 40}
      o_proj: {weight: F8_E4M3 5120 6144, weight_scale_inv: BF16 40 48}
    model.language_model.layers.(0-63 but 3-63/4).linear_attn:
      in_proj_qkv: {weight: F8_E4M3 10240 5120, weight_scale_inv: BF16 80 40}
      in_proj_z: {weight: F8_E4M3 6144 5120, weight_scale_inv: BF16 48 40}
      out_proj: {weight: F8_E4M3 5120 6144, weight_scale_inv: BF16 40 48}

# Reconstructed: the one above with plain weights.
Qwen3.5-27B:
  kept_layers: [0, 3]
  config: *dense
  tensors:
    <<: *unquantised
    (model.language_model.layers.0-63|mtp.layers.0).mlp:
      {(gate|up)_proj.weight: BF16 17408 5120, down_proj.weight: BF16 5120 17408}
    (model.language_model.layers.3-63/4|mtp.layers.0).self_attn:
      {q_proj.weight: BF16 12288 5120, (k|v)_proj.weight: BF16 1024 5120, o_proj.weight: BF16 5120 6144}
    model.language_model.layers.(0-63 but 3-63/4).linear_attn:
      {in_proj_qkv.weight: BF16 10240 5120, in_proj_z.weight: BF16 6144 5120, out_proj.weight: BF16 5120 6144}
