"""One prefill worker and one decode worker. The tests that kill come last, as each waits for a restart."""

import random
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from kvrelay.benchmarks.harness.server import serve
from tests.real_vllm.scenes import REQUESTS, finish, listening_hosts, send, vllm_processes
from tests.support.apis import CHATS, LIMIT, ROUTES, ask, post, tool_for
from tests.support.clients import kvrelay, survivors, wait_for, wait_for_restart, wait_until_idle, workers

pytestmark = pytest.mark.timeout(900)

CITY = {"enum": ["Paris", "Oslo"]}
SCHEMA = {"type": "object", "properties": {"city": CITY}, "required": ["city"], "additionalProperties": False}


@pytest.fixture(scope="module")
def server(smollm, engine_flags, native):
    with serve(str(smollm.path), *engine_flags, "--disagg", "always", timeout_s=600) as server:
        yield server
        started = [it for worker in workers(server) for it in vllm_processes(worker)]
    wait_for(lambda: not survivors(started))


@pytest.mark.parametrize("name", [name for name in REQUESTS if name != "scores"])
def test_greedy_text_across_a_hand_off_is_the_native_engines(server, native, name):
    reply = finish(send(server, name))
    assert reply.outcome == native[name].outcome
    assert (reply.report["prefill_worker"], reply.report["transport"]) == ("w0", "nixl")
    used = reply.prompt_tokens if reply.prompt_tokens > 1 else 0  # vLLM computes the last position again.
    assert (reply.report["transferred_tokens"], reply.cached) == (used, 0)


def test_log_probabilities_of_the_prompt_and_the_output_are_the_native_engines(server, native):
    reply, expected = finish(send(server, "scores")), native["scores"]
    assert reply.outcome == expected.outcome and len(expected.logprobs) == 8
    assert reply.logprobs[1:] == pytest.approx(expected.logprobs[1:], abs=1e-3)


def test_a_repeated_prompt_finds_its_cache_and_another_salt_does_not(server):
    salt = uuid.uuid4().hex
    first, again, other = (finish(send(server, "long", max_tokens=2, cache_salt=it)) for it in (salt, salt, salt[1:]))
    assert (first.cached, again.cached, other.cached) == (0, 256, 0)
    assert again.report["transferred_tokens"] == again.prompt_tokens - 256
    assert first.outcome == again.outcome == other.outcome


@pytest.mark.parametrize("api", CHATS)
def test_a_forced_call(server, api):
    choice = {
        "chat": {"type": "function", "function": {"name": "weather"}},
        "responses": {"type": "function", "name": "weather"},
        "messages": {"type": "tool", "name": "weather"},
    }[api]
    tools = [tool_for(api, {"name": "weather", "parameters": SCHEMA})]
    reply = ask(server, api, tools=tools, tool_choice=choice, temperature=0, **{LIMIT[api]: 40})
    name, arguments = reply.calls[0]
    assert name == "weather" and arguments in ({"city": "Paris"}, {"city": "Oslo"})


def test_a_standard_request_passes_the_batch_work_that_waits(server):
    def send_as(number, tier):
        body = {"prompt": [100 + number] * 900, "max_tokens": 1, "service_tier": tier}
        httpx.post(f"{server.url}/v1/completions", json=body, timeout=300).raise_for_status()
        ended.append(tier)

    ended = []
    with ThreadPoolExecutor(21) as pool:
        sent = [pool.submit(send_as, number, "flex") for number in range(20)]
        wait_for(lambda: sum(it["running"] + it["waiting"] for it in workers(server) if it["role"] == "decode") >= 20)
        sent.append(pool.submit(send_as, 20, "auto"))
    assert [it.result() for it in sent] == [None] * 21 and ended.index("auto") < 14


def test_choices_differ_and_a_seed_repeats_them(server):
    def texts():
        whole = ask(server, "completions", n=3, seed=5, temperature=1, max_tokens=8).whole
        return [choice["text"] for choice in whole["choices"]]

    assert len(set(first := texts())) == 3 and texts() == first


