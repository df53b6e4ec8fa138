"""Adapters that peft wrote, on every native family, format and number of ranks, against peft's own forward pass."""

import uuid
from dataclasses import fields
from functools import partial

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from kvrelay.core.checkpoints import adapter_config
from kvrelay.core.checkpoints.adapter import check_adapter, read_adapter
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.protocol import wire
from kvrelay.workers.kernels.cpu.kernels import CpuKernels
from tests.support.adapters import ATTENTION, peft_adapter, peft_logits, peft_model, pinned
from tests.support.vision_models import VISION_FAMILIES, save_vision_model
from tests.workers.adapters.scenes import NAMES, PROMPTS, RANK, SLOTS, Scene
from tests.workers.formats.packed_checkpoints import FORMATS, VOCAB, Fixture, logits_of, values
from tests.workers.models.test_models import NATIVE
from tests.workers.models.tiny_families import FAMILIES, VARIANTS
from tests.workers.models.tiny_models import save_random
from tests.workers.parallel.groups import serving

MODELS = FAMILIES | VARIANTS | {name: it for name, it in NATIVE.items() if "rope" not in name}


def scene_of(name, folder):
    return Scene(folder, save_random(folder, *MODELS[name]))


def check(adapter, folder):
    check_adapter(read_adapter(adapter, "it"), Checkpoint.from_folder(folder), ServeConfig(model="tiny"))


def assert_as_in_peft(name, folder, **options):
    stock = save_random(folder, *MODELS[name])
    check(adapter := peft_adapter(folder / "adapter", stock, **options), folder)
    expected = peft_logits(peft_model(stock, {"it": adapter}), "it", list(range(VOCAB)))[8:]
    ours = logits_of(Checkpoint.from_folder(folder), adapter=adapter, lora=(2, 8))
    torch.testing.assert_close(ours, expected, atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_tokens_are_pefts(name, tmp_path):
    scene = scene_of(name, tmp_path)
    scene.check_logits(scene.load())
    scene.check_logits(scene.load(kernels=CpuKernels()))
    scene.check_hand_offs()


@pytest.mark.parametrize(("dtype", "bound"), [(torch.float16, 0.03), (torch.bfloat16, 0.25)])
def test_half_precision_stays_close(dtype, bound, tmp_path):
    scene = scene_of("llama", tmp_path)
    for name, tokens, logits in scene.mixed_logits(scene.load(dtype), dtype):
        expected = peft_logits(scene.peft, name, tokens)[-1]
        assert (logits - expected).norm() < bound * expected.norm()


@pytest.mark.parametrize("name", VISION_FAMILIES)
def test_an_adapter_of_a_multimodal_models_language_model(name, tmp_path):
    scene = Scene(tmp_path, save_vision_model(tmp_path, name))
    scene.check_logits(scene.load())


@pytest.mark.parametrize("prefix", ["language_model.model", "model"], ids=["the older naming", "the text-only class"])
def test_it_may_name_the_language_model_otherwise(prefix, tmp_path):
    scene = Scene(tmp_path, save_vision_model(tmp_path, "gemma 3"))
    for name, folder in scene.folders.items():
        config, weights = folder / "adapter_config.json", folder / "adapter_model.safetensors"
        renamed = {key.replace("model.language_model", prefix): it.clone() for key, it in load_file(weights).items()}
        save_file(renamed, weights)
        text = config.read_text().replace("model.language_model", prefix)
        config.write_text(text.replace('"language_model.layers', '"layers'))  # peft shortens a long list's names.
        scene.adapters[name] = pinned(folder)
    scene.check_logits(scene.load())


@pytest.mark.parametrize("name", FORMATS)
def test_a_quantised_base_gives_the_logits_of_peft_on_its_unpacked_weights(name, tmp_path):
    fixture = Fixture(name)
    weights, checkpoint = fixture.weights(tmp_path), fixture.write(tmp_path)
    settings = {key: value for key, value in fixture.config.items() if key != "quantization_config"}
    stock = AutoModelForCausalLM.from_config(AutoConfig.for_model(**settings), dtype=torch.float32).eval()
    for key, tensor in stock.named_parameters():
        is_matrix = tensor.dim() == 2
        read = partial(weights.matrix, key.removesuffix(".weight")) if is_matrix else partial(weights.get, key)
        tensor.data.copy_(values(read(*tensor.shape)))
    adapter = peft_adapter(tmp_path / "adapter", stock, deviation=0.2)
    check(adapter, tmp_path)
    expected = peft_logits(peft_model(stock, {"it": adapter}), "it", list(range(VOCAB)))[8:]
    ours = logits_of(checkpoint, adapter=adapter, lora=(2, 8))
    assert (ours - expected).norm() < 1e-3 * (logits_of(checkpoint) - expected).norm()


def generate(group, via, adapters, count):
    """One request for each adapter, all at once."""
    replies, open_keys = {}, set()
    for adapter in adapters:
        request = wire.Request(name := uuid.uuid4().hex, PROMPTS[0], wire.SamplingParams(count), cache_salt=name)
        request.adapter, replies[name] = adapter, []
        open_keys.add(name)
        group.link.send(wire.encode(wire.Submit(request, via and wire.Peer("prefill", via.worker.loop.address))))
    while open_keys:
        for output in group.receive(wire.Outputs).outputs:
            assert output.error is None, output.error
            replies[output.key[0]] += [token.id for token in output.tokens]
            open_keys -= {output.key[0]} if output.finish else set()
    return list(replies.values())


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("llama with biases", 4),  # Two ranks share each KV head.
        *[(it, 2) for it in ("qwen3-next", "qwen3.5 moe", "deepseek v3", "nemotron 3 with latent experts")],
        *[(it, 2) for it in ("gemma 4 with shared KV", "minimax m2 with one KV head")],
    ],
)
def test_several_ranks_give_pefts_tokens(name, size, tmp_path):
    scene = scene_of(name, tmp_path)
    flags = {"max_loras": SLOTS, "max_lora_rank": RANK, "kv_blocks": 256, "transfer": "tcp"}
    with serving(tmp_path, 1, size, **flags) as (one, several):
        for decode, prefill in ((several, None), (one, several)):
            replies = generate(decode, prefill, [scene.adapters[it] for it in NAMES], 10)
            for adapter, reply in zip(NAMES, replies, strict=True):
                scene.assert_greedy(adapter, PROMPTS[0], reply, 10)


