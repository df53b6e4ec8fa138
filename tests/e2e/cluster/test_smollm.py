"""`kvrelay serve` with real weights, through the official SDK."""

import json
import os
import shlex
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import psutil
import pytest
import torch

from kvrelay.benchmarks.harness.server import serve
from tests.conftest import SMOLLM
from tests.support.clients import client, wait_for, wait_until_idle, workers

QUESTION = {"model": SMOLLM, "messages": [{"role": "user", "content": "Name three colours."}]}
TRANSPORT = "nixl" if sys.platform == "linux" else "tcp"


@pytest.fixture(scope="module")
def proxy():
    """Stands where every outgoing HTTP request of the server would go."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        yield listener


@pytest.fixture(scope="module")
def server(smollm, proxy):
    address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    env |= {"http_proxy": address, "https_proxy": address, "no_proxy": "127.0.0.1"}
    flags = ["--served-model-name", SMOLLM, "--device", "cpu", "--disagg", "always"]
    with serve(str(smollm.path), *flags, env=env) as server:
        yield server


@pytest.fixture
def api(server):
    yield client(server)
    wait_until_idle(server)


def test_greedy_tokens_equal_transformers_and_decode_computes_no_prompt(server, api, prompts, stock_greedy):
    def complete(prompt):
        extra = {"return_token_ids": True, "cache_salt": "greedy"}  # Another test may have sent these prompts.
        return api.completions.create(model=SMOLLM, prompt=prompt, max_tokens=18, temperature=0, extra_body=extra)

    before = wait_until_idle(server)
    with ThreadPoolExecutor(len(prompts)) as threads:
        replies = list(threads.map(complete, prompts))
    for prompt, reply in zip(prompts, replies, strict=True):
        assert reply.choices[0].token_ids == stock_greedy(prompt, 18)
        expected = {"prefill_worker": "w0", "decode_worker": "w1", "transport": TRANSPORT, "migrations": 0}
        assert reply.kvrelay.items() >= (expected | {"transferred_tokens": len(prompt)}).items()
        assert reply.usage.prompt_tokens_details.cached_tokens == 0
    computed = [
        a["computed_tokens"] - b["computed_tokens"] for a, b in zip(wait_until_idle(server), before, strict=True)
    ]
    assert computed == [sum(map(len, prompts)), sum(reply.usage.completion_tokens - 1 for reply in replies)]

    again = complete(prompts[5])
    assert again.choices[0].text == replies[5].choices[0].text
    assert (again.usage.prompt_tokens_details.cached_tokens, again.kvrelay["transferred_tokens"]) == (48, 1)


def test_a_stream_and_a_whole_reply_agree(api):
    request = QUESTION | {"max_tokens": 12, "seed": 3, "n": 2, "logprobs": True, "top_logprobs": 2}
    whole = api.chat.completions.create(**request)
    chunks = list(api.chat.completions.create(**request, stream=True, stream_options={"include_usage": True}))
    for choice in whole.choices:
        parts = [part for chunk in chunks for part in chunk.choices if part.index == choice.index]
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content or "" for part in parts) == choice.message.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        streamed = [entry for part in parts if part.logprobs for entry in part.logprobs.content]
        assert [entry.bytes for entry in streamed] == [entry.bytes for entry in choice.logprobs.content]
    assert whole.choices[0].message.content != whole.choices[1].message.content
    assert (chunks[-1].choices, chunks[-1].usage.total_tokens) == ([], whole.usage.total_tokens)
    assert chunks[-2].kvrelay["decode_ms"] > 0


def test_logprobs_equal_transformers(api, prompts, stock_smollm):
    reply = api.completions.create(
        model=SMOLLM, prompt=prompts[3], max_tokens=3, logprobs=2, temperature=0, extra_body={"return_token_ids": True}
    ).choices[0]
    table = stock_smollm(torch.tensor([prompts[3] + reply.token_ids])).logits[0, -4:-1].log_softmax(-1)
    assert reply.logprobs.token_logprobs == pytest.approx(table.amax(-1).tolist(), abs=1e-3)
    assert list(reply.logprobs.top_logprobs[2].values()) == pytest.approx(table[2].topk(2).values.tolist(), abs=1e-3)
    assert [
        reply.text[at:].startswith(t) for at, t in zip(reply.logprobs.text_offset, reply.logprobs.tokens, strict=True)
    ] == [True] * 3


def test_echo_scores_the_prompt_as_transformers_does_also_after_a_prefix_hit(api, prompts, stock_smollm):
    prompt = prompts[5][::-1] * 6  # Longer than one step scores.
    table = stock_smollm(torch.tensor([prompt])).logits[0].log_softmax(-1)
    expected = table[range(len(prompt) - 1), prompt[1:]].tolist()
    request = {"model": SMOLLM, "prompt": prompt, "echo": True, "logprobs": 1, "temperature": 0}
    first = api.completions.create(**request, max_tokens=2)
    [chunk] = api.completions.create(**request, max_tokens=0, stream=True)
    for reply, generated in [(first, 2), (chunk, 0)]:
        logprobs = reply.choices[0].logprobs
        assert (reply.kvrelay["prefill_worker"], len(logprobs.tokens)) == ("w0", len(prompt) + generated)
        assert logprobs.token_logprobs[: len(prompt)] == pytest.approx([None, *expected], abs=2e-3)
        best = [max(top.values()) for top in logprobs.top_logprobs[1 : len(prompt)]]
        assert best == pytest.approx(table[:-1].amax(-1).tolist(), abs=2e-3)
        assert reply.choices[0].text == "".join(logprobs.tokens)
        assert logprobs.text_offset == [len("".join(logprobs.tokens[:at])) for at in range(len(logprobs.tokens))]


def test_echo_of_a_batch_with_no_tokens_generated(api):
    reply = api.completions.create(model=SMOLLM, prompt=["a", "né <|im_end|>"], echo=True, max_tokens=0)
    assert [(c.text, c.logprobs, c.finish_reason) for c in reply.choices] == [
        (text, None, "length") for text in ("a", "né <|im_end|>")
    ]
    assert reply.usage.completion_tokens == 0


def test_stop_strings_stop_tokens_min_tokens_and_ignore_eos(api):
    def count(**options):
        return api.completions.create(model=SMOLLM, prompt="1, 2, 3, 4,", temperature=0, **options)

    stopped = count(max_tokens=500, stop=[", 7", "never"])
    assert (stopped.choices[0].text, stopped.choices[0].finish_reason) == (" 5, 6", "stop")
    eos = {"logit_bias": {"2": 100}, "max_tokens": 6}
    for extra, tokens, reason in [({}, 1, "stop"), ({"min_tokens": 3}, 4, "stop"), ({"ignore_eos": True}, 6, "length")]:
        reply = count(**eos, extra_body=extra)
        assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (tokens, reason)
        assert "<|" not in reply.choices[0].text


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_frees_its_blocks(server, stream):
    body = json.dumps({"prompt": "Once", "max_tokens": 8000, "ignore_eos": True, "stream": stream})
    with socket.create_connection(("127.0.0.1", httpx.URL(server.url).port)) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        connection.sendall((head + body).encode())
        wait_for(lambda: workers(server)[1]["running"])
    assert not any(worker["kv_blocks"]["pinned"] for worker in wait_until_idle(server))


@pytest.mark.parametrize("stream", [True, False])
def test_a_request_that_is_too_long_is_a_400_and_is_never_scheduled(server, api, stream):
    before = wait_until_idle(server)
    with pytest.raises(openai.BadRequestError, match=r"8192 tokens.*8193: 2 in the prompt and 8191") as refusal:
        api.completions.create(model=SMOLLM, prompt=[1, 2], max_tokens=8191, stream=stream)
    error = refusal.value
    assert (error.type, error.param, error.code) == ("invalid_request_error", "max_tokens", "context_length_exceeded")
    assert workers(server) == before


def test_the_other_routes(server, api):
    assert [model.id for model in api.models.list()] == [api.models.retrieve(SMOLLM).id] == [SMOLLM]
    with pytest.raises(openai.NotFoundError, match="gpt-4"):
        api.chat.completions.create(**QUESTION | {"model": "gpt-4"})
    for path, status in [("/live", 200), ("/health", 200), ("/nothing", 404), ("/v1/completions", 405)]:
        response = httpx.get(server.url + path)
        assert (response.status_code, "error" in response.json()) == (status, status != 200)


def test_the_banners_curl_line_works(server):
    log = server.log.read_text()
    assert "1 prefill + 1 decode" in log and f"transport  {TRANSPORT}" in log and "WARN" not in log
    words = shlex.split(next(line for line in log.splitlines() if line.strip().startswith("curl")))
    assert "blue" in httpx.post(words[1], json=json.loads(words[-1]) | {"temperature": 0, "max_tokens": 8}).text


def test_it_stays_on_loopback_and_asks_nobody_anything(server, proxy):
    connections = [connection for process in server.processes() for connection in process.net_connections()]
    addresses = {end.ip for connection in connections for end in (connection.laddr, connection.raddr) if end}
    assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}
    with pytest.raises(BlockingIOError):
        proxy.accept()


@pytest.mark.skipif(sys.platform != "linux", reason="needs memory maps")
def test_the_frontend_has_not_loaded_torch(server):
    def has_torch(member):
        return any("libtorch" in mapping.path for mapping in psutil.Process(member["pid"]).memory_maps())

    cluster = httpx.get(f"{server.url}/cluster").json()
    assert has_torch(cluster["workers"][0]) and not has_torch(cluster["frontends"][0])