@pytest.mark.parametrize("api", ROUTES)
def test_what_vllm_cannot_do_is_refused_before_the_headers(server, api):
    response = post(server, api, temperature=0.001, stream=True)
    assert response.status_code == 400 and "temperature" in response.text


def test_nothing_stays_pinned_after_cancels_at_different_moments(server, native):
    began = time.monotonic()
    finish(send(server, "long", max_tokens=4))
    span_s, rng = time.monotonic() - began, random.Random(0)
    before = workers(server)

    def cancel(delay_s):
        stream = send(server, "long")
        time.sleep(delay_s)
        stream.close()

    with ThreadPoolExecutor(2) as clients:
        list(clients.map(cancel, [rng.uniform(0, 2 * span_s) for _ in range(50)]))
    began, after = time.monotonic(), wait_until_idle(server)
    assert time.monotonic() - began < 8  # Sooner than any lease would expire.
    assert [it["pid"] for it in after] == [it["pid"] for it in before]
    assert all(new["computed_tokens"] > old["computed_tokens"] for old, new in zip(before, after, strict=True))
    assert finish(send(server, "long")).outcome == native["long"].outcome


def test_load_and_transfers_reach_the_metrics(server):
    lines = httpx.get(f"{server.url}/metrics").text.splitlines()
    moved = [float(line.split()[-1]) for line in lines if line.startswith("kvrelay_transfer_bytes_total")]
    assert sum(moved) > 0 and sum(moved) % 46080 == 0  # The KV of a token.


def test_vllm_listens_only_on_loopback(server):
    assert listening_hosts(server) == {"127.0.0.1"}


def test_auto_gives_the_same_replies_whichever_way_each_prompt_goes(server, native, tmp_path):
    def apply(mode):
        (file := tmp_path / "change.yaml").write_text(f"disagg: {mode}")
        kvrelay("apply", "--url", server.url, "--config", str(file))

    apply("auto")
    try:
        streams = {name: send(server, name) for name in ("long", "short", "whole blocks", "grammar", "bias")}
        assert all(finish(stream).outcome == native[name].outcome for name, stream in streams.items())
    finally:
        apply("always")


def test_streams_outlive_a_killed_decode_worker_and_its_vllm_does_not(server, native):
    prefill, decode = wait_until_idle(server)
    processes = vllm_processes(decode)
    streams = {name: send(server, name) for name in ("long", "grammar", "penalties")}
    for stream in streams.values():
        stream.read(5)
    psutil.Process(decode["pid"]).kill()
    for name, stream in streams.items():
        reply = finish(stream)
        assert reply.outcome == native[name].outcome
        assert (reply.report["migrations"], reply.report["decode_worker"]) == (1, prefill["id"])
    wait_for(lambda: not survivors(processes), 10)
    wait_for_restart(server, decode, 400)
    assert finish(send(server, "short")).report["transport"] == "nixl"


@pytest.mark.parametrize("fault", ["suspend", "kill"])
def test_a_prefill_worker_whose_vllm_fails_is_replaced_and_its_prompt_computed_again(server, native, fault):
    """The decode worker's vLLM is held back until the offer is out, so that its load meets the fault."""
    prefill, decode = wait_until_idle(server)
    theirs, ours = vllm_processes(prefill), vllm_processes(decode)
    engine = next(it for it in ours if "EngineCore" in " ".join(it.cmdline()))
    engine.suspend()
    stream = send(server, "long")
    wait_for(lambda: (it := workers(server)[0])["kv_blocks"]["pinned"] and not (it["running"] or it["waiting"]))
    for process in theirs:
        getattr(process, fault)()
    engine.resume()
    assert finish(stream).outcome == native["long"].outcome
    wait_for(lambda: not survivors(theirs), 30)
    assert ("frozen" if fault == "suspend" else "SIGKILL") in server.log.read_text()
    wait_for_restart(server, prefill, 400)
    assert wait_until_idle(server)[1]["pid"] == decode["pid"]
    assert finish(send(server, "short")).report["transport"] == "nixl"
