"""A tiny Llama with adapters, against peft. tests/slow/test_adapter_families.py has the other families."""

import random

import pytest
import torch

from kvrelay.workers.engine.speculation.speculator import SpeculationSettings
from kvrelay.workers.execution.inputs import Capacity
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.tensors.batch import lay_out
from kvrelay.workers.tensors.kv_cache import allocate_pool
from tests.support.adapters import peft_logits
from tests.support.rig import Rig
from tests.workers.adapters.scenes import NAMES, PROMPTS, SLOTS, Scene, slot_filler
from tests.workers.models.test_models import CPU
from tests.workers.models.tiny_models import save_random
from tests.workers.speculation.scenes import drafts_of, mislead


@pytest.fixture(scope="module")
def scene(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return Scene(folder, save_random(folder, "llama", {"attention_bias": True, "num_hidden_layers": 2}))


def serve_each(scene, rig, count):
    for name, prompt in zip(NAMES, PROMPTS, strict=True):
        rig.submit(f"{name}", prompt, count, adapter=scene.adapters[name])
    rig.run()
    rig.assert_idle()
    for name, prompt in zip(NAMES, PROMPTS, strict=True):
        scene.assert_greedy(name, prompt, rig.tokens[f"{name}"], count)


@pytest.mark.parametrize("kernels", [Kernels(), None], ids=["reference", "fastest"])
def test_two_adapters_and_the_base_model_give_pefts_logits_from_one_batch(scene, kernels):
    scene.check_logits(scene.load(kernels=kernels))


def test_they_give_pefts_tokens_across_a_hand_off_and_from_the_cache(scene):
    scene.check_hand_offs()


def test_one_slot_serves_a_smaller_adapter_after_a_larger_one(scene):
    node = scene.add_node(rig := Rig(), "decode", slots=1)
    serve_each(scene, rig, 8)
    held = [chunk.request.adapter.name for step in node.launched for chunk in step if chunk.adapter_slot == 0]
    assert (held[0], held[-1]) == ("wide", "narrow")


def test_drafts_are_verified_with_each_requests_adapter(scene):
    scene.add_node(expected := Rig(), "decode")
    serve_each(scene, expected, 20)
    model, rig = scene.load(), Rig()
    runner = Runner(model, allocate_pool(model.layer_states, 64, 4, torch.float32, CPU), Capacity(8, 40, 256, 40))
    options = {"adapter_slots": SLOTS, "fill_slot": slot_filler(model), "speculation": SpeculationSettings(40)}
    mislead(node := rig.add("decode", runner, step_tokens=40, **options), random.Random(0), expected)
    serve_each(scene, rig, 20)
    assert drafts_of(node).accepted


def test_prompts_are_scored_with_their_own_adapters(scene):
    node = scene.add_node(rig := Rig(), "decode")
    for name in scene.folders:
        rig.submit(f"loads {name}", [5], 1, adapter=scene.adapters[name])
    rig.run()
    prompt = PROMPTS[0][:5]
    for name in NAMES:
        rig.submit(f"{name}", prompt, 1, adapter=scene.adapters[name], score_prompt=True, logprobs=0)
    rig.run()
    assert len(node.launched[-1]) == len(NAMES)
    for name in NAMES:
        expected = peft_logits(scene.peft, name, prompt).log_softmax(-1)[range(4), prompt[1:]]
        assert [it.logprob for it in rig.prompt_scores[f"{name}"]] == pytest.approx(expected.tolist(), abs=1e-3)
        scene.assert_greedy(name, prompt, rig.tokens[f"{name}"], 1)


def test_a_padded_step_with_as_many_logits_as_tokens_keeps_each_rows_adapter(scene):
    """A small mixed graph's `logit_rows` has a place for every token, and yet is not every token in order."""
    model = scene.load(kernels=Kernels())
    pool = allocate_pool(model.layer_states, 16, 4, torch.float32, CPU)
    for slot, name in enumerate(scene.folders):
        slot_filler(model)(slot, scene.adapters[name])
    batch = lay_out([(0, 4, (1,)), (0, 4, (2,))], 4, CPU)
    batch.token_ids.copy_(torch.tensor(PROMPTS[0][:4] * 2))
    batch.adapter_slots = torch.tensor([0] * 4 + [1] * 4, dtype=torch.int32)
    batch.logit_rows = torch.tensor([3, 7] + [0] * 6, dtype=torch.int32)
    with torch.inference_mode():
        logits = model.forward(batch, pool)
    for name, row in zip(scene.folders, logits, strict=False):
        torch.testing.assert_close(row, peft_logits(scene.peft, name, PROMPTS[0][:4])[-1], atol=5e-4, rtol=1e-4)
