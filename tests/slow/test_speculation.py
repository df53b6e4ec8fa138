"""SmolLM2 in float32, through real clusters: a server that drafts gives the replies of one that does not."""

import uuid
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest

from kvrelay.benchmarks.harness.server import serve
from kvrelay.benchmarks.speculation.prompts import MEDIUM
from kvrelay.core.checkpoints import hub
from tests.deploy.support.timed_faults import Brake
from tests.e2e.cluster.test_speculation import COPY, SCHEMA, TEXT, accepted, post
from tests.support.clients import Stream, wait_for, wait_until_idle, workers

# The parser takes each chat's reply for reasoning, so that a budget applies. No two choices of `CROWD` fit the pool.
FLAGS = "--dtype float32 --device cpu --disagg always --kv-blocks 10 --reasoning-parser deepseek-r1"
SEEDED = {"temperature": 0.8, "seed": 3}
CHAT = {"path": "chat/completions", "messages": [{"role": "user", "content": f"Repeat this exactly: {TEXT}"}]}
NORTHERN, CAPE = " northern", " cape"
CASES = {
    "greedy": {"max_tokens": 40},
    "seeded": SEEDED | {"max_tokens": 40},
    "filters": {"temperature": 1.3, "seed": 5, "top_k": 20, "top_p": 0.8, "min_p": 0.05},
    "penalties": SEEDED
    | {"repetition_penalty": 1.02, "presence_penalty": 0.3, "frequency_penalty": 0.3, "max_tokens": 40},
    "logit_bias": {"logit_bias": {"28": -100, "30": -100}, "max_tokens": 40},  # A comma and a full stop.
    "logprobs": SEEDED | {"logprobs": 3, "echo": True},
    "a stop string": {"stop": ["rn cape ea"]},
    "a stop token": {"stop_token_ids": [CAPE]},
    "min_tokens": {"stop_token_ids": [NORTHERN, CAPE], "min_tokens": 12, "max_tokens": 40},
    "max_tokens": {"max_tokens": 9},
    "n": SEEDED | {"n": 3},
    "JSON": {"prompt": "JSON: ", "structured_outputs": {"json": SCHEMA}, "max_tokens": 80},
    "seeded JSON": SEEDED | {"prompt": "JSON: ", "structured_outputs": {"json": SCHEMA}, "max_tokens": 80, "n": 2},
    "a reasoning budget": CHAT | {"thinking_token_budget": 13, "max_tokens": 40},
    "a prediction": CHAT | {"prediction": {"type": "content", "content": TEXT.replace("ships", "boats")}},
}
SOURCES = {"JSON": ["grammar"], "a prediction": ["prediction"]}
STORY = SEEDED | {"prompt": "Once upon a time, there was a", "temperature": 0.5, "max_tokens": 60, "ignore_eos": True}
CROWD = SEEDED | {"prompt": COPY, "n": 4, "max_tokens": 80, "ignore_eos": True}
KILLED = SEEDED | {
    "prompt": COPY,
    "temperature": 0.5,
    "max_tokens": 70,
    "frequency_penalty": 0.1,
    "ignore_eos": True,
    "return_token_ids": True,
    "stream_options": {"include_usage": True},
}


def ask(server, **body):
    """With a salt, so that each prompt is handed off whole."""
    return post(server, **body, cache_salt=uuid.uuid4().hex)


def assert_same(ours, theirs):
    """But for the rounding of log probabilities."""
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        ours, theirs = [ours[key] for key in theirs], list(theirs.values())
    if not isinstance(theirs, list):
        assert ours == (pytest.approx(theirs, abs=2e-3) if isinstance(theirs, float) else theirs)
        return
    for pair in zip(ours, theirs, strict=True):
        assert_same(*pair)


