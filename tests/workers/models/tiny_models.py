"""Tiny random checkpoints, saved by transformers itself."""

from copy import deepcopy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "vocab_size": 120, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4,
    "num_key_value_heads": 2, "max_position_embeddings": 256, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
}  # fmt: skip
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}


def randomise(stock):
    """Biases, norms, sinks and scales start out too tame to matter."""
    buffers = [it for it in stock.named_buffers() if it[0].endswith(("e_score_correction_bias", "layer_scalar"))]
    for name, tensor in (*stock.named_parameters(), *buffers):
        tensor.data.normal_(1.0 if any(word in name for word in ("norm", "sinks", "scal")) else 0.0, 0.2)
        if name.endswith("A_log"):  # Some heads must remember for longer than a test's chunks last.
            tensor.data.uniform_(-5, 1)
    return stock


def save_random(folder, model_type, options, **saving):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **deepcopy(SIZES | options))  # It edits nested values.
    stock = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    randomise(stock).save_pretrained(folder, **saving)
    return stock
