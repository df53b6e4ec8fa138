"""Checkpoints that other libraries packed, against those libraries' own reading of them."""

import pytest
import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from kvrelay.core.errors import UnsupportedModelError
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.specs import KVScales
from kvrelay.workers.models.linear import Linear, pack_weights
from kvrelay.workers.models.weights import StoredWeights
from kvrelay.workers.tensors.packed import Packed
from kvrelay.workers.tensors.shard import ShardSlice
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

IN_ORDER = [name for name in FORMATS if name != "gptq-desc-act"]
DOWN = f"{MLP}.down_proj"


def assert_close(logits, expected):
    torch.testing.assert_close(logits, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", FORMATS)
def test_logits_are_those_of_the_dequantised_weights(name, tmp_path):
    fixture = Fixture(name)
    checkpoint, expected = fixture.write(tmp_path), fixture.logits[8:]
    assert_close(logits_of(checkpoint), expected)
    assert_close(logits_of(checkpoint, Kernels()), expected)
    assert (logits_of(checkpoint, dtype=torch.bfloat16) - expected).norm() < 0.05 * expected.norm()


@pytest.mark.parametrize("name", IN_ORDER)
def test_a_cut_anywhere_is_exact_and_holds_only_its_part(name, tmp_path):
    weights = Fixture(name).weights(tmp_path)
    whole = weights.matrix(DOWN, HIDDEN, INNER)
    for rows, columns in [
        ((0, 32), (32, 96)),
        ((3, 29), (0, 50)),
        ((25, 26), (24, 72)),
        ((9, 32), (7, 90)),
        ((0, 8), (81, 86)),
    ]:
        part = weights.matrix(DOWN, ShardSlice(*rows, HIDDEN), ShardSlice(*columns, INNER))
        assert torch.equal(values(part), values(whole)[slice(*rows), slice(*columns)])
        assert part.codes.shape[1] == -(-part.depth * whole.bits // 8)
        assert part.scales.shape[1] == -(-part.depth // part.group)
        assert all(it.is_contiguous() and it.untyped_storage().nbytes() == it.nbytes for it in part.tensors)


def as_experts(fixture, tensors):
    """Makes its MLP three experts, of which the second has its gate and up the other way round."""
    fixture.config |= {
        "model_type": "qwen3_moe", "num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": INNER,
    }  # fmt: skip
    moe = {name: it for name, it in tensors.items() if not name.startswith(MLP)}
    moe[f"{MLP}.gate.weight"] = torch.randn(3, HIDDEN, generator=torch.Generator().manual_seed(0))
    moe |= {f"{ATTENTION}.{it}_norm.weight": torch.ones(16) for it in "qk"}
    for expert, swaps in enumerate([{}, {"gate_proj": "up_proj", "up_proj": "gate_proj"}, {}]):
        for name in (it for it in tensors if it.startswith(MLP)):
            module, suffix = name.split(".")[-2:]
            moe[f"{MLP}.experts.{expert}.{swaps.get(module, module)}.{suffix}"] = tensors[name]
    return moe


@pytest.mark.parametrize("name", [name for name in IN_ORDER if name != "ct-mixed"])
def test_experts_give_the_logits_of_their_plain_copies(name, tmp_path):
    fixture = Fixture(name)
    weights = fixture.weights(tmp_path / "dense")
    plain = {key: it for key, it in fixture.tensors.items() if not key.startswith(MLP)}
    for module, shape in {"gate": (INNER, HIDDEN), "up": (INNER, HIDDEN), "down": (HIDDEN, INNER)}.items():
        plain[f"{MLP}.{module}_proj.weight"] = values(weights.matrix(f"{MLP}.{module}_proj", *shape))
    results = []
    for kind, tensors in {"plain": plain, "packed": fixture.tensors}.items():
        results.append(logits_of(write_checkpoint(tmp_path / kind, fixture.files, as_experts(fixture, tensors))))
    assert_close(*results)


@pytest.mark.parametrize(
    ("name", "transposed"),
    [
        *((name, False) for name in ("fp8-block", "ct-fp8-channel", "ct-mxfp4", "ct-nvfp4", "ct-int4-zeros")),
        *((name, True) for name in ("fp8-block", "ct-fp8-channel", "modelopt-fp8", "modelopt-nvfp4")),
    ],
)
def test_experts_that_are_stored_together_are_read_and_cut(name, transposed, tmp_path):
    fixture, modules = Fixture(name), [f"{MLP}.gate_proj", f"{MLP}.up_proj"]
    apart = fixture.weights(tmp_path / "apart")
    expected = torch.stack([values(apart.matrix(module, INNER, HIDDEN)) for module in modules])
    stem, stacked = f"{MLP}.experts.up_proj", {}
    for suffix in (key.rpartition(".")[2] for key in fixture.tensors if key.startswith(modules[0])):
        both = torch.stack([fixture.tensors[f"{module}.{suffix}"] for module in modules])
        ending = suffix.removeprefix("weight") if suffix == "weight" or "modelopt" not in name else f"_{suffix}"
        stacked[stem + ending] = both.mT if transposed and both.dim() == 3 else both
    weights = StoredWeights(write_checkpoint(tmp_path, fixture.files, stacked), CPU, torch.float32)
    assert weights.has(stem)
    part = weights.stacked(stem, 2, ShardSlice(5, 70, INNER), ShardSlice(8, 32, HIDDEN), transposed=transposed)
    assert isinstance(part, Packed) and torch.equal(values(part), expected[:, 5:70, 8:])


def test_gpt_oss_experts_are_read_as_transformers_reads_them(tmp_path):
    torch.manual_seed(0)
    blocks, scales = torch.randint(256, (2, 10, 3, 16)).byte(), torch.randint(118, 130, (2, 10, 3)).byte()
    files = {"config.json": {"quantization_config": {"quant_method": "mxfp4"}}}
    tensors = {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales}
    weights = StoredWeights(write_checkpoint(tmp_path, files, tensors), CPU, torch.float32)
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).mT
    part = weights.stacked("experts.down_proj", 2, ShardSlice(2, 9, 10), ShardSlice(48, 96, 96), transposed=True)
    assert torch.equal(values(part), expected[:, 2:9, 48:]) and not weights.unread


def test_mxfp8_under_its_own_method_and_modelopts_file_alone_are_read(tmp_path):
    own = Fixture("ct-mxfp8")
    own.config["quantization_config"] = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
    own.tensors = {name.replace("_scale", "_scale_inv"): it for name, it in own.tensors.items()}
    alone = Fixture("modelopt-mixed")
    del alone.config["quantization_config"]
    for name, fixture in {"own": own, "alone": alone}.items():
        assert_close(logits_of(fixture.write(tmp_path / name)), fixture.logits[8:])


def test_a_merged_layer_may_mix_every_format(tmp_path):
    parts = [Fixture(name).weights(tmp_path / name).matrix(DOWN, HIDDEN, INNER) for name in FORMATS]
    parts.insert(3, torch.randn(5, INNER))
    whole, x = torch.cat([values(part) for part in parts]), torch.randn(3, INNER)
    linear = Linear.merged(parts, bias := torch.randn(len(whole)))
    pack_weights([linear], Kernels())
    assert_close(linear(x), x @ whole.T + bias)
    assert len(linear.parts) < len(parts)


@pytest.mark.parametrize("name", ["ct-nvfp4", "gptq-desc-act"])
def test_a_packed_weight_serves_as_an_embedding(name, tmp_path):
    weight, ids = Fixture(name).weights(tmp_path).matrix(DOWN, HIDDEN, INNER), torch.tensor([7, 0, 7])
    assert torch.equal(Linear(weight).rows(ids, torch.empty(0)), values(weight)[ids])


def test_a_weight_that_is_wanted_plain_is_dequantised(tmp_path):
    weights, rows = Fixture("awq").weights(tmp_path), ShardSlice(8, 24, HIDDEN)
    assert torch.equal(weights.get(f"{DOWN}.weight", rows, INNER), values(weights.matrix(DOWN, rows, INNER)))


def test_the_scale_of_a_weight_that_fits_one_block_may_have_no_axes(tmp_path):
    fixture = Fixture("modelopt-fp8")
    fixture.config["quantization_config"]["quant_algo"] = "FP8_PB_WO"
    assert_close(logits_of(fixture.write(tmp_path)), fixture.logits[8:])


def test_the_tensors_decide_and_not_the_skip_list(tmp_path):
    fixture = Fixture("fp8-block")
    fixture.tensors[f"{DOWN}.weight"] = values(fixture.weights(tmp_path / "before").matrix(DOWN, HIDDEN, INNER))
    del fixture.tensors[f"{DOWN}.weight_scale_inv"]
    fixture.config["quantization_config"]["modules_to_not_convert"] = ["q_proj"]
    assert_close(logits_of(fixture.write(tmp_path)), fixture.logits[8:])


@pytest.mark.parametrize(
    ("name", "fp8_inputs"),
    [
        ("ct-fp8-channel", True),
        ("fp8-block", True),
        ("modelopt-fp8-block", False),
        ("ct-mxfp8", False),
        ("ct-int8", False),
    ],
)
def test_inputs_may_be_rounded_only_if_the_checkpoint_was_made_for_it(name, fp8_inputs, tmp_path):
    assert Fixture(name).weights(tmp_path).matrix(DOWN, HIDDEN, INNER).fp8_inputs == fp8_inputs


def test_kv_scales_are_read_in_each_spelling(tmp_path):
    fixture = Fixture("modelopt-fp8")
    key, value = (fixture.tensors[f"{ATTENTION}.{it}_proj.{it}_scale"].item() for it in "kv")
    fixture.tensors |= {
        "a.k_scale": torch.tensor([2.0]),
        "a.v_scale": torch.tensor(4.0),
        "b.kv_scale": torch.tensor(8.0),
    }
    fixture.tensors |= {"zero.k_scale": torch.tensor(0.0), "heads.v_scale": torch.ones(2, 1, 1)}
    weights = fixture.weights(tmp_path)
    assert [weights.kv_scales(it) for it in (ATTENTION, "a", "b", "c")] == [(key, value), (2, 4), (8, 8), KVScales()]
    for module, words in {"zero": "zero.k_scale is 0.0", "heads": r"heads.v_scale has the shape \(2, 1, 1\)"}.items():
        with pytest.raises(UnsupportedModelError, match=words):
            weights.kv_scales(module)


def test_a_gptq_zero_point_of_0_borrows_from_its_neighbour(tmp_path):
    fixture = Fixture("gptq-v2")
    fixture.tensors[f"{DOWN}.qzeros"] &= ~0xF0
    expected = values(fixture.weights(tmp_path / "v2").matrix(DOWN, HIDDEN, INNER))
    fixture.config["quantization_config"]["checkpoint_format"] = "gptq"
    fixture.tensors[f"{DOWN}.qzeros"] -= 0x11111111
    assert torch.equal(values(fixture.weights(tmp_path).matrix(DOWN, HIDDEN, INNER)), expected)


def test_a_gptq_bias_of_zeros_is_let_pass(tmp_path):
    fixture = Fixture("gptq-int4")
    fixture.tensors[f"{DOWN}.bias"] = torch.zeros(HIDDEN)
    assert_close(logits_of(fixture.write(tmp_path)), fixture.logits[8:])


@pytest.mark.parametrize(
    ("name", "tensor", "change", "words"),
    [
        ("fp8-block", "weight_scale_inv", None, "lack .*down_proj.weight_scale_inv"),
        ("fp8-block", "weight_scale_inv", torch.ones(2, 2), r"weight_scale_inv has the shape \(2, 2\).*\(2, 3\)"),
        ("ct-fp8-channel", "weight_scale", torch.ones(2, 3), r"weight_scale has the shape \(2, 3\)"),
        ("ct-fp8-channel", "weight", torch.ones(32, 96).to(torch.float8_e5m2), "down_proj.weight is quantised.*e5m2"),
        ("ct-fp8-channel", "weight", torch.ones(32, 96), "hold .*down_proj.weight_scale"),
        ("ct-nvfp4", "weight_global_scale", None, "lack .*down_proj.weight_global_scale"),
        ("ct-nvfp4", "weight_scale", torch.ones(32, 6), "weight_scale is float32, where float8_e4m3fn is expected"),
        ("modelopt-nvfp4", "weight_scale_2", None, "lack .*down_proj.weight_scale_2"),
        ("modelopt-nvfp4", "pre_quant_scale", torch.ones(96), "hold .*down_proj.pre_quant_scale"),
        ("ct-int4-zeros", "weight_zero_point", None, "lack .*down_proj.weight_zero_point"),
        ("ct-int8", "weight_zero_point", torch.ones(32, 1).char(), "hold .*down_proj.weight_zero_point"),
        ("ct-int4", "weight_packed", torch.ones(32, 24).int(), r"weight_packed has the shape \(32, 24\)"),
        ("awq", "qzeros", None, "lack .*down_proj.qzeros"),
        ("gptq-int4", "g_idx", torch.zeros(96).int(), "g_idx does not give each group 40 inputs"),
        ("gptq-int4", "bias", torch.ones(32), "hold .*down_proj.bias"),
    ],
)
def test_a_bad_tensor_is_named(name, tensor, change, words, tmp_path):
    fixture = Fixture(name)
    fixture.tensors = {
        key: it for key, it in (fixture.tensors | {f"{DOWN}.{tensor}": change}).items() if it is not None
    }
    with pytest.raises(UnsupportedModelError, match=words):
        logits_of(fixture.write(tmp_path))


def test_quantised_tensors_with_no_config_are_refused(tmp_path):
    fixture = Fixture("awq")
    del fixture.config["quantization_config"]
    with pytest.raises(UnsupportedModelError, match=r"q_proj\.qweight is quantised.*no quantization_config"):
        logits_of(fixture.write(tmp_path))


def test_reordered_inputs_are_cut_by_rows_only_and_never_an_experts(tmp_path):
    fixture = Fixture("gptq-desc-act")
    weights = fixture.weights(tmp_path / "dense")
    whole = values(weights.matrix(DOWN, HIDDEN, INNER))
    assert torch.equal(values(weights.matrix(DOWN, ShardSlice(3, 20, HIDDEN), INNER)), whole[3:20])
    with pytest.raises(UnsupportedModelError, match=r"down_proj\.g_idx reorders.*tensor-parallel"):
        weights.matrix(DOWN, HIDDEN, ShardSlice(0, 40, INNER))
    with pytest.raises(UnsupportedModelError, match="g_idx reorders an expert's inputs"):
        logits_of(write_checkpoint(tmp_path, fixture.files, as_experts(fixture, fixture.tensors)))
