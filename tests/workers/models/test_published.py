"""Checkpoints laid out as the families publish them: nested beside a vision tower, with code, or with KV scales."""

import json
from copy import deepcopy

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForImageTextToText

from kvrelay.core.errors import UnsupportedModelError
from kvrelay.workers.kernels.reference import FP8
from kvrelay.workers.models.decoder import NativeDecoder
from tests.workers.models.test_families import error
from tests.workers.models.test_folders import change
from tests.workers.models.test_models import NATIVE, load, paged_logits
from tests.workers.models.tiny_families import FAMILIES, save_family
from tests.workers.models.tiny_models import SIZES, randomise, save_random

CODE = {"auto_map": {"AutoConfig": "code.Config", "AutoModelForCausalLM": "code.Model"}}
INSIDE, OUTSIDE = "model.language_model", "language_model.model"


def nest(folder, model_type, prefix, tower, text):
    def rename(name):
        if name.startswith("lm_head"):
            return f"language_model.{name}" if prefix == OUTSIDE else name
        return prefix + name.removeprefix(INSIDE).removeprefix("model")

    change(folder, lambda weights: {rename(name): it for name, it in weights.items()} | {tower: torch.ones(2)})
    text = json.loads((folder / "config.json").read_text()) | text
    (folder / "config.json").write_text(json.dumps({"model_type": model_type, "text_config": text}))


@pytest.mark.parametrize(
    ("name", "model_type", "prefix", "tower", "text"),
    [
        ("gemma 3", "gemma3", OUTSIDE, "vision_tower.vision_model.post_layernorm.bias", {}),
        ("gemma 4 with shared KV", "gemma4", INSIDE, "model.audio_tower.output_proj.bias", {}),
        ("qwen3.5", "qwen3_5", INSIDE, "model.visual.pos_embed.weight", {}),
        ("qwen3.5 moe", "qwen3_5_moe", INSIDE, "mtp.layers.0.mlp.gate.weight", {}),
        ("deepseek v3", "kimi_k25", OUTSIDE, "mm_projector.pre_norm.bias", CODE | {"model_type": "kimi_k2"}),
        ("llama 4", "llama4", OUTSIDE, "multi_modal_projector.linear_1.weight", {}),
    ],
)
def test_a_multimodal_checkpoint_serves_its_text_model(name, model_type, prefix, tower, text, tmp_path):
    stock = save_family(tmp_path, name)
    nest(tmp_path, model_type, prefix, tower, text)
    assert error(stock, paged_logits(load(tmp_path))) < 1e-4


@pytest.mark.parametrize(("name", "model_type"), [("deepseek v3", "kimi_k25"), ("llama 4", "llama4")])
def test_a_multimodal_checkpoint_loads_as_transformers_saves_it(name, model_type, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 16)
    config = AutoConfig.for_model(model_type, text_config=deepcopy(SIZES | FAMILIES[name][1]), vision_config=vision)
    stock = randomise(AutoModelForImageTextToText.from_config(config).eval())
    stock.save_pretrained(tmp_path)
    assert error(stock, paged_logits(load(tmp_path))) < 1e-4


@pytest.mark.parametrize("trusted", [False, True])
@pytest.mark.parametrize(("name", "model_type"), [("deepseek v3", "kimi_k2"), ("nemotron 3", "nemotron_h")])
def test_a_family_that_ships_its_code_loads_without_running_it(name, model_type, trusted, tmp_path):
    stock = save_family(tmp_path, name)
    change(tmp_path, model_type=model_type, **CODE)
    model = load(tmp_path, trust_remote_code=trusted)
    assert isinstance(model, NativeDecoder) and error(stock, paged_logits(model)) < 1e-4


def test_a_config_may_have_an_integer_for_a_switch_or_a_float(tmp_path):
    stock = save_family(tmp_path, "llama 4", attn_scale=1.0)
    change(tmp_path, attn_temperature_tuning=4, attn_scale=1)
    assert error(stock, paged_logits(load(tmp_path))) < 1e-4


def test_a_layer_that_shares_kv_may_keep_its_unused_matrices_and_no_other_may_lack_them(tmp_path):
    stock = save_family(tmp_path, "gemma 4 with shared KV")
    name = "model.layers.{}.self_attn.k_proj.weight".format
    change(tmp_path, lambda weights: weights | {name(3): weights[name(1)]})
    assert error(stock, paged_logits(load(tmp_path))) < 1e-4
    change(tmp_path, lambda weights: {key: it for key, it in weights.items() if key != name(1)})
    with pytest.raises(UnsupportedModelError, match=f"lack {name(1)}"):
        load(tmp_path)


@pytest.mark.parametrize("name", ["llama", "gpt-oss", "gemma 4 with shared KV", "deepseek v3", "nemotron 3"])
def test_an_fp8_pool_uses_the_checkpoints_scales(name, tmp_path):
    stock = save_random(tmp_path, *(FAMILIES | NATIVE)[name])
    owners = (".k_proj.weight", ".kv_b_proj.weight")
    modules = [key.rsplit(".", 2)[0] for key in load_file(tmp_path / "model.safetensors") if key.endswith(owners)]
    errors = []
    for scale in (0.05, 1e-5):  # The second leaves a range that is far too small.
        scales = {f"{module}.{it}_scale": torch.tensor(scale) for module in modules for it in "kv"}
        change(tmp_path, lambda weights, scales=scales: weights | scales)
        errors.append(error(stock, paged_logits(load(tmp_path), kv_dtype=FP8)))
    assert errors[0] < 0.3 and errors[1] > 3 * errors[0]


@pytest.mark.parametrize("name", ["gpt-oss", "gemma 4 moe", "qwen3-next", "deepseek v3", "nemotron 3", "llama 4"])
def test_a_family_can_be_quantised_as_it_loads(name, tmp_path):
    stock = save_family(tmp_path, name)
    assert 1e-4 < error(stock, paged_logits(load(tmp_path, quantization="int8"))) < 0.3
