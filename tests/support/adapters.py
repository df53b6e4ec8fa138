"""LoRA adapters with random weights: ones that real peft writes, and quick ones that need no torch."""

import json
from contextlib import nullcontext

import numpy as np
from safetensors.numpy import save_file

from kvrelay.core.checkpoints.adapter import read_adapter
from kvrelay.core.protocol.wire import Adapter

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]


def load_base(checkpoint):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32, attn_implementation="eager").eval()


def peft_adapter(folder, base, *, rank=8, seed=0, deviation=0.05, **options):
    """Has peft write one, with a B that is not zero, and returns `folder`.

    `base` is a checkpoint's folder, or a model of transformers, which is left as it was. `options` are `LoraConfig`'s.
    """
    import peft
    import torch

    base = base if isinstance(base, torch.nn.Module) else load_base(base)
    defaults = {"r": rank, "lora_alpha": 2 * rank, "target_modules": ATTENTION + MLP, "task_type": "CAUSAL_LM"}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = peft.get_peft_model(base, peft.LoraConfig(**defaults | options))
        for name, parameter in model.named_parameters():
            if ".lora_B." in name:
                parameter.data.normal_(0, deviation)
    model.save_pretrained(folder)
    model.unload()
    vars(base).pop("peft_config", None)
    return folder


def peft_model(base, adapters):
    """peft's own reading of `adapters`, which has their folders by name. It wraps `base` in place."""
    import peft

    (first, folder), *others = adapters.items()
    model = peft.PeftModel.from_pretrained(base, folder, adapter_name=first)
    for name, folder in others:
        model.load_adapter(folder, adapter_name=name)
    return model.eval()


def _using(model, adapter):
    if adapter:
        model.set_adapter(adapter)
    return nullcontext() if adapter else model.disable_adapter()


def peft_logits(model, adapter, tokens):
    """[tokens, vocab], of a `peft_model` with the adapter of that name. None is the base model."""
    import torch

    with torch.no_grad(), _using(model, adapter):
        return model(torch.tensor([tokens]), use_cache=False).logits[0]


def peft_greedy(model, adapter, prompt, count):
    """It goes on past any stop token."""
    import torch

    with torch.no_grad(), _using(model, adapter):
        ids, options = torch.tensor([prompt]), {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
        return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, len(prompt) :].tolist()


def quick_adapter(folder, base=None, *, rank=8, seed=0, targets=("q_proj", "v_proj"), tensors=None, **settings):
    """Writes peft's files by hand, and returns `folder`. Another `seed` gives another digest.

    `base` is a Llama-like config.json's content, or its folder. Sizes that it lacks are made up. `tensors` are added
    under their full names, where None removes one, and `settings` go into adapter_config.json.
    """
    if base is not None and not isinstance(base, dict):
        base = json.loads((base / "config.json").read_text())
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {name: value for name, value in (base or {}).items() if value is not None}
    hidden, inner, heads = sizes["hidden_size"], sizes["intermediate_size"], sizes["num_attention_heads"]
    queries, keys = (
        it * sizes.get("head_dim", hidden // heads) for it in (heads, sizes.get("num_key_value_heads", heads))
    )
    shapes = {
        "q_proj": (queries, hidden), "k_proj": (keys, hidden), "v_proj": (keys, hidden), "o_proj": (hidden, queries),
        "gate_proj": (inner, hidden), "up_proj": (inner, hidden), "down_proj": (hidden, inner),
    }  # fmt: skip
    random, stored = np.random.default_rng(seed), {}
    for layer in range(sizes["num_hidden_layers"]):
        for target in targets:
            module = f"base_model.model.model.layers.{layer}.{'mlp' if target in MLP else 'self_attn'}.{target}"
            outputs, inputs = shapes[target]
            stored[f"{module}.lora_A.weight"] = random.normal(0, inputs**-0.5, (rank, inputs)).astype(np.float32)
            stored[f"{module}.lora_B.weight"] = random.normal(0, 0.05, (outputs, rank)).astype(np.float32)
    stored = {name: tensor for name, tensor in (stored | (tensors or {})).items() if tensor is not None}
    folder.mkdir(parents=True, exist_ok=True)
    save_file(stored, folder / "adapter_model.safetensors", metadata={"format": "pt"})
    config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": rank, "lora_alpha": 2 * rank, "bias": "none"}
    (folder / "adapter_config.json").write_text(json.dumps(config | {"target_modules": list(targets)} | settings))
    return folder


def pinned(folder, name=None):
    """What a request carries for the adapter in `folder`."""

    name = name or folder.name
    return Adapter(name, read_adapter(folder, name).digest(), str(folder))