def counts(usage):
    """A server that does not draft ignores a prediction, and so counts none of its tokens."""
    reasoning = (usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
    return usage["prompt_tokens"], usage["completion_tokens"], reasoning


def assert_same_reply(ours, theirs):
    assert_same(ours["choices"], theirs["choices"])
    assert counts(ours["usage"]) == counts(theirs["usage"])


def streamed(stream):
    assert stream.done, stream.chunks[-1:]
    tokens = [token for chunk in stream.chunks for choice in chunk["choices"] for token in choice["token_ids"]]
    return tokens, stream.text, counts(stream.chunks[-1]["usage"])


@pytest.fixture(scope="module")
def bodies(tokenizer):
    def body(case):
        body = case if "messages" in case else {"prompt": COPY} | case
        words = case.get("stop_token_ids", ())
        stops = [token for word in words for token in tokenizer.encode(word, add_special_tokens=False)]
        return body | ({"stop_token_ids": stops} if stops else {})

    return {name: body(case) for name, case in CASES.items()} | {"story": STORY, "crowd": CROWD}


@pytest.fixture(scope="module", params=["ngram", "draft"])
def scene(request, smollm, bodies, tmp_path_factory):
    """A `server` that drafts, and what one that does not has `expected` of it. The 135M drafts for the 360M."""
    model, flags = smollm, ["--speculative-method", request.param]
    if request.param == "draft":
        hub.fetch_weights(model := hub.fetch_checkpoint(MEDIUM))
        flags += ["--speculative-model", str(smollm.path)]
    with serve(str(model.path), *FLAGS.split(), "--speculative-method", "off") as server:
        expected = {name: ask(server, **body) for name, body in bodies.items()}
        expected["killed"] = streamed(Stream(server, **KILLED).read())
        assert not accepted(server)
    brake = Brake(tmp_path_factory.mktemp("brake"))
    with serve(str(model.path), *FLAGS.split(), *flags, env=brake.env) as server:
        yield SimpleNamespace(server=server, expected=expected, brake=brake, method=request.param)


def check(scene, name, body, sources=()):
    """Some of the reply must have been drafted."""
    wait_until_idle(scene.server)
    before = accepted(scene.server, *sources)
    assert_same_reply(reply := ask(scene.server, **body), scene.expected[name])
    wait_for(lambda: accepted(scene.server, *sources) > before, 5)
    return reply


def test_text_that_is_not_in_the_context(scene):
    """First, since a worker that has timed a dear draft model may leave it unused."""
    if scene.method == "draft":
        check(scene, "story", STORY, ["model"])
    else:
        assert_same_reply(ask(scene.server, **STORY), scene.expected["story"])


@pytest.mark.parametrize("name", CASES)
def test_after_a_hand_off_a_drafted_reply_is_the_plain_one_with(scene, bodies, name):
    reply = check(scene, name, bodies[name], SOURCES.get(name, ()))
    assert reply["kvrelay"]["prefill_worker"] == "w0" or "n" in bodies[name]
    if name.startswith("a stop"):
        assert reply["choices"][0]["finish_reason"] == "stop"
    if name == "a reasoning budget":
        message = reply["choices"][0]["message"]
        assert message["reasoning_content"] and message["content"]


def test_choices_that_preempt_each_other(scene):
    before = workers(scene.server)[1]["preemptions"]
    check(scene, "crowd", CROWD)
    assert wait_until_idle(scene.server)[1]["preemptions"] > before


def test_a_reply_whose_decode_worker_is_killed(scene):
    server, (tokens, _, (prompt_tokens, *_)) = scene.server, scene.expected["killed"]
    victim, before = psutil.Process(wait_until_idle(server)[1]["pid"]), accepted(server)
    with ThreadPoolExecutor(1) as reader, scene.brake.apply(prompt_tokens + 10):
        reading = reader.submit((stream := Stream(server, **KILLED)).read)
        wait_for(lambda: accepted(server) > before and len(stream.chunks) > 1, 60)
        victim.kill()
        scene.brake.release()
        reading.result()
    assert streamed(stream) == scene.expected["killed"] and len(tokens) == 70
    assert stream.chunks[-2]["kvrelay"]["migrations"] == 1
    wait_for(lambda: any(it["accepted"] for it in workers(server)[0]["speculation"]["drafts"].values()))
