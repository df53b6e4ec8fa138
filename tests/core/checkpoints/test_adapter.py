"""Adapters' files as people have them: what is read, what the digest covers, and what is refused before any worker."""

import json
import shutil

import numpy as np
import pytest

from kvrelay.core.checkpoints.adapter import check_adapter, read_adapter
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from tests.support.adapters import ATTENTION, MLP, quick_adapter

LLAMA = {
    "model_type": "llama", "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2,
}  # fmt: skip
CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
QUERIES = "base_model.model.model.layers.0.self_attn.q_proj"
TOWER = "model.vision_tower.encoder.layers.0.self_attn.q_proj"


def factors(module, outputs=16, inputs=16, b=1.0):
    shapes = {"A": np.ones((8, inputs), np.float32), "B": np.full((outputs, 8), b, np.float32)}
    return {f"base_model.model.{module}.lora_{name}.weight": it for name, it in shapes.items()}


def check(folder, base=LLAMA, **flags):
    checkpoint = Checkpoint("the-base", folder, "", base, None)
    check_adapter(files := read_adapter(folder, "sql"), checkpoint, ServeConfig(model="the-base", **flags))
    return files


def refusal(folder, *arguments, **flags):
    with pytest.raises(StartupError, match=r"^Cannot serve the adapter sql: ") as caught:
        check(folder, *arguments, **flags)
    return str(caught.value)


def test_a_config_of_an_early_peft_with_a_bom_is_read(tmp_path):
    old = {"enable_lora": None, "merge_weights": False, "fan_in_fan_out": False, "modules_to_save": None}
    file = quick_adapter(tmp_path, LLAMA, rank=4, lora_dropout=0.05, loftq_config={}, **old) / CONFIG
    file.write_text(file.read_text(), encoding="utf-8-sig")
    files = check(tmp_path)
    assert (files.rank, len(files.modules), {it.scale for it in files.modules.values()}) == (4, 4, {2})


@pytest.mark.parametrize("prefix", ["model", "model.language_model", "language_model.model", "model.text_model"])
def test_each_name_for_the_language_model_is_understood(prefix, tmp_path):
    tensors = factors(f"{prefix}.layers.1.mlp.up_proj", outputs=24)
    quick_adapter(tmp_path, targets=(), tensors=tensors)
    assert list(check(tmp_path, {"model_type": "gemma3", "text_config": LLAMA}).modules) == ["layers.1.mlp.up_proj"]


def test_the_first_pattern_that_matches_whole_parts_of_a_name_wins(tmp_path):
    alphas = {"proj": 1, "^layers.0.self_attn.q_proj": 2, r"1\.self_attn\.[qk]_proj": 3, "q_proj": 4}
    modules = check(quick_adapter(tmp_path, LLAMA, rank=4, alpha_pattern=alphas, use_rslora=True)).modules
    scales = [modules[f"layers.{layer}.self_attn.{it}_proj"].scale for layer in (0, 1) for it in "qv"]
    assert scales == [4 / 2, 8 / 2, 3 / 2, 8 / 2]


def test_the_digest_covers_the_weights_and_the_scales_and_nothing_else(tmp_path):
    def digest(name, **changes):
        return read_adapter(quick_adapter(tmp_path / name, LLAMA, **changes), name).digest()

    same = {"base_model_name_or_path": "elsewhere", "lora_dropout": 0.1, "target_modules": ["v_proj", "q_proj"]}
    assert digest("one") == digest("other", **same)
    changes = [{}, {"seed": 1}, {"lora_alpha": 3}, {"use_rslora": True}, {"alpha_pattern": {"v_proj": 3}}]
    assert len({digest("one", **it) for it in changes}) == len(changes)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *[(it, True) for it in ("use_dora", "lora_bias", "use_qalora", "a_later_invention")],
        *[("init_lora_weights", it) for it in ("pissa_niter_4", "OLoRA", "loftq", "corda", "lora_ga")],
        *[(it, [1]) for it in ("alora_invocation_tokens", "layer_replication", "trainable_token_indices")],
        ("modules_to_save", ["lm_head"]),
        ("target_parameters", ["mlp.experts.down_proj"]),
        ("bias", "lora_only"),
        ("peft_type", "ADALORA"),
        ("peft_type", None),
        ("r", 0),
        ("lora_alpha", float("nan")),
        ("rank_pattern", {"q_proj(": 4}),
        ("alpha_pattern", ["q_proj"]),
        ("target_modules", "*"),
    ],
)
def test_a_setting_that_is_not_honoured_is_refused_by_name(field, value, tmp_path):
    assert field in refusal(quick_adapter(tmp_path, LLAMA, **{field: value}))


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        ({f"{QUERIES}.lora_B.weight": None}, "lack model.layers.0.self_attn.q_proj.lora_B.weight"),
        ({f"{QUERIES}.lora_A.weight": np.ones((4, 16), np.float32)}, "gives that the rank 8"),
        ({f"{QUERIES}.lora_A.weight": np.ones((8, 16, 3), np.float32)}, "not a linear layer's"),
        ({f"{QUERIES}.lora_A.weight": np.ones((8, 16), np.int8)}, "is I8"),
        ({f"{QUERIES}.lora_magnitude_vector": np.ones(16, np.float32)}, "lora_magnitude_vector is no LoRA matrix"),
        ({"base_model.model.lm_head.base_layer.weight": np.ones((9, 16), np.float32)}, "the embeddings or the head"),
        (factors("lm_head"), "LoRA on the embeddings or the head"),
        (factors(TOWER), "LoRA on a vision or audio tower"),
        (factors("model.layers.0.mlp.experts.3.up_proj"), "LoRA on routed experts"),
        (factors("model.layers.0.mlp.gate"), "LoRA on a router"),
        (factors("model.layers.0.self_attn.kv_b_proj"), "latent attention absorbs"),
        (factors("model.layers.0.self_attn.qkv_proj"), "the-base has no such linear layer"),
        (factors("model.language_model.layers.0.self_attn.q_proj"), "one layer as both"),
    ],
)
def test_a_tensor_that_would_go_unused_is_refused(tensors, words, tmp_path):
    assert words in refusal(quick_adapter(tmp_path, LLAMA, tensors=tensors, target_modules=None))


