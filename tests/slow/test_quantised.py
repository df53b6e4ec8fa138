"""Quantised weights in a real model, and on workers of several ranks."""

import copy
import sys
from contextlib import closing

import pytest
import torch

from kvrelay.workers.execution.inputs import Capacity
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.kernels.cpu.compiled import fastest_cpu_kernels
from kvrelay.workers.models.loader import ModelLoader
from kvrelay.workers.tensors.kv_cache import allocate_pool
from tests.support.rig import Rig
from tests.workers.formats.packed_checkpoints import (
    CPU,
    Fixture,
    block_scales,
    in_fp8_blocks,
    rounded,
    write_checkpoint,
)
from tests.workers.models.tiny_models import EXPERTS, save_random
from tests.workers.parallel.groups import assert_same, serving

INT4 = {"targets": ["Linear"], "weights": {"num_bits": 4, "strategy": "group", "group_size": 128}}


def in_fp8(weight):
    """SmolLM2's width is four and a half blocks."""
    codes, scales, values = in_fp8_blocks(weight, 128, 128)
    return {"weight": codes, "weight_scale_inv": scales}, values


def in_int4(weight):
    scales, by_value = block_scales(weight, 1, 128, 7)
    codes = (weight / by_value).round()
    words = ((codes.long() + 8).unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()
    return {"weight_packed": words, "weight_scale": scales}, codes * by_value


STORED = {
    "fp8 blocks": (in_fp8, {"quant_method": "fp8", "weight_block_size": [128, 128]}),
    "int4": (in_int4, {"quant_method": "compressed-tensors", "config_groups": {"group_0": INT4}}),
}


@pytest.mark.parametrize("name", [*STORED, "fp8", "int8"])
@torch.inference_mode()
def test_smollm_gives_the_tokens_of_its_rounded_weights(name, smollm, stock_smollm, prompts, tmp_path):
    stock, checkpoint, tensors = copy.deepcopy(stock_smollm), smollm, {}
    for key, weight in stock.named_parameters():
        if name not in STORED and weight.dim() == 2:
            weight.copy_(rounded(weight, name if "_proj" in key else "int8"))
        elif "_proj" in key:
            own, values = STORED[name][0](weight)
            tensors |= {key.removesuffix("weight") + suffix: it for suffix, it in own.items()}
            weight.copy_(values)
        else:
            tensors[key] = weight
    if name in STORED:
        config = smollm.config | {"quantization_config": STORED[name][1]}
        checkpoint = write_checkpoint(tmp_path, {"config.json": config}, tensors)
    loader = ModelLoader(checkpoint, quantization=None if name in STORED else name)
    model = loader.load(CPU, torch.float32, fastest_cpu_kernels(torch.float32))
    with closing(Rig()) as rig:
        for role in ("prefill", "decode"):
            runner = Runner(model, allocate_pool(model.layer_states, 64, 16, torch.float32, CPU), Capacity(8, 256, 256))
            rig.add(role, runner, block_size=16, step_tokens=24, transport="tcp")
        for index, prompt in enumerate(prompts):
            rig.submit(str(index), prompt, 18, via="prefill")
        rig.run()
        for index, prompt in enumerate(prompts):
            reply = rig.tokens[str(index)]
            chosen = stock(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].argmax(-1)
            assert len(reply) == 18 and reply == chosen.tolist()


@pytest.mark.skipif(sys.platform != "linux", reason="its workers need /proc")
@pytest.mark.parametrize("name", ["fp8-block", "modelopt-nvfp4", "ct-mixed", "gptq-int4", "int8"])
def test_one_rank_and_two_give_the_same_tokens_across_a_hand_off(name, tmp_path):
    flags, prompts = {"transfer": "tcp"}, [[*range(3, 12)] * 3, [5]]
    if name == "int8":
        save_random(tmp_path, "qwen3_moe", EXPERTS | {"tie_word_embeddings": True})
        flags["quantization"] = name
    else:
        Fixture(name).write(tmp_path)
    with serving(tmp_path, 1, 2, **flags) as (one, two):
        expected = one.generate(prompts, 8, logprobs=0)
        for prefill, decode in [(one, two), (two, one)]:
            assert_same(decode.generate(prompts, 8, prefill, logprobs=0), expected)
