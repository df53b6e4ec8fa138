"""Checkpoints that see and have no weights, for `--load-format dummy`, and pictures for them."""

import io
import json
import random
from pathlib import Path
from typing import Any, NamedTuple

import PIL.Image
from tokenizers import Tokenizer

from kvrelay.benchmarks.harness.random_model import write_checkpoint
from kvrelay.core.images.processor_settings import PREPROCESSOR_CONFIG, PROCESSOR_CONFIG


class VisionModel(NamedTuple):
    config: dict[str, Any]
    files: dict[str, Any]  # The processor's, by name.
    tokens: dict[str, str]  # The text of each token whose id the config has, by its field.
    marker: str  # What a chat template writes for a picture.

    def changed(self, text: dict[str, Any], vision: dict[str, Any] | None = None) -> "VisionModel":
        parts = {"text_config": text, "vision_config": vision or {}}
        return self._replace(config=self.config | {name: self.config[name] | it for name, it in parts.items()})


QWEN3_VL_8B = VisionModel(
    {
        "architectures": ["Qwen3VLForConditionalGeneration"],
        "model_type": "qwen3_vl",
        "image_token_id": 151655,
        "tie_word_embeddings": False,
        "text_config": {
            "model_type": "qwen3_vl_text", "head_dim": 128, "hidden_size": 4096, "intermediate_size": 12288,
            "max_position_embeddings": 262144, "num_attention_heads": 32, "num_hidden_layers": 36,
            "num_key_value_heads": 8, "rope_theta": 5000000, "vocab_size": 151936,
            "rope_scaling": {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]},
        },
        "vision_config": {
            "deepstack_visual_indexes": [8, 16, 24], "depth": 27, "hidden_size": 1152, "intermediate_size": 4304,
            "num_heads": 16, "num_position_embeddings": 2304, "out_hidden_size": 4096, "patch_size": 16,
        },
    },
    {PREPROCESSOR_CONFIG: {"patch_size": 16, "size": {"shortest_edge": 2**16, "longest_edge": 2**24}}},
    {"image_token_id": "<|image_pad|>", "vision_start_token_id": "<|vision_start|>"}
    | {"vision_end_token_id": "<|vision_end|>"},
    "<|vision_start|><|image_pad|><|vision_end|>",
)  # fmt: skip

GEMMA3_27B = VisionModel(
    {
        "architectures": ["Gemma3ForConditionalGeneration"],
        "model_type": "gemma3",
        "image_token_index": 262144,
        "mm_tokens_per_image": 256,
        "text_config": {
            "model_type": "gemma3_text", "head_dim": 128, "hidden_size": 5376, "intermediate_size": 21504,
            "max_position_embeddings": 131072, "num_attention_heads": 32, "num_hidden_layers": 62,
            "num_key_value_heads": 16, "query_pre_attn_scalar": 168, "sliding_window": 1024, "vocab_size": 262208,
        },
        "vision_config": {
            "model_type": "siglip_vision_model", "hidden_size": 1152, "image_size": 896, "intermediate_size": 4304,
            "num_attention_heads": 16, "num_hidden_layers": 27, "patch_size": 14,
        },
    },
    {PREPROCESSOR_CONFIG: {"size": {"height": 896, "width": 896}}, PROCESSOR_CONFIG: {"image_seq_length": 256}},
    {"image_token_index": "<image_soft_token>", "boi_token_index": "<start_of_image>"}
    | {"eoi_token_index": "<end_of_image>"},
    "<start_of_image>",
)  # fmt: skip


def write_vision_checkpoint(folder: Path, model: VisionModel) -> None:
    """The tokens for pictures take the vocabulary's last ids."""
    first = model.config["text_config"]["vocab_size"] - len(model.tokens)
    write_checkpoint(folder, {"vocab_size": first})
    tokenizer = Tokenizer.from_file(path := str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(list(model.tokens.values()))
    tokenizer.save(path)
    config = model.config | {field: first + index for index, field in enumerate(model.tokens)}
    for name, content in (model.files | {"config.json": config}).items():
        (folder / name).write_text(json.dumps(content))
    part = f"{{% if part.type == 'image' %}}{model.marker}{{% else %}}{{{{ part.text }}}}{{% endif %}}"
    parts = f"{{% for part in message.content %}}{part}{{% endfor %}}"
    content = f"{{% if message.content is string %}}{{{{ message.content }}}}{{% else %}}{parts}{{% endif %}}"
    (folder / "chat_template.jinja").write_text(f"{{% for message in messages %}}{content}{{% endfor %}}")


def random_picture(width: int, height: int, seed: int) -> bytes:
    """A PNG of 8 by 8 patches of colour."""
    patches, file = PIL.Image.frombytes("RGB", (8, 8), random.Random(seed).randbytes(8 * 8 * 3)), io.BytesIO()
    patches.resize((width, height), PIL.Image.Resampling.NEAREST).save(file, "PNG", compress_level=1)
    return file.getvalue()
