"""What config.json alone decides: refusals, where ranks are cut, and the formats of random weights."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from kvrelay.core.checkpoints import hub
from kvrelay.core.errors import UnsupportedModelError
from kvrelay.workers.models.refusals import check_supported
from kvrelay.workers.models.weights import RandomWeights
from kvrelay.workers.startup.interface import config_digest
from kvrelay.workers.tensors.packed import Packed
from kvrelay.workers.tensors.shard import Shard, ShardSlice
from tests.workers.formats.packed_checkpoints import (
    ATTENTION,
    CPU,
    FORMATS,
    HIDDEN,
    INNER,
    MLP,
    Fixture,
    logits_of,
    values,
    write_checkpoint,
)  # fmt: skip

SHAPES = {f"{ATTENTION}.{it}_proj": (HIDDEN, HIDDEN) for it in "qkvo"} | {
    f"{MLP}.gate_proj": (INNER, HIDDEN), f"{MLP}.up_proj": (INNER, HIDDEN), f"{MLP}.down_proj": (HIDDEN, INNER),
    "model.embed_tokens": (12, HIDDEN),
}  # fmt: skip
FP8_BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def declaring(settings, folder, model_type="llama"):
    return write_checkpoint(folder, {"config.json": {"model_type": model_type, "quantization_config": settings}})


def compressed(weights, **more):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **more}


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"quant_method": "bitsandbytes"}, r"quantised \(bitsandbytes\), and the methods that load are fp8"),
        ({"bits": 4, "group_size": 64}, r"\(unnamed\)"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt e5m2"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, r"weight_block_size \[128\]"),
        ({"quant_method": "fp8", "ignored_layers": 3}, "quantization_config is not valid"),
        ({"quant_method": "gptq", "bits": 3}, "bits 3"),
        ({"quant_method": "gptq", "bits": 4, "group_size": 0}, "group_size 0"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {"+:.*mlp": {"bits": 2}}}, "bits 2"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "version GEMV"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "quant_algo W4A16_AWQ"),
        ({"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4"}}, "kv_cache_quant_algo NVFP4"),
        (compressed({"num_bits": 6}), "num_bits 6"),
        (compressed({"type": "codebook"}), "type codebook"),
        (compressed({"type": "float", "symmetric": False}), "symmetric False"),
        (compressed({"num_bits": 4}, format="marlin-24"), "format marlin-24"),
        (compressed({"num_bits": 4}, transform_config={"config_groups": {"u": {}}}), "transform_config"),
        (compressed({"num_bits": 4}, sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed({"num_bits": 4}, kv_cache_scheme={"type": "float", "strategy": "attn_head"}), "each attn_head"),
        (compressed({"num_bits": 4}, ignore=["re:("]), "quantization_config is not valid"),
    ],
)
def test_what_cannot_be_computed_exactly_is_refused_by_name(settings, words, tmp_path):
    with pytest.raises(UnsupportedModelError, match=f"{words}.*--engine vllm"):
        check_supported(declaring(settings, tmp_path))


def test_the_flag_must_agree_with_a_quantised_checkpoint(tmp_path):
    fixture = Fixture("fp8-block")
    checkpoint = fixture.write(tmp_path)
    assert torch.equal(logits_of(checkpoint, quantization="fp8"), logits_of(checkpoint))
    with pytest.raises(UnsupportedModelError, match=r"already fp8 \(fp8\). Leave out --quantization int8\.$"):
        check_supported(checkpoint, quantization="int8")


@pytest.mark.parametrize(("settings", "flag"), [(FP8_BLOCKS, None), (None, "int8")])
def test_a_model_that_runs_through_transformers_takes_only_plain_weights(settings, flag, tmp_path):
    with pytest.raises(UnsupportedModelError, match="takes only plain weights"):
        check_supported(declaring(settings, tmp_path, "gpt2"), quantization=flag)


def test_modelopts_file_is_pinned_and_workers_compare_it(tmp_path):
    checkpoint = declaring(None, tmp_path)
    before = config_digest(checkpoint)
    write_checkpoint(tmp_path, {"hf_quant_config.json": {"quantization": {"quant_algo": "FP8"}}})
    assert config_digest(checkpoint) != before and "hf_quant_config.json" in hub.model_files(checkpoint)


@pytest.mark.parametrize(
    ("settings", "width", "lengths"),
    [
        (None, 100, [33, 33, 34]),
        (FP8_BLOCKS, 2048, [1024] * 2),
        (FP8_BLOCKS, 1536, [192] * 8),  # Whole blocks would give half of the ranks twice as much as the rest.
        (FP8_BLOCKS, 2000, [1024, 976]),
        ({"quant_method": "mxfp4"}, 2880, [704, 736, 704, 736]),
        (FP8_BLOCKS, 3, [1, 1, 1]),
    ],
)
def test_ranks_are_cut_at_the_edges_of_groups_unless_that_is_too_uneven(settings, width, lengths, tmp_path):
    weights = RandomWeights(declaring(settings, tmp_path), CPU, torch.float32)
    parts = [weights.cut(width, Shard(rank, len(lengths))) for rank in range(len(lengths))]
    assert [part.length for part in parts] == lengths
    assert [part.start for part in parts[1:]] == [part.stop for part in parts[:-1]]


def layout(weight):
    if not isinstance(weight, Packed):
        return weight.shape
    return weight.element, weight.group, weight.fp8_inputs, [part.shape for part in weight.tensors]


@pytest.mark.parametrize("name", FORMATS)
def test_random_weights_have_the_checkpoints_layout_and_sane_values_on_any_rank(name, tmp_path):
    checkpoint = (fixture := Fixture(name)).write(tmp_path)
    stored, random = fixture.weights(tmp_path), RandomWeights(checkpoint, CPU, torch.float32)
    meta = RandomWeights(checkpoint, torch.device("meta"), torch.float32)
    for module, (outputs, inputs) in SHAPES.items():
        whole, cut = random.matrix(module, outputs, inputs), (ShardSlice(3, 11, outputs), ShardSlice(8, 30, inputs))
        assert layout(whole) == layout(stored.matrix(module, outputs, inputs))
        assert 0.015 < values(whole).std() < 0.026 and values(whole).mean().abs() < 0.003
        assert torch.equal(values(part := random.matrix(module, *cut)), values(whole)[3:11, 8:30])
        assert layout(meta.matrix(module, *cut)) == layout(part)


@pytest.mark.parametrize(
    ("settings", "packed", "plain"),
    [
        (FP8_BLOCKS | {"modules_to_not_convert": ["gate", "model.layers.1"]}, "layers.10.gate_proj", "layers.1.q_proj"),
        (FP8_BLOCKS, "layers.0.q_proj", "lm_head"),
        ({"quant_method": "mxfp4"}, "layers.0.mlp.experts.down_proj", "layers.0.self_attn.q_proj"),
        (compressed({"num_bits": 4}, ignore=["re:model.language_model.*attn"]), "lm_head", "layers.0.self_attn.q_proj"),
        (
            {"quant_algo": "FP8", "ignore": ["model.layers.*.self_attn"]},
            "layers.0.up_proj",
            "layers.0.self_attn.q_proj",
        ),
        (
            {"quant_method": "gptq", "bits": 4, "dynamic": {"-:.*attn.*": {}}},
            "layers.0.up_proj",
            "layers.0.attn.q_proj",
        ),
    ],
)
def test_random_weights_follow_the_skip_lists(settings, packed, plain, tmp_path):
    weights = RandomWeights(declaring(settings, tmp_path), CPU, torch.float32)
    assert [isinstance(weights.matrix(f"model.{it}", 4, 32), Packed) for it in (packed, plain)] == [True, False]


def test_random_experts_of_real_size_need_no_data_on_a_fake_card(tmp_path):
    checkpoint = declaring(FP8_BLOCKS, tmp_path)
    with FakeTensorMode():
        weights = RandomWeights(checkpoint, torch.device("cuda"), torch.bfloat16)
        experts = weights.stacked("experts.down_proj", 256, 7168, weights.cut(2048, Shard(1, 8)))
    assert experts.device.type == "cuda" and experts.nbytes == 256 * 7168 * (256 + 2 * 4)
