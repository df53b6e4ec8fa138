"""Tenants through HTTP: keys, privacy, classes and limits. A new connection may reach either frontend."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime
from math import inf

import anthropic
import httpx
import openai
import pytest

from kvrelay.core.protocol import wire
from kvrelay.core.tenants import Tenant, key_digest, salted
from kvrelay.core.tokenization.token_cache import TokenCache
from kvrelay.workers.engine.scheduling.scheduler import Scheduler
from tests.support.clients import wait_for

MESSAGES = [{"role": "user", "content": "A secret plan. " * 20}]
BODIES = {
    "chat/completions": {"messages": MESSAGES, "max_tokens": 2},
    "completions": {"prompt": MESSAGES[0]["content"], "max_tokens": 2},
    "responses": {"input": MESSAGES, "max_output_tokens": 16},
    "messages": {"messages": MESSAGES, "max_tokens": 2},
}


@pytest.fixture
def http():
    with httpx.Client(limits=httpx.Limits(max_keepalive_connections=0), timeout=30) as client:
        yield client


@pytest.fixture
def ask(http):
    def post(cluster, key, route="chat/completions", **body):
        return http.post(f"{cluster.url}/v1/{route}", json=BODIES[route] | body, headers={"x-api-key": key})

    return post


def cached(response):
    usage = response.raise_for_status().json()["usage"]
    if "cache_read_input_tokens" in usage:
        return usage["cache_read_input_tokens"]
    return (usage.get("prompt_tokens_details") or usage["input_tokens_details"])["cached_tokens"]


@pytest.mark.parametrize("route", BODIES)
def test_tenants_share_a_prefix_only_within_a_cache_group(serve, ask, route):
    tenants = {"a": {}, "b": {}, "c": {"cache-group": "a"}, "d": {"cache-group": "a"}}
    cluster = serve(tenants, api_key="root", prefill=0)
    assert [cached(ask(cluster, key, route)) > 0 for key in [*"abcda", "root"]] == [*[False] * 3, True, True, False]
    for key, salt in [("b", "tenant:a:"), ("root", "tenant:a:"), ("a", "its own")]:
        assert [cached(ask(cluster, key, route, cache_salt=salt)) > 0 for _ in range(2)] == [False, True]


def test_no_salt_reaches_a_tenants_cache_once_the_file_is_gone():
    assert salted(None, Tenant("a").salt) != salted(Tenant("a"), "") and salted(None, "") == ""


def test_the_tokenizers_cache_is_kept_apart_too(serve, ask, monkeypatch):
    cluster, salts, encode = serve({"a": {}, "b": {}}), [], TokenCache.encode
    monkeypatch.setattr(TokenCache, "encode", lambda *args: salts.append(args[2]) or encode(*args))
    for key in "aba":
        ask(cluster, key).raise_for_status()
    assert salts[0] == salts[2] != salts[1] and all(salts)


def test_a_key_is_rotated_under_load_with_no_failed_request(serve, ask):
    cluster, key, statuses, done = serve({"a": {"keys": ["old"]}}, frontends=2), ["old"], [], threading.Event()

    def load():
        while not done.is_set():
            statuses.append(ask(cluster, key[0]).status_code)

    def after_more_requests():
        count = len(statuses)
        wait_for(lambda: len(statuses) > count + 20)

    new = f"sha256:{key_digest(b'new').hex()}"
    with ThreadPoolExecutor(4) as pool, ExitStack() as stack:
        stack.callback(done.set)
        loads = [pool.submit(load) for _ in range(4)]
        after_more_requests()
        cluster.write({"a": {"keys": ["old", new]}})
        after_more_requests()
        wait_for(lambda: all(ask(cluster, "new").is_success for _ in range(10)))
        key[0] = "new"
        after_more_requests()
        cluster.write({"a": {"keys": [new]}})
        wait_for(lambda: all(ask(cluster, "old").status_code == 401 for _ in range(10)))
        after_more_requests()
    assert [it.result() for it in loads] == [None] * 4 and set(statuses) == {200}
    assert cached(ask(cluster, "new"))


@pytest.mark.parametrize("tenants", [None, {"k": {"priority": "interactive", "weight": 2}}], ids=["no file", "a file"])
def test_a_request_can_lower_its_class_and_never_raise_it(serve, ask, monkeypatch, tenants):
    cluster, flows, add = serve(tenants, disagg="always"), [], Scheduler.add
    monkeypatch.setattr(Scheduler, "add", lambda it, new: flows.append(new.request.order.flow) or add(it, new))
    own = wire.Flow("k", wire.INTERACTIVE, 2) if tenants else wire.DEFAULT_FLOW
    for fields, priority, ignored in [
        ({}, own.priority, None),
        ({"service_tier": "auto", "priority": 0}, own.priority, None),
        ({"service_tier": "flex"}, wire.BATCH, None),
        ({"service_tier": "default"}, wire.STANDARD, None),
        ({"service_tier": "priority"}, own.priority, None if tenants else "service_tier"),
        ({"priority": 1}, own.priority + 1, None),
        ({"priority": 10**30, "service_tier": "standard_only"}, wire.BATCH, None),
        ({"priority": "batch"}, wire.BATCH, None),
        ({"priority": -5, "service_tier": ["flex"]}, own.priority, "priority, service_tier"),
    ]:
        for route in BODIES:
            flows.clear()
            assert ask(cluster, "k", route, **fields).raise_for_status().headers.get("x-kvrelay-ignored") == ignored
            assert flows == [wire.Flow(own.tenant, priority, own.weight)] * 2  # On both workers.


def wait_for_gossip(cluster):
    limiters = [it.replica._limits._limiter for it in cluster.frontends]
    wait_for(lambda: all(len(it._peers) == len(limiters) - 1 for it in limiters))


def test_a_limit_on_requests_holds_across_frontends_and_harms_nobody_else(serve, ask):
    cluster = serve({"a": {"requests-per-minute": 12}, "b": {}}, frontends=2)
    wait_for_gossip(cluster)
    began = time.monotonic()
    replies = [ask(cluster, "a") for _ in range(30)]
    admitted = sum(it.is_success for it in replies)
    assert 12 <= admitted <= 13 + (time.monotonic() - began) / 5
    assert {it.status_code for it in replies} == {200, 429}
    assert (other := ask(cluster, "b")).is_success and "x-ratelimit-limit-requests" not in other.headers


def test_a_frontend_that_has_just_started_waits_to_hear_what_is_left(serve, ask):
    cluster = serve({"a": {"requests-per-minute": 2}}, frontends=2)
    assert [ask(cluster, "a").status_code for _ in range(3)] == [200, 200, 429]

    async def forget():
        limiter = cluster.frontends[0].replica._limits._limiter
        limiter._accounts.clear()
        limiter._peers.clear()
        cluster.frontends[0].replica._limits._caught_up_by = inf

    cluster.on_loop(forget())
    cluster.publish()
    assert {ask(cluster, "a").status_code for _ in range(12)} == {429}


def test_both_sdks_get_their_own_headers_and_wait_as_they_are_told(serve):
    cluster = serve({"a": {"requests-per-minute": 1, "tokens-per-minute": 9000}, "b": {"tokens-per-minute": 60_000}})
    gpt = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="a", max_retries=0)
    claude = anthropic.Anthropic(base_url=cluster.url, api_key="a", max_retries=0)
    model = cluster.launch.config.model_name
    first = gpt.chat.completions.with_raw_response.create(model=model, messages=MESSAGES, max_tokens=2)
    assert (first.headers["x-ratelimit-limit-requests"], first.headers["x-ratelimit-remaining-requests"]) == ("1", "0")
    assert 50 < float(first.headers["x-ratelimit-reset-requests"].removesuffix("s")) <= 60
    assert 9000 - first.parse().usage.prompt_tokens <= int(first.headers["x-ratelimit-remaining-tokens"]) < 8800
    with pytest.raises(anthropic.RateLimitError, match="requests-per-minute of 1") as refusal:
        claude.messages.create(model=model, messages=MESSAGES, max_tokens=2)
    headers = refusal.value.response.headers
    reset_s = (datetime.fromisoformat(headers["anthropic-ratelimit-requests-reset"]) - datetime.now(UTC)).seconds
    assert reset_s == pytest.approx(int(headers["retry-after"]), abs=2) and 40 < reset_s <= 61
    assert headers["anthropic-ratelimit-tokens-limit"] == "9000"

    patient = gpt.with_options(api_key="b", max_retries=1)
    for _ in range(4):  # The whole allowance.
        patient.completions.create(model=model, prompt=[[1] * 119] * 125, max_tokens=1)
    create = patient.completions.with_raw_response.create
    assert any(create(model=model, prompt=[1] * 400, max_tokens=1).retries_taken for _ in range(100))


def test_a_prompt_that_is_over_the_whole_limit_is_refused_for_good_and_costs_no_tokens(serve, ask):
    cluster = serve({"a": {"tokens-per-minute": 100}})
    refusal = ask(cluster, "a")
    assert (refusal.status_code, refusal.headers["x-should-retry"]) == (429, "false")
    assert "Shorten the prompt" in refusal.text and refusal.headers["x-ratelimit-remaining-tokens"] == "100"
    assert ask(cluster, "a", "completions", prompt="a", max_tokens=200, ignore_eos=True).is_success
    assert int(ask(cluster, "a", "completions", prompt="a").headers["retry-after"]) > 50


def test_open_requests_are_bounded_across_frontends_and_every_ending_frees_its_place(serve, http, ask):
    cluster = serve({"a": {"max-concurrent": 2}}, frontends=2, sim_token_ms=5, max_model_len=4096)
    wait_for_gossip(cluster)
    body = {"prompt": "a", "max_tokens": 4000, "ignore_eos": True, "stream": True}

    def open_stream(stack):
        request = http.stream("POST", f"{cluster.url}/v1/completions", json=body, headers={"x-api-key": "a"})
        return stack.enter_context(request).status_code

    with ExitStack() as outer:
        assert open_stream(outer) == 200
        with ExitStack() as inner:
            assert open_stream(inner) == 200
            assert {ask(cluster, "a").status_code for _ in range(8)} == {429}
        wait_for(lambda: ask(cluster, "a").is_success)
        assert [ask(cluster, "a", max_tokens=it).status_code for it in [1, "bad"] * 10] == [200, 400] * 10
