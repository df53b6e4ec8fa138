# Config, tensors and totals: a public dump of the files.
Qwen3-32B-AWQ:
  totals: {tensors: 1603, values: 5_731_472_384}
  kept_layers: [0, 1]
  config: {
    architectures: [Qwen3ForCausalLM], model_type: qwen3, attention_bias: false, attention_dropout: 0.0,
    bos_token_id: 151643, dtype: float16, eos_token_id: 151645, head_dim: 128, hidden_act: silu, hidden_size: 5120,
    intermediate_size: 25600, max_position_embeddings: 40960, max_window_layers: 64, num_attention_heads: 64,
    num_hidden_layers: 64, num_key_value_heads: 8, rms_norm_eps: 1.0e-6, rope_theta: 1000000, sliding_window: null,
    tie_word_embeddings: false, use_sliding_window: false, vocab_size: 151936,
    quantization_config:
      {bits: 4, group_size: 128, modules_to_not_convert: null, quant_method: awq, version: gemm, zero_point: true} }
  tensors:
    (lm_head|model.embed_tokens).weight: BF16 151936 5120
    model.norm.weight: BF16 5120
    model.layers.(0-63):
      (input|post_attention)_layernorm.weight: BF16 5120
      mlp.(gate|up)_proj: {qweight: I32 5120 3200, qzeros: I32 40 3200, scales: BF16 40 25600}
      mlp.down_proj: {qweight: I32 25600 640, qzeros: I32 200 640, scales: BF16 200 5120}
      self_attn:
        (q|k)_norm.weight: BF16 128
        q_proj: {qweight: I32 5120 1024, qzeros: I32 40 1024, scales: BF16 40 8192}
        (k|v)_proj: {qweight: I32 5120 128, qzeros: I32 40 128, scales: BF16 40 1024}
        o_proj: {qweight: I32 8192 640, qzeros: I32 64 640, scales: BF16 64 5120}

# Config and tensors: reconstructed, as AutoGPTQ writes them. It gives every layer a bias.
Qwen2.5-1.5B-GPTQ-Int4:
  kept_layers: [0, 1]
  config: {
    architectures: [Qwen2ForCausalLM], model_type: qwen2, attention_dropout: 0.0, bos_token_id: 151643,
    eos_token_id: 151645, hidden_act: silu, hidden_size: 1536, intermediate_size: 8960, max_position_embeddings: 32768,
    max_window_layers: 21, num_attention_heads: 12, num_hidden_layers: 28, num_key_value_heads: 2, rms_norm_eps: 1.0e-6,
    rope_theta: 1000000.0, sliding_window: 32768, tie_word_embeddings: true, torch_dtype: float16,
    use_sliding_window: false, vocab_size: 151936,
    quantization_config: {
      quant_method: gptq, bits: 4, group_size: 128, desc_act: false, sym: true, batch_size: 1, damp_percent: 0.01,
      block_name_to_quantize: null, exllama_config: {version: 1}, modules_in_block_to_quantize: null,
      true_sequential: true, use_cuda_fp16: false, use_exllama: true } }
  tensors:
    model.embed_tokens.weight: F16 151936 1536
    model.norm.weight: F16 1536
    model.layers.(0-27):
      (input|post_attention)_layernorm.weight: F16 1536
      mlp.(gate|up)_proj:
        {qweight: I32 192 8960, qzeros: I32 12 1120, scales: F16 12 8960, g_idx: I32 1536, bias: F16 8960}
      mlp.down_proj: {qweight: I32 1120 1536, qzeros: I32 70 192, scales: F16 70 1536, g_idx: I32 8960, bias: F16 1536}
      self_attn.(q|o)_proj:
        {qweight: I32 192 1536, qzeros: I32 12 192, scales: F16 12 1536, g_idx: I32 1536, bias: F16 1536}
      self_attn.(k|v)_proj:
        {qweight: I32 192 256, qzeros: I32 12 32, scales: F16 12 256, g_idx: I32 1536, bias: F16 256}
