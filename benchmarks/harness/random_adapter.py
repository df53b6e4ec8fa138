"""LoRA adapters with random weights, in the files that peft writes."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from kvrelay.core.checkpoints.adapter import ADAPTER_WEIGHTS
from kvrelay.core.checkpoints.checkpoint import ADAPTER_CONFIG

_B_DEVIATION = 0.1  # peft starts from zero. This is enough to change a reply.


def write_adapter(folder: Path, config: dict[str, Any], rank: int, seed: int) -> Path:
    """In float32, on all seven projections of every layer of the model with that Llama-like `config.json`."""
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    shapes = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    layers = range(config["num_hidden_layers"])
    modules = {f"model.layers.{layer}.{path}": shape for layer in layers for path, shape in shapes.items()}
    return write_modules(folder, modules, rank, seed)


def write_modules(folder: Path, shapes: dict[str, tuple[int, int]], rank: int, seed: int) -> Path:
    """On the modules that have those names, outputs and inputs."""
    normal, tensors = np.random.default_rng(seed).standard_normal, {}
    for module, (outputs, inputs) in shapes.items():
        tensors[f"base_model.model.{module}.lora_A.weight"] = normal((rank, inputs), np.float32) * inputs**-0.5
        tensors[f"base_model.model.{module}.lora_B.weight"] = normal((outputs, rank), np.float32) * _B_DEVIATION
    folder.mkdir(parents=True, exist_ok=True)
    save_file(tensors, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    targets = list(dict.fromkeys(module.rpartition(".")[2] for module in shapes))
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": rank, "target_modules": targets}
    (folder / ADAPTER_CONFIG).write_text(json.dumps(settings))
    return folder