def test_weights_that_the_config_does_not_target_are_refused(tmp_path):
    for settings in ({"target_modules": ["q_proj"]}, {"exclude_modules": ".*v_proj"}, {"layers_to_transform": 0}):
        assert "does not target" in refusal(quick_adapter(tmp_path, LLAMA, **settings))


def test_a_tower_that_training_on_text_left_at_zero_is_let_pass(tmp_path):
    assert len(check(quick_adapter(tmp_path, LLAMA, tensors=factors(TOWER, b=0))).modules) == 4


def test_keys_of_a_layer_that_shares_kv_are_let_pass_only_if_untrained(tmp_path):
    gemma, keys = LLAMA | {"num_kv_shared_layers": 1}, "model.layers.1.self_attn.k_proj"
    options = {"targets": ["q_proj"], "target_modules": None}
    check(quick_adapter(tmp_path, LLAMA, tensors=factors(keys, b=0), **options), gemma)
    assert "no such linear layer" in refusal(quick_adapter(tmp_path, LLAMA, tensors=factors(keys), **options), gemma)


@pytest.mark.parametrize(
    ("changes", "words", "is_wrong_for_vllm"),
    [
        ({"hidden_size": 32}, "and that of the-base has", True),
        ({"intermediate_size": 40}, "has 40 inputs, and that of the-base has 24", False),
        ({"num_key_value_heads": 4}, "k_proj has 16 outputs, and that of the-base has 8", False),
        ({"num_hidden_layers": 3}, "the-base has only 2 layers", True),
        ({"num_hidden_layers": 1}, "its weights end before that layer", False),
    ],
)
def test_an_adapter_of_another_base_model_is_refused(changes, words, is_wrong_for_vllm, tmp_path):
    quick_adapter(tmp_path, LLAMA | changes, targets=ATTENTION + MLP, base_model_name_or_path="other/model")
    assert words in (message := refusal(tmp_path)) and message.endswith("other/model.")
    (refusal if is_wrong_for_vllm else check)(tmp_path, engine="vllm")
    check(tmp_path, {}, engine="sim")


def test_an_adapter_for_the_first_layers_is_not_taken_for_a_shallower_models(tmp_path):
    for settings in ({"layers_to_transform": [0]}, {"target_modules": r".*\.0\..*"}):
        assert len(check(quick_adapter(tmp_path, LLAMA | {"num_hidden_layers": 1}, **settings)).modules) == 2


def test_an_unknown_field_may_be_removed_and_a_writers_notes_pass(tmp_path):
    assert "If it has no effect, remove it." in refusal(quick_adapter(tmp_path, LLAMA, trained_by="me"))
    assert check(quick_adapter(tmp_path, LLAMA, rank=17, transformers_version="5.0", torch_dtype="float16")).rank == 17


def header(entries):
    return len(text := json.dumps(entries).encode()).to_bytes(8, "little") + text + bytes(64)


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        (WEIGHTS, lambda old: old[:-1], "is cut short"),
        (WEIGHTS, lambda old: b"", "is cut short"),
        (WEIGHTS, lambda old: b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (WEIGHTS, lambda old: b"PK\x03\x04" + old, "is not a safetensors file"),
        (WEIGHTS, lambda old: old[:9] + b"\xff" + old[10:], "broken header"),
        (WEIGHTS, lambda old: header({"a": {"dtype": "F32", "shape": [2], "data_offsets": [0, 4]}}), "broken header"),
        (WEIGHTS, lambda old: header({}), "no LoRA weights"),
        (CONFIG, lambda old: old[:-1], "Cannot read"),
        (CONFIG, lambda old: b"[]", "JSON object"),
    ],
)
def test_a_broken_file_is_refused(file, change, words, tmp_path):
    file = quick_adapter(tmp_path, LLAMA) / file
    file.write_bytes(change(file.read_bytes()))
    assert words in refusal(tmp_path)


def test_a_pickle_and_a_trainers_folder_get_advice(tmp_path):
    inner = quick_adapter(tmp_path / "checkpoint-500", LLAMA)
    assert f"There is one in {inner}." in refusal(tmp_path)
    shutil.move(inner / WEIGHTS, inner / "adapter_model.bin")
    assert "a pickle" in refusal(inner)
