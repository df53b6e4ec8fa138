"""Tiny random checkpoints of each family that sees, with the files and the tensor names of the published ones.

The tokenizer has a token for each byte. Towers are small enough that a picture takes milliseconds.
"""

import io
import json
import random
import re
from copy import deepcopy
from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest import mock

import PIL.Image
import tokenizers
import torch
import transformers
from safetensors.torch import save_file

from tests.workers.models.tiny_families import DELTA_NET, FAMILIES, SHARED_EXPERT, WINDOWS
from tests.workers.models.tiny_models import EXPERTS, SIZES, randomise

VOCAB_SIZE = 320
_TOWER = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 4}
_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def _template(first, before, image, after, last):
    """Each argument is Jinja. `before` and `after` are around a message `m`."""
    parts = f"{{% if p.type == 'image' %}}{image}{{% elif p.type == 'text' %}}{{{{ p.text }}}}{{% endif %}}"
    content = f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{{% for p in m.content %}}{parts}"
    turns = f"{{% for m in messages %}}{before}{content}{{% endfor %}}{{% endif %}}{after}{{% endfor %}}"
    return f"{first}{turns}{{% if add_generation_prompt %}}{last}{{% endif %}}"


@dataclass(frozen=True)
class Family:
    model_type: str
    text: dict
    vision: dict
    outer: dict  # A field that ends in `_id` or `_index` has a token's text.
    tokens: list  # The first ends a turn.
    named_tokens: dict  # For tokenizer_config.json.
    template: str
    shows_image: str  # What the template writes for one.
    image_processor: dict
    processor: dict
    renames: dict = field(default_factory=dict)  # From transformers' names for tensors to the published ones.


def _smolvlm(model_type, name):
    tiles = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    return Family(
        model_type,
        {"model_type": "llama"},
        _TOWER | {"image_size": 16},
        {"image_token_id": "<image>", "scale_factor": 2},
        ["<end_of_utterance>", "<|im_start|>", "<fake_token_around_image>", "<image>", "<global-img>", *tiles],
        {"bos_token": "<|im_start|>"},
        _template("<|im_start|>", "{{ m.role | capitalize }}: ", "<image>", "<end_of_utterance>\n", "Assistant:"),
        "<image>",
        {"image_processor_type": f"{name}ImageProcessor", "do_image_splitting": True, "resample": 1, **_HALVES}
        | {"size": {"longest_edge": 48}, "max_image_size": {"longest_edge": 16}},
        {"processor_class": f"{name}Processor", "image_seq_len": 4},
    )


def _gemma4(text, **vision):
    sound = ["<|audio>", "<|audio|>", "<audio|>", "<|video|>"]
    return Family(
        "gemma4",
        text | {"vocab_size_per_layer_input": VOCAB_SIZE},
        _TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 640, **vision},
        {"image_token_id": "<|image|>", "boi_token_id": "<|image>", "eoi_token_id": "<image|>"}
        | {"audio_token_id": "<|audio|>", "video_token_id": "<|video|>"},
        ["<turn|>", "<bos>", "<|turn>", "<|channel>", "<channel|>", "<|image>", "<|image|>", "<image|>", *sound],
        {"bos_token": "<bos>", "boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
        | {"boa_token": "<|audio>", "audio_token": "<|audio|>", "eoa_token": "<audio|>"},
        _template("<bos>", "<|turn>{{ m.role }}\n", "<|image|>", "<turn|>\n", "<|turn>model\n"),
        "<|image|>",
        {"image_processor_type": "Gemma4ImageProcessor", "patch_size": 4, "max_soft_tokens": 70},
        {"processor_class": "Gemma4Processor", "image_seq_length": 70},
    )


