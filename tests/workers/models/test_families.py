"""Each native family, as a tiny checkpoint that transformers wrote, against transformers' own forward pass."""

import random
from contextlib import closing
from functools import cache

import pytest
import torch
from safetensors.torch import load_file

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.workers.execution.inputs import Capacity
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.models.decoder import NativeDecoder
from kvrelay.workers.models.loader import ModelLoader
from kvrelay.workers.tensors.kv_cache import PoolLayout, allocate_pool
from tests.support.rig import Rig
from tests.workers.models.test_models import CPU, load, paged_logits
from tests.workers.models.tiny_families import FAMILIES, VARIANTS, save_family

PROMPTS = [random.Random(length).choices(range(3, 120), k=length) for length in (41, 1, 22)]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def save(name):
        folder = tmp_path_factory.mktemp("family")
        return folder, save_family(folder, name)

    return save


@torch.inference_mode()
def stock_logits(stock, tokens):
    return stock(torch.tensor([tokens]), use_cache=False).logits[0]


def assert_greedy(stock, prompt, reply, count):
    """One pass shows at every position what transformers would have chosen."""
    assert len(reply) == count
    assert stock_logits(stock, prompt + reply)[len(prompt) - 1 : -1].argmax(-1).tolist() == reply


def error(stock, results):
    """The median, since one rounding can send a token to another expert."""
    pairs = ((logits, stock_logits(stock, tokens)[-1]) for tokens, logits in results)
    return torch.stack([(ours - theirs).norm() / theirs.norm() for ours, theirs in pairs]).median()


def add_node(rig, name, model, tokens=400):
    blocks = PoolLayout(model.layer_states, 4, torch.float32).blocks_for(tokens // 4, 16)
    pool = allocate_pool(model.layer_states, blocks, 4, torch.float32, CPU)
    return rig.add(name, Runner(model, pool, Capacity(8, 16, 256)), transport="tcp")


@pytest.mark.parametrize("name", FAMILIES | VARIANTS)
def test_logits_match_transformers(name, saved):
    folder, stock = saved(name)
    model = load(folder)
    assert isinstance(model, NativeDecoder)
    for tokens, logits in paged_logits(model):
        torch.testing.assert_close(logits, stock_logits(stock, tokens)[-1], atol=5e-4, rtol=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_tokens_are_transformers_across_a_hand_off_in_a_mixed_batch_and_from_the_cache(name, saved):
    folder, stock = saved(name)
    model = load(folder)
    with closing(Rig()) as rig:
        prefill, decode = (add_node(rig, role, model) for role in ("prefill", "decode"))
        rig.submit("handed off", PROMPTS[0], 14, via="prefill")
        rig.submit("short", PROMPTS[1], 14)
        rig.submit("local", PROMPTS[2], 14)
        rig.run()
        assert rig.reports["handed off"].transferred_tokens == len(PROMPTS[0]) and len(prefill.steps) > 2
        assert any({end - start == 1 for start, end in step} == {True, False} for step in decode.steps)
        next_turn = PROMPTS[0] + rig.tokens["handed off"] + [7, 8, 9]
        rig.submit("next turn", next_turn, 14)
        rig.run()
        assert rig.reports["next turn"].cached_tokens >= 40
        for request, prompt in zip(("handed off", "short", "local", "next turn"), [*PROMPTS, next_turn], strict=True):
            assert_greedy(stock, prompt, rig.tokens[request], 14)
        rig.assert_idle()


@pytest.mark.parametrize("name", FAMILIES)
def test_tokens_are_transformers_after_preemption(name, saved):
    folder, stock = saved(name)
    prompts = [PROMPTS[0][start : start + 3] for start in range(4)]
    with closing(Rig()) as rig:
        node = add_node(rig, "decode", load(folder), tokens=40)
        for index, prompt in enumerate(prompts):
            rig.submit(str(index), prompt, 30)
        rig.run()
        assert node.engine.status().preemptions
        for index, prompt in enumerate(prompts):
            assert_greedy(stock, prompt, rig.tokens[str(index)], 30)


@pytest.mark.parametrize("name", FAMILIES)
def test_half_precision_stays_close(name, saved):
    folder, stock = saved(name)
    for dtype, bound in ((torch.float16, 0.03), (torch.bfloat16, 0.25)):
        assert error(stock, paged_logits(load(folder, dtype), dtype)) < bound


@pytest.mark.parametrize("name", ["qwen3.5 moe", "deepseek v3", "minimax m2", "nemotron 3"])
def test_a_model_loads_as_transformers_holds_it_too(name, saved, tmp_path):
    folder, stock = saved(name)
    stock.save_pretrained(tmp_path, save_original_format=False)
    assert any(key.endswith("experts.down_proj") for key in load_file(tmp_path / "model.safetensors"))
    assert torch.equal(*(next(paged_logits(load(it)))[1] for it in (folder, tmp_path)))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_size_is_known_without_the_weights_and_dummy_weights_run(name, saved):
    folder, stock = saved(name)
    estimate = ModelLoader(Checkpoint.from_folder(folder)).weight_bytes(torch.float32)
    assert 0.95 < estimate / (4 * stock.num_parameters()) <= 1
    assert next(paged_logits(load(folder, dummy=True)))[1].std() > 0
