"""Which checkpoints get an encoder, and which pictures it refuses."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.core.checkpoints import hub
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.images.files import ImageFileError
from kvrelay.core.protocol import wire
from kvrelay.workers.kernels.cpu.compiled import fastest_cpu_kernels
from kvrelay.workers.models.formats.files import TensorFiles
from kvrelay.workers.vision.encoder import encoder_bytes, load_encoder
from tests.support.vision_models import picture, save_vision_model
from tests.workers.models.test_models import CPU, load, paged_logits

FILE = picture(50, 30)
WEIGHT = "model.visual.blocks.1.attn.qkv.weight"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(name):
        save_vision_model(folder := tmp_path_factory.mktemp("vision"), name)
        return folder

    return save


@pytest.fixture
def qwen(saved, tmp_path):
    return shutil.copytree(saved("qwen3-vl"), tmp_path / "model")


def encoder_of(folder, **flags):
    return load_encoder(Checkpoint.from_folder(folder), ServeConfig(model="tiny", **flags), CPU, torch.float32)


def encode(encoder, *between_layers, **changes):
    _, grid, count = encoder.layout.expand(50, 30)
    image = wire.Image(b"", **{"start": 3, "end": 3 + count, "grid": grid, "data": FILE} | changes)
    return encoder.encode(image, *between_layers)


def edit_json(file, *path, **changes):
    level = whole = json.loads(file.read_text())
    for key in path:
        level = level[key]
    level.update(changes)
    file.write_text(json.dumps(whole))


def edit_weights(folder, edit):
    save_file(edit(load_file(folder / "model.safetensors")), folder / "edited")
    (folder / "edited").rename(folder / "model.safetensors")


def without(prefix):
    return lambda tensors: {name: it for name, it in tensors.items() if not name.startswith(prefix)}


def renamed(suffix):
    return lambda tensors: {name.replace(WEIGHT, WEIGHT.replace("weight", suffix)): it for name, it in tensors.items()}


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (without("model.visual."), "Its weights lack the vision tower's visual."),
        (without(WEIGHT), "Its weights lack the vision tower's visual.blocks.1.attn.qkv.weight."),
        (lambda it: it | {WEIGHT: it[WEIGHT].to(torch.float8_e4m3fn)}, f"Its vision tower is quantised ({WEIGHT})"),
        (renamed("qweight"), "Its vision tower is quantised"),
        (renamed("weight_packed"), "Its vision tower is quantised"),
        (lambda it: it | {WEIGHT: it[WEIGHT][1:]}, f"{WEIGHT} has the shape (95, 32)"),
        (lambda it: it | {"model.visual.gate": torch.ones(1)}, "Its vision tower has model.visual.gate, which"),
    ],
)
def test_a_tower_that_is_not_whole_and_plain_leaves_a_text_model(edit, reason, qwen):
    edit_weights(qwen, edit)
    assert encoder_of(qwen).startswith(reason)
    assert next(paged_logits(load(qwen)))[1].std() > 0


@pytest.mark.parametrize(
    ("place", "changes", "reason"),
    [
        (["config.json", "text_config"], {"hidden_act": "gelu"}, "hidden_act 'gelu', so it runs through transformers'"),
        (["config.json", "text_config", "rope_parameters"], {"mrope_section": [4, 4]}, "It has mrope_section [4, 4]"),
        (["config.json", "vision_config"], {"hidden_act": "unheard of"}, "cannot use its vision_config"),
        (["config.json", "vision_config"], {"depth": "two"}, "cannot use its config.json"),
        (["config.json", "vision_config"], {"out_hidden_size": 64}, "out_hidden_size is 64"),
        (["config.json"], {"image_token_id": 320}, "outside its vocabulary"),
        (["preprocessor_config.json"], {"patch_size": 8}, "differ on patch_size: 8 and 4."),
    ],
)
def test_settings_that_cannot_work_give_a_reason(place, changes, reason, qwen):
    edit_json(qwen / place[0], *place[1:], **changes)
    assert reason in encoder_of(qwen)
    assert encoder_bytes(Checkpoint.from_folder(qwen), ServeConfig(model="tiny"), torch.float32) == 0


def test_the_flag_or_a_missing_processor_gives_a_reason(qwen):
    assert "--limit-mm-per-prompt image=0" in encoder_of(qwen, limit_mm_per_prompt={"image": 0})
    assert "preprocessor_config.json" in hub.small_files(qwen, with_code=False, is_from_hub=True)
    (qwen / "preprocessor_config.json").unlink()
    assert "no preprocessor_config.json" in encoder_of(qwen)


def test_tiles_of_another_size_than_the_prompts_give_a_reason(saved, tmp_path):
    folder = shutil.copytree(saved("idefics3"), tmp_path / "model")
    edit_json(folder / "processor_config.json", image_seq_len=9)
    assert "differ on a tile's tokens: 9 and 4." in encoder_of(folder)


def test_only_the_towers_tensors_are_read_and_they_stay_plain_beside_a_quantised_model(qwen, monkeypatch):
    expected, read, peek = encode(encoder_of(qwen)), set(), TensorFiles.peek
    monkeypatch.setattr(TensorFiles, "peek", lambda files, name: read.add(name) or peek(files, name))
    assert torch.equal(encode(encoder_of(qwen, quantization="int8")), expected)
    edit_json(qwen / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert torch.equal(encode(encoder_of(qwen)), expected)
    assert read and all(name.startswith("model.visual.") for name in read)


@pytest.mark.parametrize("name", ["idefics3", "gemma 3", "gemma 4", "qwen3-vl"])
def test_the_size_is_known_without_the_weights_and_dummy_ones_are_the_same_everywhere(name, saved, tmp_path):
    folder = shutil.copytree(saved(name), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))
    tensors = load_file(saved(name) / "model.safetensors")
    stored = sum(it.nbytes for key, it in tensors.items() if not any(w in key for w in ("language", "text", "lm_head")))
    checkpoint = Checkpoint.from_folder(folder)
    assert 0.99 < encoder_bytes(checkpoint, ServeConfig(model="tiny"), torch.float32) / stored <= 1
    first, second = map(encode, encoders := [encoder_of(folder, load_format="dummy") for _ in range(2)])
    assert torch.equal(first, second) and first.std() > 0 and first.shape[1] == encoders[0].width


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": FILE[:200]}, "damaged or cut short"),
        ({"end": 28}, "The image takes 24 tokens in 4 rows and 6 columns, and the prompt has 25 tokens"),
        ({"grid": (6, 4)}, "the prompt has 24 tokens in 6 rows and 4 columns"),
    ],
)
def test_a_picture_that_is_not_the_prompts_is_refused(changes, message, saved):
    with pytest.raises(ImageFileError, match=message):
        encode(encoder_of(saved("qwen3-vl")), **changes)


def test_embeddings_that_are_not_finite_are_refused(qwen):
    edit_weights(qwen, lambda it: it | {WEIGHT: it[WEIGHT] * 1e30})
    with pytest.raises(ImageFileError, match="not finite in float32"):
        encode(encoder_of(qwen))


@pytest.mark.parametrize("name", ["idefics3", "qwen3-vl"])
def test_text_keeps_the_kernels_one_call_for_the_layers(name, saved, monkeypatch):
    kernels, calls = fastest_cpu_kernels(torch.float32), []
    own_layers = kernels.own_layers

    def counted(*arguments):
        if (layers := own_layers(*arguments)) is None:
            pytest.skip("the compiled kernels are absent")
        return lambda *inputs: calls.append(name) or layers(*inputs)

    monkeypatch.setattr(kernels, "own_layers", counted)
    next(paged_logits(load(saved(name), kernels=kernels)))
    assert calls


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma 3"])
def test_a_tower_can_be_stopped_between_its_layers(name, saved):
    encoder, calls = encoder_of(saved(name)), []
    encode(encoder, lambda: calls.append(None))
    assert len(calls) >= 2
    with pytest.raises(ZeroDivisionError):
        encode(encoder, lambda: 1 / 0)
