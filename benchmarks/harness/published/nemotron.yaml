# Config and hf_quant_config.json: the copies in github.com/ai-dynamo/aiconfigurator. Tensors: reconstructed from a
# public loader's description of the files, which gives the total.
Nemotron-3-Nano-NVFP4:
  totals: {tensors: 24_147}
  kept_layers: [0, 1, 4, 5]
  when_cut: {hybrid_override_pattern: MEM*}
  config: &nano {
    architectures: [NemotronHForCausalLM], model_type: nemotron_h, attention_bias: false, attention_dropout: 0.0,
    bos_token_id: 1, chunk_size: 128, conv_kernel: 4, eos_token_id: 2, expand: 2, head_dim: 128, hidden_dropout: 0.0,
    hidden_size: 2688, hybrid_override_pattern: MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME,
    intermediate_size: 1856, layer_norm_epsilon: 1.0e-5, mamba_head_dim: 64, mamba_hidden_act: silu,
    mamba_num_heads: 64, mamba_proj_bias: false, mamba_ssm_cache_dtype: float32, max_position_embeddings: 262144,
    mlp_bias: false, mlp_hidden_act: relu2, moe_intermediate_size: 1856, moe_shared_expert_intermediate_size: 3712,
    n_group: 1, n_groups: 8, n_routed_experts: 128, n_shared_experts: 1, norm_eps: 1.0e-5, norm_topk_prob: true,
    num_attention_heads: 32, num_experts_per_tok: 6, num_hidden_layers: 52, num_key_value_heads: 2,
    num_logits_to_keep: 1, pad_token_id: 0, partial_rotary_factor: 1.0, rescale_prenorm_residual: true,
    residual_in_fp32: false, rope_theta: 10000, routed_scaling_factor: 2.5, sliding_window: null, ssm_state_size: 128,
    tie_word_embeddings: false, time_step_floor: 0.0001, time_step_max: 0.1, time_step_min: 0.001, topk_group: 1,
    torch_dtype: bfloat16, use_bias: false, use_conv_bias: true, use_mamba_kernels: true, vocab_size: 131072,
    auto_map: {
      AutoConfig: configuration_nemotron_h.NemotronHConfig,
      AutoModelForCausalLM: modeling_nemotron_h.NemotronHForCausalLM } }
  hf_quant_config:
    producer: {name: modelopt, version: 0.29.0}
    quantization:
      quant_algo: NVFP4
      kv_cache_quant_algo: FP8
      group_size: 16
      exclude_modules: [
        lm_head, backbone.layers.4.mixer.in_proj, backbone.layers.4.mixer.out_proj, backbone.layers.5.mixer.q_proj,
        backbone.layers.5.mixer.k_proj, backbone.layers.5.mixer.v_proj, backbone.layers.5.mixer.o_proj,
        backbone.layers.11.mixer.in_proj, backbone.layers.11.mixer.out_proj, backbone.layers.12.mixer.q_proj,
        backbone.layers.12.mixer.k_proj, backbone.layers.12.mixer.v_proj, backbone.layers.12.mixer.o_proj,
        backbone.layers.18.mixer.in_proj, backbone.layers.18.mixer.out_proj, backbone.layers.19.mixer.q_proj,
        backbone.layers.19.mixer.k_proj, backbone.layers.19.mixer.v_proj, backbone.layers.19.mixer.o_proj,
        backbone.layers.25.mixer.in_proj, backbone.layers.25.mixer.out_proj, backbone.layers.26.mixer.q_proj,
        backbone.layers.26.mixer.k_proj, backbone.layers.26.mixer.v_proj, backbone.layers.26.mixer.o_proj,
        backbone.layers.32.mixer.in_proj, backbone.layers.32.mixer.out_proj, backbone.layers.33.mixer.q_proj,
        backbone.layers.33.mixer.k_proj, backbone.layers.33.mixer.v_proj, backbone.layers.33.mixer.o_proj,
        backbone.layers.41.mixer.in_proj, backbone.layers.41.mixer.out_proj, backbone.layers.42.mixer.q_proj,
        backbone.layers.42.mixer.k_proj, backbone.layers.42.mixer.v_proj, backbone.layers.42.mixer.o_proj,
        backbone.layers.0.mixer.conv1d, backbone.layers.2.mixer.conv1d, backbone.layers.4.mixer.conv1d,
        backbone.layers.7.mixer.conv1d, backbone.layers.9.mixer.conv1d, backbone.layers.11.mixer.conv1d,
        backbone.layers.14.mixer.conv1d, backbone.layers.16.mixer.conv1d, backbone.layers.18.mixer.conv1d,
        backbone.layers.21.mixer.conv1d, backbone.layers.23.mixer.conv1d, backbone.layers.25.mixer.conv1d,
        backbone.layers.28.mixer.conv1d, backbone.layers.30.mixer.conv1d, backbone.layers.32.mixer.conv1d,
        backbone.layers.35.mixer.conv1d, backbone.layers.37.mixer.conv1d, backbone.layers.39.mixer.conv1d,
        backbone.layers.41.mixer.conv1d, backbone.layers.44.mixer.conv1d, backbone.layers.46.mixer.conv1d,
        backbone.layers.48.mixer.conv1d, backbone.layers.50.mixer.conv1d ]
  tensors:
    (lm_head|backbone.embeddings).weight: BF16 131072 2688
    backbone.(norm_f|layers.0-51.norm).weight: BF16 2688
    backbone.layers.(0-4/2|7-11/2|14-18/2|21-25/2|28-32/2|35-41/2|44-50/2).mixer:
      (A_log|D|dt_bias): BF16 64
      conv1d: {weight: BF16 6144 1 4, bias: BF16 6144}
      norm.weight: BF16 4096
    backbone.layers.(0-2/2|7-9/2|14-16/2|21-23/2|28-30/2|35-39/2|44-50/2).mixer:
      in_proj: {weight: U8 10304 1344, weight_scale: F8_E4M3 10304 168, (weight_scale_2|input_scale): F32}
      out_proj: {weight: U8 2688 2048, weight_scale: F8_E4M3 2688 256, (weight_scale_2|input_scale): F32}
    backbone.layers.(4|11|18|25|32|41).mixer: {in_proj.weight: BF16 10304 2688, out_proj.weight: BF16 2688 4096}
    backbone.layers.(5|12|19|26|33|42).mixer:
      {q_proj.weight: BF16 4096 2688, (k|v)_proj.weight: BF16 256 2688, o_proj.weight: BF16 2688 4096}
    backbone.layers.(1-3/2|6-10/2|13-17/2|20-24/2|27-31/2|34-40/2|43-51/2).mixer:
      gate: {weight: F32 128 2688, e_score_correction_bias: F32 128}
      experts.(0-127):
        up_proj: {weight: U8 1856 1344, weight_scale: F8_E4M3 1856 168, (weight_scale_2|input_scale): F32}
        down_proj: {weight: U8 2688 928, weight_scale: F8_E4M3 2688 116, (weight_scale_2|input_scale): F32}
      shared_experts:
        up_proj: {weight: U8 3712 1344, weight_scale: F8_E4M3 3712 168, (weight_scale_2|input_scale): F32}
        down_proj: {weight: U8 2688 1856, weight_scale: F8_E4M3 2688 232, (weight_scale_2|input_scale): F32}

