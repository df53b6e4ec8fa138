"""`make fuzz`: generated and extreme requests against `kvrelay serve` with the real engine. FUZZ_SEED varies them."""

import json
import os

import httpx
import pytest
import tokenizers

from kvrelay.benchmarks.harness.random_model import TINY_LLAMA, write_checkpoint
from kvrelay.benchmarks.harness.server import serve
from tests.support.checkpoints import QWEN
from tests.support.clients import wait_until_idle, workers
from tests.support.fuzzing import fuzz


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    # The model's vocabulary is padded beyond the tokenizer's, as many are.
    folder = write_checkpoint(tmp_path_factory.mktemp("fuzz"), TINY_LLAMA | {"vocab_size": 500})
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "config.json").write_text(json.dumps(TINY_LLAMA))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": QWEN}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    flags = "--load-format dummy --device cpu --max-model-len 1024 --kv-blocks 1024 --disagg always"
    with serve(str(folder), *flags.split()) as running:
        yield running


@pytest.fixture(autouse=True)
def unharmed(server):
    before = [(worker["pid"], worker["state"]) for worker in workers(server)]
    yield
    wait_until_idle(server)
    assert [(worker["pid"], worker["state"]) for worker in workers(server)] == before


def tokens(server, **fields):
    body = {"prompt": "High water", "max_tokens": 8, "ignore_eos": True, "return_token_ids": True} | fields
    response = httpx.post(f"{server.url}/v1/completions", json=body, timeout=120)
    assert response.status_code == 200, response.text
    return [choice["token_ids"] for choice in response.json()["choices"]]


@pytest.mark.parametrize(
    "fields",
    [
        *({"temperature": tiny} for tiny in (5e-324, 1e-300, 1e-45, 1e-39, 1e-30, 1e-8)),
        *({"temperature": 100, "top_p": tiny} for tiny in (0, 5e-324, 1e-30)),
        {"temperature": 100, "top_k": 1, "seed": 2**64 - 1},
        {"temperature": 1, "min_p": 1, "seed": -(2**63)},
        {"temperature": 0, "top_k": 10**40, "min_p": 5e-324},
        {"temperature": 0, "presence_penalty": 5e-324, "frequency_penalty": -5e-324, "logit_bias": {"0": 5e-324}},
        {"temperature": 0, "stop": [f"{index}" + "\U0001f30a" * 1022 for index in range(64)]},
        {"temperature": 0, "n": 128, "seed": 2**64 - 1, "logprobs": 20},
    ],
    ids=lambda fields: str(fields)[:70],
)
def test_extreme_values_that_leave_one_choice_give_the_greedy_tokens(server, fields):
    assert tokens(server, **fields) == tokens(server, temperature=0) * fields.get("n", 1)


@pytest.mark.parametrize("temperature", [0, 1e-300, 1])
def test_the_strongest_bias_decides_even_for_a_padding_token(server, temperature):
    bias = dict.fromkeys(map(str, range(511)), -100) | {"511": 100}
    assert tokens(server, temperature=temperature, logit_bias=bias, repetition_penalty=0.01) == [[511] * 8]


@pytest.mark.parametrize(
    "fields",
    [
        {"min_tokens": 4, "stop_token_ids": list(range(512))},
        {"min_tokens": 4, "structured_outputs": {"regex": "a"}},
        {"stop_token_ids": list(range(256)), "structured_outputs": {"regex": "ab"}},
    ],
    ids=["stop tokens", "a short grammar", "a grammar of stop tokens"],
)
def test_a_request_that_leaves_no_token_is_not_a_server_error(server, fields):
    response = httpx.post(f"{server.url}/v1/completions", json={"prompt": "a", "max_tokens": 4} | fields, timeout=120)
    assert response.status_code in (200, 400), response.text


@pytest.mark.timeout(3600)
def test_5000_generated_requests_meet_no_server_error(server):
    findings = fuzz(server.url, valid=70, invalid=15, seed_value=int(os.environ.get("FUZZ_SEED", 0)))
    print(f"\n{findings}")
    assert not findings.faults, "\n".join(findings.faults[:20]) + server.log.read_text()[-8000:]
    assert findings.sent.total() >= 5000
    assert findings.accepted.total() > findings.sent.total() / 4
