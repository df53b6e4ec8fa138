"""A tiny random gpt-oss: experts, attention sinks and sliding windows."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from transformers import AutoModelForCausalLM, GptOssConfig

from kvrelay.benchmarks.harness.server import serve
from tests.real_vllm.scenes import listening_hosts
from tests.support.apis import ask
from tests.support.clients import wait_until_idle
from tests.support.paths import ROOT

pytestmark = pytest.mark.timeout(1200)

SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 4, "head_dim": 64, "sliding_window": 128}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 4, "num_experts_per_tok": 2}


def test_hand_offs_to_ranks_that_share_experts_give_transformers_tokens(smollm, engine_flags, tmp_path, monkeypatch):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(GptOssConfig(vocab_size=49152, initializer_range=0.1, **SIZES)).eval()
    model.save_pretrained(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm.path / name, tmp_path)
    prompts = torch.randint(100, 40000, (4, 300))
    expected = model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=12, do_sample=False)
    family = ["--reasoning-parser", "none", "--tool-call-parser", "none", "--serving-extension", "none"]
    ranks = "--decode-vllm-args=--data-parallel-size 2"  # Each rank has a share of every expert.
    ranks += " --worker-extension-cls tests.real_vllm.cpu_collectives.Extension"
    monkeypatch.setenv("PYTHONPATH", str(ROOT))

    with serve(str(tmp_path), *engine_flags, *family, ranks, "--disagg", "always", timeout_s=900) as server:

        def complete(prompt):
            fields = {"max_tokens": 12, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
            return ask(server, "completions", prompt=prompt, **fields)

        with ThreadPoolExecutor(4) as clients:
            replies = list(clients.map(complete, prompts.tolist()))
        assert [it.whole["choices"][0]["token_ids"] for it in replies] == expected[:, 300:].tolist()
        assert {it.whole["kvrelay"]["decode_worker"] for it in replies} == {"w1/0", "w1/1"}
        assert all(it.whole["kvrelay"]["transferred_tokens"] == 300 for it in replies)
        assert listening_hosts(server) == {"127.0.0.1"}
        wait_until_idle(server)
        again = complete(prompts[0].tolist())  # Alone, so the other rank must be woken to serve its experts.
        assert again.whole["choices"] == replies[0].whole["choices"] and again.cached == 256