# Config: that of the FP8 copy in github.com/ai-dynamo/aiconfigurator. Tensors: reconstructed from the same description,
# with plain weights.
Nemotron-3-Super:
  ranks: 8
  kept_layers: [0, 1, 7]
  when_cut: {hybrid_override_pattern: ME*}
  config: {
    <<: *nano, hidden_size: 4096, intermediate_size: 2688, mamba_num_heads: 128, moe_intermediate_size: 2688,
    hybrid_override_pattern: MEMEMEM*EMEMEMEM*EMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEMEM*EMEMEMEM*EMEMEMEME,
    moe_latent_size: 1024, moe_shared_expert_intermediate_size: 5376, moe_shared_expert_overlap: false,
    mtp_hybrid_override_pattern: "*E", n_routed_experts: 512, num_experts_per_tok: 22, num_hidden_layers: 88,
    num_nextn_predict_layers: 1, routed_scaling_factor: 5.0, time_step_limit: [0.0, .inf] }
  tensors:
    (lm_head|backbone.embeddings).weight: BF16 131072 4096
    backbone.(norm_f|layers.0-87.norm).weight: BF16 4096
    backbone.layers.(0-6/2|9-15/2|18-24/2|27-35/2|38-46/2|49-57/2|60-68/2|71-77/2|80-86/2).mixer:
      (A_log|D|dt_bias): BF16 128
      conv1d: {weight: BF16 10240 1 4, bias: BF16 10240}
      norm.weight: BF16 8192
      in_proj.weight: BF16 18560 4096
      out_proj.weight: BF16 4096 8192
    backbone.layers.(7|16|25|36|47|58|69|78).mixer: &attention
      {(q|o)_proj.weight: BF16 4096 4096, (k|v)_proj.weight: BF16 256 4096}
    backbone.layers.(1-5/2|8-14/2|17-23/2|26-34/2|37-45/2|48-56/2|59-67/2|70-76/2|79-87/2).mixer: &experts
      gate: {weight: BF16 512 4096, e_score_correction_bias: F32 512}
      experts.(0-511): {up_proj.weight: BF16 2688 1024, down_proj.weight: BF16 1024 2688}
      shared_experts: {up_proj.weight: BF16 5376 4096, down_proj.weight: BF16 4096 5376}
      fc1_latent_proj.weight: BF16 1024 4096
      fc2_latent_proj.weight: BF16 4096 1024
    mtp.layers.0: {(norm|enorm|hnorm).weight: BF16 4096, eh_proj.weight: BF16 4096 8192, mixer: *attention}
    mtp.layers.1: {(norm|final_layernorm).weight: BF16 4096, mixer: *experts}
