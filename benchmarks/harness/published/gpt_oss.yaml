# Config: the copy in github.com/ai-dynamo/aiconfigurator. Tensors and totals: a public dump of the files' headers.
gpt-oss-20b:
  totals: {tensors: 459, values: 11_956_805_184}
  kept_layers: [0, 1]
  config: {
    architectures: [GptOssForCausalLM], model_type: gpt_oss, attention_bias: true, attention_dropout: 0.0,
    eos_token_id: 200002, experts_per_token: 4, head_dim: 64, hidden_act: silu, hidden_size: 2880,
    initial_context_length: 4096, intermediate_size: 2880, layer_types: [sliding_attention, full_attention],
    max_position_embeddings: 131072, num_attention_heads: 64, num_experts_per_tok: 4, num_hidden_layers: 24,
    num_key_value_heads: 8, num_local_experts: 32, output_router_logits: false, pad_token_id: 199999,
    rms_norm_eps: 1.0e-5, rope_theta: 150000, router_aux_loss_coef: 0.9, sliding_window: 128, swiglu_limit: 7.0,
    tie_word_embeddings: false, vocab_size: 201088,
    rope_scaling: {
      beta_fast: 32.0, beta_slow: 1.0, factor: 32.0, original_max_position_embeddings: 4096, rope_type: yarn,
      truncate: false },
    quantization_config: {
      quant_method: mxfp4,
      modules_to_not_convert: [model.layers.*.self_attn, model.layers.*.mlp.router, model.embed_tokens, lm_head] } }
  tensors:
    (lm_head|model.embed_tokens).weight: BF16 201088 2880
    model.norm.weight: BF16 2880
    model.layers.(0-23):
      (input|post_attention)_layernorm.weight: BF16 2880
      mlp.experts:
        down_proj_bias: BF16 32 2880
        down_proj_blocks: U8 32 2880 90 16
        down_proj_scales: U8 32 2880 90
        gate_up_proj_bias: BF16 32 5760
        gate_up_proj_blocks: U8 32 5760 90 16
        gate_up_proj_scales: U8 32 5760 90
      mlp.router: {weight: BF16 32 2880, bias: BF16 32}
      self_attn:
        q_proj: {weight: BF16 4096 2880, bias: BF16 4096}
        (k|v)_proj: {weight: BF16 512 2880, bias: BF16 512}
        o_proj: {weight: BF16 2880 4096, bias: BF16 2880}
        sinks: BF16 64
