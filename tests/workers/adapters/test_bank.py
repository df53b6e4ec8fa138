"""Filling slots: what a load writes, what it leaves alone, and what it refuses."""

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.workers.models.adapters.linear import AdaptedLinear
from kvrelay.workers.models.adapters.refusals import check_takes_adapters
from kvrelay.workers.models.loader import ModelLoader
from tests.support.adapters import ATTENTION, MLP, pinned, quick_adapter
from tests.workers.formats.packed_checkpoints import write_checkpoint
from tests.workers.models.test_models import load
from tests.workers.models.tiny_models import SIZES

LLAMA = SIZES | {"model_type": "llama", "num_hidden_layers": 2}
QUERIES = "base_model.model.model.layers.1.self_attn.q_proj"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llama"), {"config.json": LLAMA})


def bank_of(checkpoint, dtype=torch.float32):
    return load(checkpoint.path, dtype, dummy=True, lora=(3, 8)).adapters


def fill(bank, slot, folder):
    bank.load(slot, folder, pinned(folder))


def tensors_of(bank):
    return [tensor for lora, _ in bank.layers for tensor in (lora.a, lora.b, lora.ranks)]


def content(bank, slot):
    return torch.cat([tensor[slot].flatten().float() for tensor in tensors_of(bank)])


def test_a_load_replaces_all_of_its_slot_in_place_and_nothing_else(checkpoint, tmp_path):
    large = quick_adapter(tmp_path / "large", LLAMA, rank=8, targets=ATTENTION + MLP)
    small = quick_adapter(tmp_path / "small", LLAMA, rank=2, targets=["v_proj"])
    bank = bank_of(checkpoint)
    addresses = [tensor.data_ptr() for tensor in tensors_of(bank)]
    for slot, folder in enumerate((large, large, small)):
        fill(bank, slot, folder)
    before = content(bank, 0)
    fill(bank, 1, small)
    assert torch.equal(content(bank, 1), content(bank, 2)) and torch.equal(content(bank, 0), before)
    assert [int(lora.ranks[1]) for lora, _ in bank.layers] == [2, 0, 0, 0] * 2
    assert [tensor.data_ptr() for tensor in tensors_of(bank)] == addresses


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float16, torch.float64])
def test_each_stored_dtype_gives_the_same_values(checkpoint, stored, tmp_path):
    bank = bank_of(checkpoint)
    for slot, dtype in enumerate((stored, torch.float32)):
        file = quick_adapter(tmp_path / str(slot), LLAMA) / "adapter_model.safetensors"
        save_file({name: it.to(stored).to(dtype).clone() for name, it in load_file(file).items()}, file)
        fill(bank, slot, file.parent)
    assert content(bank, 0).any() and torch.equal(content(bank, 0), content(bank, 1))


def test_the_slots_count_as_weights_and_a_model_without_any_has_plain_layers(checkpoint):
    plain, with_slots = (ModelLoader(checkpoint, lora=it).weight_bytes(torch.float32) for it in ((0, 0), (3, 8)))
    assert with_slots - plain == sum(lora.a.nbytes + lora.b.nbytes for lora, _ in bank_of(checkpoint).layers)
    model = load(checkpoint.path, dummy=True)
    assert model.adapters is None and not any(isinstance(it.qkv, AdaptedLinear) for it in model._mixers.values())


@pytest.mark.parametrize("change", [{"seed": 1}, {"lora_alpha": 1}], ids=["weights", "config"])
def test_files_that_changed_after_they_were_named_are_refused(checkpoint, change, tmp_path):
    adapter = pinned(quick_adapter(tmp_path, LLAMA), "sql")
    with pytest.raises(StartupError, match=r"adapter sql: the files in .* have changed"):
        bank_of(checkpoint).load(0, quick_adapter(tmp_path, LLAMA, **change), adapter)


def test_files_that_are_gone_are_refused(checkpoint, tmp_path):
    adapter = pinned(quick_adapter(tmp_path, LLAMA))
    with pytest.raises(StartupError, match="cannot be read"):
        bank_of(checkpoint).load(0, tmp_path / "gone", adapter)


@pytest.mark.parametrize(("value", "dtype"), [(np.nan, "float32"), (-np.inf, "bfloat16"), (4e4, "float16")])
def test_values_that_are_not_finite_once_scaled_are_refused(checkpoint, value, dtype, tmp_path):
    (b := np.zeros((48, 8), np.float32))[40, 3] = value
    bank = bank_of(checkpoint, getattr(torch, dtype))
    with pytest.raises(StartupError, match=rf"layers.1.self_attn.q_proj has values that are not finite in {dtype}"):
        fill(bank, 0, quick_adapter(tmp_path, LLAMA, tensors={f"{QUERIES}.lora_B.weight": b}))
    assert content(bank, 0).isfinite().all()


@pytest.mark.parametrize(
    ("changes", "rank", "words"),
    [
        ({"num_key_value_heads": 4}, 8, "v_proj has 48 outputs, and that of .* has 24"),
        ({"num_hidden_layers": 3}, 8, "layers.2.self_attn.q_proj, and .* has no such linear layer"),
        ({}, 9, "Give --max-lora-rank 9"),
    ],
)
def test_the_worker_compares_an_adapter_with_the_layers_that_it_built(checkpoint, changes, rank, words, tmp_path):
    with pytest.raises(StartupError, match=words):
        fill(bank_of(checkpoint), 0, quick_adapter(tmp_path, LLAMA | changes, rank=rank))


def test_an_untrained_layer_needs_no_place(checkpoint, tmp_path):
    spare = {f"{QUERIES}_spare.lora_{name}.weight": np.zeros((8, 8), np.float32) for name in "AB"}
    fill(bank := bank_of(checkpoint), 0, quick_adapter(tmp_path, LLAMA, tensors=spare, target_modules=None))
    fill(bank, 1, quick_adapter(tmp_path, LLAMA))
    assert torch.equal(content(bank, 0), content(bank, 1))


def test_a_model_on_the_generic_path_refuses_slots(tmp_path):
    write_checkpoint(tmp_path, {"config.json": LLAMA | {"hidden_act": "gelu"}})
    checkpoint, words = Checkpoint.from_folder(tmp_path), "hidden_act 'gelu'.* takes no adapters"
    with pytest.raises(StartupError, match=words):
        ModelLoader(checkpoint, lora=(1, 8))
    with pytest.raises(StartupError, match=words):
        check_takes_adapters(checkpoint, ServeConfig(model="tiny", max_loras=1))
    check_takes_adapters(checkpoint, ServeConfig(model="tiny", max_loras=1, engine="vllm"))
