"""Each native family gives transformers' greedy tokens through the HTTP endpoint, and on two ranks."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from kvrelay.benchmarks.harness.random_model import write_checkpoint
from kvrelay.benchmarks.harness.server import serve
from tests.support.clients import wait_for
from tests.workers.models.test_families import PROMPTS, assert_greedy
from tests.workers.models.tiny_families import FAMILIES, VARIANTS, save_family
from tests.workers.parallel.test_layer_state import check_hand_offs

# A prompt takes several steps, every reply outgrows the window, and the pool cannot hold many long replies at once.
FLAGS = [
    "--device", "cpu", "--transfer", "tcp", "--disagg", "always", "--prefill", "1", "--decode", "1", "--frontends", "1",
    "--block-size", "4", "--max-num-batched-tokens", "16", "--kv-blocks", "40",
]  # fmt: skip


@pytest.mark.timeout(600)
@pytest.mark.parametrize("name", FAMILIES)
def test_the_endpoint_gives_transformers_tokens(name, tmp_path):
    stock = save_family(tmp_path, name, vocab_size=256)
    write_checkpoint(tmp_path, json.loads((tmp_path / "config.json").read_text()))
    with serve(str(tmp_path), *FLAGS) as server, ThreadPoolExecutor(8) as threads:
        root = server.url.removesuffix("/v1")

        def ask(prompt, count):
            body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
            reply = httpx.post(f"{root}/v1/completions", json=body | {"return_token_ids": True}, timeout=300)
            assert reply.is_success, reply.text
            return reply.json()

        def checked(prompt, reply, count):
            assert_greedy(stock, prompt, tokens := reply["choices"][0]["token_ids"], count)
            return tokens

        def preemptions():
            counts = re.findall(r"^\w*worker_preemptions_total\S* (\S+)", httpx.get(f"{root}/metrics").text, re.M)
            return sum(map(float, counts))

        first = ask(PROMPTS[0], 16)
        assert first["kvrelay"]["transferred_tokens"] == len(PROMPTS[0])
        next_turn = [*PROMPTS[0], *checked(PROMPTS[0], first, 16), 7, 8, 9]
        checked(next_turn, second := ask(next_turn, 16), 16)
        assert second["usage"]["prompt_tokens_details"]["cached_tokens"] >= 40

        # The decode worker computes a preempted request again, in the same steps as the others' tokens.
        prompts = [PROMPTS[0][start : 2 * start + 2] for start in range(8)]
        for prompt, reply in zip(prompts, list(threads.map(ask, prompts, [120] * 8)), strict=True):
            checked(prompt, reply, 120)
        wait_for(preemptions)


@pytest.mark.parametrize("name", FAMILIES | VARIANTS)
def test_two_ranks_give_transformers_tokens(name, tmp_path):
    check_hand_offs(name, tmp_path)