def _qwen(model_type, text, sections, share=None, **vision):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": sections, "mrope_interleaved": True}
    sizes = {"depth": 3, "num_heads": 2, "hidden_size": 32, "intermediate_size": 40, "patch_size": 4}
    image = "<|vision_start|><|image_pad|><|vision_end|>"
    return Family(
        model_type,
        text | {"rope_parameters": rope | ({"partial_rotary_factor": share} if share else {})},
        sizes | {"out_hidden_size": SIZES["hidden_size"], "num_position_embeddings": 36, **vision},
        {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"}
        | {"vision_start_token_id": "<|vision_start|>", "vision_end_token_id": "<|vision_end|>"},
        ["<|im_end|>", "<|im_start|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"],
        {},
        _template("", "<|im_start|>{{ m.role }}\n", image, "<|im_end|>\n", "<|im_start|>assistant\n"),
        image,
        {"image_processor_type": "Qwen2VLImageProcessorFast", "patch_size": 4, "merge_size": 2, **_HALVES}
        | {"temporal_patch_size": 2, "size": {"shortest_edge": 256, "longest_edge": 4096}},
        {"processor_class": "Qwen3VLProcessor"},
    )


_DEEPSTACK = {"deepstack_visual_indexes": [0, 1]}
VISION_FAMILIES = {
    "idefics3": _smolvlm("idefics3", "Idefics3"),
    "smolvlm": _smolvlm("smolvlm", "SmolVLM"),
    "gemma 3": Family(
        "gemma3",
        WINDOWS,
        _TOWER | {"image_size": 32, "vision_use_head": False},
        {"image_token_index": "<image_soft_token>", "mm_tokens_per_image": 16}
        | {"boi_token_index": "<start_of_image>", "eoi_token_index": "<end_of_image>"},
        ["<end_of_turn>", "<bos>", "<start_of_turn>", "<start_of_image>", "<end_of_image>", "<image_soft_token>"],
        {"bos_token": "<bos>", "image_token": "<image_soft_token>"}
        | {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        _template(
            "<bos>", "<start_of_turn>{{ m.role }}\n", "<start_of_image>", "<end_of_turn>\n", "<start_of_turn>model\n"
        ),
        "<start_of_image>",
        {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}, **_HALVES}
        | {"image_seq_length": 16, "do_pan_and_scan": None},
        {"processor_class": "Gemma3Processor", "image_seq_length": 16},
        {r"^model\.language_model": "language_model.model", r"^model\.vision_tower": "vision_tower.vision_model"}
        | {r"^model\.": ""},
    ),
    # As the small published ones: shared KV, inputs for each layer, and causal attention within an image.
    "gemma 4": _gemma4(FAMILIES["gemma 4 with shared KV"][1], use_clipped_linears=True),
    "gemma 4 moe": _gemma4(FAMILIES["gemma 4 moe"][1] | {"use_bidirectional_attention": "vision"}, standardize=True),
    "qwen3-vl": _qwen("qwen3_vl", {"head_dim": 16}, [4, 2, 2], **_DEEPSTACK),
    "qwen3-vl moe": _qwen("qwen3_vl_moe", EXPERTS | {"head_dim": 16, "mlp_only_layers": [1]}, [4, 2, 2], **_DEEPSTACK),
    "qwen3.5": _qwen("qwen3_5", DELTA_NET, [2, 1, 1], 0.5),
    "qwen3.5 moe": _qwen("qwen3_5_moe", DELTA_NET | SHARED_EXPERT, [2, 1, 1], 0.5),
}


def save_vision_model(folder, name, *, text=None, vision=None):
    """Returns transformers' model. `text` and `vision` change those configs."""
    family, ids = VISION_FAMILIES[name], save_processor(folder, name)
    outer = {key: ids[value] if key.endswith(("_id", "_index")) else value for key, value in family.outer.items()}
    sizes = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": 4096, "eos_token_id": ids[family.tokens[0]]}
    parts = {"text_config": SIZES | sizes | family.text | (text or {}), "vision_config": family.vision | (vision or {})}
    config = transformers.AutoConfig.for_model(family.model_type, **deepcopy(parts), **outer)
    torch.manual_seed(0)
    stock = randomise(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval())
    for key, buffer in stock.named_buffers():
        if key.endswith(("put_min", "put_max")):
            buffer.fill_(2.5 if key.endswith("max") else -2.5)
        elif key.endswith(("std_bias", "std_scale")):
            buffer.normal_(0.5, 0.2)
    for key, token in outer.items():  # In a reply, transformers would take these for further pictures.
        if key.startswith(("image_token", "video_token", "audio_token")):
            stock.lm_head.weight.data[token] = 0
    config.architectures = [type(stock).__name__]
    config.save_pretrained(folder)
    tensors = {}
    for key, tensor in stock.state_dict().items():
        if key == "lm_head.weight" and config.tie_word_embeddings:
            continue
        if family.model_type == "qwen3_vl_moe" and ".experts." in key:
            tensor = tensor.transpose(1, 2)
        for pattern, published in family.renames.items():
            key = re.sub(pattern, published, key)
        tensors[key] = tensor.contiguous()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return stock


def save_processor(folder, name):
    """The tokenizer, the template and the processor's settings. Returns each token's id."""
    family = VISION_FAMILIES[name]
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({it: index for index, it in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(family.tokens)
    tokenizer.add_special_tokens([f"<unused{it}>" for it in range(VOCAB_SIZE - tokenizer.get_vocab_size())])
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": family.tokens[0], **family.named_tokens}
    files = {"tokenizer_config.json": settings | {"pad_token": "<unused0>"}}
    if family.model_type == "gemma4":  # It has transformers 5's files, and the others have those of version 4.
        files["processor_config.json"] = family.processor | {"image_processor": family.image_processor}
        (folder / "chat_template.jinja").write_text(family.template)
    else:
        own = {"processor_class": family.processor["processor_class"]}
        files["preprocessor_config.json"] = family.image_processor | own
        files["chat_template.json"] = {"chat_template": family.template}
        files |= {} if family.processor == own else {"processor_config.json": family.processor}
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))
    return tokenizer.get_vocab()


def stock_processor(folder, name):
    """transformers' own, without its parts for video and sound, which need torchvision."""
    family = VISION_FAMILIES[name]
    settings = dict(family.processor)
    kind = getattr(transformers, settings.pop("processor_class"))
    pillow = family.image_processor["image_processor_type"].removesuffix("Fast") + "Pil"
    parts = dict.fromkeys(kind.get_attributes()) | {
        "image_processor": getattr(transformers, pillow).from_pretrained(folder),
        "tokenizer": transformers.PreTrainedTokenizerFast.from_pretrained(folder),
    }
    needs_no_words = mock.patch("transformers.models.smolvlm.processing_smolvlm.num2words", True)  # For videos.
    if "video_processor" in parts:
        parts["video_processor"] = SimpleNamespace(num_frames=1, fps=1)
    with mock.patch.object(kind, "check_argument_for_proper_class"), needs_no_words:
        return kind(**parts, **settings, chat_template=family.template)


def picture(width, height, seed=0):
    """A PNG of coloured noise."""
    pixels, file = random.Random(seed).randbytes(3 * width * height), io.BytesIO()
    PIL.Image.frombytes("RGB", (width, height), pixels).save(file, "PNG")
    return file.getvalue()