@pytest.mark.parametrize("name", MODELS)
def test_config_json_alone_shows_that_another_width_does_not_fit(name, tmp_path):
    model_type, options = MODELS[name]
    adapter = Scene(tmp_path / "other", save_random(tmp_path / "other", model_type, options | {"hidden_size": 64}))
    save_random(tmp_path, model_type, options)
    with pytest.raises(StartupError, match=r"and that of .* has"):
        check(adapter.folders["narrow"], tmp_path)


@pytest.mark.parametrize(
    ("name", "options", "words"),
    [
        ("llama", {"use_dora": True}, "use_dora"),
        ("llama", {"modules_to_save": ["norm"]}, "modules_to_save"),
        ("llama with biases", {"bias": "all"}, "has bias 'all'"),
        ("llama with biases", {"lora_bias": True}, "lora_bias"),
        ("llama", {"alora_invocation_tokens": [5, 6]}, "alora_invocation_tokens"),
        ("llama", {"layer_replication": [(0, 3), (2, 4)]}, "layer_replication"),
        ("llama", {"trainable_token_indices": [5]}, "trainable_token_indices"),
        ("llama", {"init_lora_weights": "pissa"}, "init_lora_weights 'pissa'"),
        ("mistral", {"target_modules": ["q_proj", "lm_head"]}, "the embeddings or the head"),
        ("mistral", {"target_modules": ["q_proj", "embed_tokens"]}, "the embeddings or the head"),
        ("qwen3 moe", {}, "target_parameters"),
        ("deepseek v3", {"target_modules": ["kv_b_proj"]}, "latent attention absorbs"),
        ("gemma 4 moe", {"target_modules": ["router.proj"]}, "a router"),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_what_peft_writes_and_is_not_computed_is_refused(name, options, words, tmp_path):
    adapter = peft_adapter(tmp_path / "adapter", save_random(tmp_path, *MODELS[name]), **options)
    with pytest.raises(StartupError, match=words):
        check(adapter, tmp_path)


@pytest.mark.parametrize(
    "options",
    [
        *[{"init_lora_weights": it} for it in ("gaussian", "orthogonal", "mica", "nora", False)],
        {"target_modules": "all-linear"},
        {"target_modules": None},
        {"layers_to_transform": [0, 2], "layers_pattern": "layers"},
        {"exclude_modules": r".*\.3\..*"},
    ],
    ids=str,
)
def test_options_that_leave_a_plain_adapter_give_pefts_logits(options, tmp_path):
    assert_as_in_peft("llama", tmp_path, **options)


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        *[(it, ATTENTION) for it in ("qwen3 moe", "mixtral", "gpt-oss", "nemotron 3", "gemma 4 with shared KV")],
        ("deepseek v3", ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]),
        ("qwen3.5", "all-linear"),
    ],
)
def test_the_usual_targets_pass_as_peft_converts_them_for_a_model_type(name, targets, tmp_path):
    assert_as_in_peft(name, tmp_path, target_modules=targets)


def test_a_trained_tower_is_refused(tmp_path):
    adapter = peft_adapter(tmp_path / "adapter", save_vision_model(tmp_path, "gemma 3"))
    with pytest.raises(StartupError, match="a vision or audio tower"):
        check(adapter, tmp_path)


def test_every_field_of_pefts_config_has_been_looked_at():
    known = {*adapter_config.AdapterConfig.model_fields, *adapter_config._REFUSED, *adapter_config._WITHOUT_EFFECT}
    assert {it.name for it in fields(peft.LoraConfig)} - known == {"peft_type", "init_lora_weights", "peft_version"}
