"""Checkpoints with no weights, for `--load-format dummy` on a machine that cannot reach the hub."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

LLAMA_8B: dict[str, Any] = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}

# The shape of Llama-3.2-1B, which has the same tokenizer.
LLAMA_1B = LLAMA_8B | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}

TINY_LLAMA = LLAMA_8B | {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
}

# These two are changes to a config above. The first gives it the layers of Qwen3-30B-A3B.
MOE_30B: dict[str, Any] = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "head_dim": 128,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}

TINY_MOE = MOE_30B | {
    "hidden_size": 128,
    "head_dim": 32,
    "num_key_value_heads": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
}

# The whole of Qwen3-30B-A3B, with the context of its 2507 release.
QWEN3_30B = {
    **LLAMA_8B,
    **MOE_30B,
    "num_hidden_layers": 48,
    "vocab_size": 151936,
    "max_position_embeddings": 262144,
    "rope_scaling": None,
}


def write_checkpoint(folder: Path, config: dict[str, Any]) -> Path:
    """Writes config.json, and a tokenizer with a token for each byte and a made-up word for each other id."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"\u0120w{index}" for index in range(len(tokens), config["vocab_size"])]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def write_word_tokenizer(folder: Path, vocab_size: int) -> None:
    """Replaces that tokenizer by one of words alone, whose text encodes to the same ids. Its template adds nothing."""
    words = {f"\u0120w{index}": index for index in range(vocab_size)}
    tokenizer = Tokenizer(models.BPE(words, [], ignore_merges=True))
    in_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(r" w\d+"), "isolated"), in_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")


def as_words(token_ids: Iterable[int]) -> str:
    return "".join(f" w{index}" for index in token_ids)
