"""The ways in which checkpoints' folders differ. transformers reads the same folder, and gives the expected logits."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from kvrelay.core.errors import UnsupportedModelError
from tests.workers.models.test_models import load, paged_logits
from tests.workers.models.tiny_models import EXPERTS, SIZES, save_random

EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 16}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    root = tmp_path_factory.mktemp("originals")
    for model_type, options in [("qwen3", {"head_dim": 16}), ("qwen2_moe", SHARED_EXPERT), ("mixtral", {})]:
        save_random(root / model_type, model_type, options | {"num_hidden_layers": 2})
    return root


@pytest.fixture(params=["qwen3", "qwen2_moe"], ids=["native", "generic"])
def folder(request, originals, tmp_path):
    return shutil.copytree(originals / request.param, tmp_path / "model")


def change(folder, weights=dict, **config):
    tensors = weights(load_file(folder / "model.safetensors"))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    settings = json.loads((folder / "config.json").read_text()) | config
    (folder / "config.json").write_text(json.dumps({key: it for key, it in settings.items() if it is not ...}))


def renamed(rename):
    return lambda weights: {rename(name): tensor for name, tensor in weights.items()}


def without(dropped, weights):
    return {name: tensor for name, tensor in weights.items() if name != dropped}


def assert_as_in_transformers(folder):
    stock, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not report["missing_keys"]
    *_, (tokens, logits) = paged_logits(load(folder))
    torch.testing.assert_close(logits, stock(torch.tensor([tokens])).logits[0, -1], atol=2e-4, rtol=1e-4)


NO_PREFIX = renamed(lambda name: name.removeprefix("model."))
CHANGES = {
    "no base-model prefix": {"weights": NO_PREFIX},
    "a second prefix": {"weights": renamed("model.{}".format)},
    "saved with no head": {
        "weights": lambda w: NO_PREFIX(without(HEAD, w)),
        "tie_word_embeddings": True,
        "architectures": ["Qwen3Model"],
    },
    "tied, with another head stored": {"tie_word_embeddings": True},
    "tied, with only the head stored": {"weights": lambda w: without(EMBEDDINGS, w), "tie_word_embeddings": True},
    "mixed types": {
        "weights": lambda w: {name: it.half() if "mlp" in name else it.bfloat16() for name, it in w.items()},
        "dtype": ...,
        "torch_dtype": "auto",
    },
    "left as training had it": {"use_cache": False, "attention_dropout": 0.1, "output_router_logits": True},
    "defaults left out": dict.fromkeys(["rope_parameters", "rms_norm_eps", "layer_types", "architectures"], ...),
    "YaRN past the stated length": {
        "rope_parameters": ...,
        "rope_theta": 300.0,
        "rope_scaling": YARN,
        "max_position_embeddings": 20,
    },
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_changed_folder_gives_transformers_logits(name, folder, caplog):
    change(folder, **CHANGES[name])
    assert_as_in_transformers(folder)
    assert not [record for record in caplog.records if record.name.startswith("kvrelay")]


def test_shards_count_only_while_there_is_no_whole_file(folder):
    old = {name: tensor * 0.5 for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "later").mkdir()
    save_file(old, folder.parent / "blob")
    (folder / "a.safetensors").symlink_to(folder.parent / "blob")
    save_file({HEAD: -old[HEAD]}, folder / "later/b.safetensors")
    weight_map = dict.fromkeys(old, "a.safetensors") | {HEAD: "later/b.safetensors"}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    assert_as_in_transformers(folder)
    (folder / "model.safetensors").rename(folder / "consolidated.safetensors")
    assert_as_in_transformers(folder)
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"transformers_weights": "a.safetensors"})
    )
    assert_as_in_transformers(folder)


@pytest.mark.parametrize("module", ["mlp", "block_sparse_moe"])
@pytest.mark.parametrize("stacked", [False, True])
def test_mixtrals_experts_load_under_either_name(module, stacked, originals, tmp_path):
    AutoModelForCausalLM.from_pretrained(originals / "mixtral").save_pretrained(
        tmp_path, save_original_format=not stacked
    )
    change(tmp_path, renamed(lambda name: name.replace("block_sparse_moe", "mlp").replace("mlp", module)))
    assert_as_in_transformers(tmp_path)


def test_mixtral_takes_yarn_with_no_head_dim(originals, tmp_path):
    change(shutil.copytree(originals / "mixtral", tmp_path, dirs_exist_ok=True), rope_scaling=YARN, head_dim=None)
    logits = next(paged_logits(load(tmp_path)))[1]
    change(tmp_path, head_dim=12)
    assert torch.equal(next(paged_logits(load(tmp_path)))[1], logits)


@pytest.mark.parametrize("original", [True, False], ids=["language_model.model", "model.language_model"])
def test_a_language_model_that_is_nested_beside_a_vision_tower(original, tmp_path):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=SIZES | {"head_dim": 16}, vision_config=vision)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path, save_original_format=original)
    assert_as_in_transformers(tmp_path)


def test_tensors_that_are_not_used_are_refused_unless_they_cannot_matter(folder):
    spare = ["model.layers.0.self_attn.rotary_emb.inv_freq", "mtp.fc.weight", "model.visual.merger.weight"]
    spare += ["model.layers.2.eh_proj.weight", "model.layers.0.self_attn.q_scale"]
    change(folder, lambda weights: weights | dict.fromkeys(spare, torch.ones(8)), num_nextn_predict_layers=1)
    assert_as_in_transformers(folder)
    change(folder, lambda weights: weights | dict.fromkeys(["v_head.weight", "model.layers.3.w"], torch.ones(2)))
    with pytest.raises(UnsupportedModelError, match=r"hold model\.layers\.3\.w, v_head\.weight, which its config"):
        load(folder)


def test_a_window_that_the_family_does_not_have_is_named(tmp_path, caplog):
    save_random(tmp_path, "llama", {"sliding_window": 9})
    assert_as_in_transformers(tmp_path)
    assert "sliding_window" in caplog.text


@pytest.mark.parametrize("prefix", ["_orig_mod.", "module.", "base_model.model."])
def test_names_that_transformers_would_leave_random_are_refused(prefix, folder):
    change(folder, renamed(lambda name: prefix + name))
    with pytest.raises(UnsupportedModelError, match=f"lack .* They have {prefix}"):
        load(folder)


def test_a_tensor_under_two_names_is_refused(tmp_path):
    save_random(tmp_path, "llama", {})
    change(tmp_path, lambda weights: weights | {"norm.weight": torch.ones(48)})
    with pytest.raises(UnsupportedModelError, match=r"as both model\.norm\.weight and norm\.weight"):
        load(tmp_path)
