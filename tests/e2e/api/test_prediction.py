"""OpenAI's `prediction`, on simulated workers that speculate."""

import json
import logging
import random

import httpx
import openai
import pytest

from kvrelay.core.protocol import wire
from kvrelay.router.dispatch import Dispatcher
from tests.support.apis import ask, events, post
from tests.support.checkpoints import HI, QWEN, make_checkpoint
from tests.support.clients import wait_for
from tests.support.threads import sim_cluster

TEXT = "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz ", k=400))  # Its tokens are bytes.
EDITED = TEXT[:100] + "0123456789" + TEXT[130:]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("prediction"), "qwen3", QWEN, ["<think>", "</think>"])
    with sim_cluster(folder, disagg="always", speculative_method="ngram", sim_token_ms=2, access_log=True) as server:
        yield server


def predicting(content):
    return {"prediction": {"type": "content", "content": content}}


def counts(usage):
    details = usage["completion_tokens_details"]
    return details["accepted_prediction_tokens"], details["rejected_prediction_tokens"]


def test_a_prediction_gives_drafts_and_is_counted_by_what_the_reply_has(server):
    def drafts():
        return httpx.get(f"{server.url}/cluster").json()["speculation"]["drafts"].get("prediction", {"accepted": 0})

    before = drafts()["accepted"]
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none") as client:
        raw = client.chat.completions.with_raw_response.create(
            model="", messages=HI, extra_body={"sim_output": EDITED}, **predicting(TEXT)
        )
    reply, usage = raw.parse(), raw.parse().usage
    assert reply.choices[0].message.content == EDITED and "x-kvrelay-ignored" not in raw.headers
    assert counts(usage.model_dump()) == (370, 30) and usage.completion_tokens == len(EDITED) + 1
    wait_for(lambda: drafts()["accepted"] > before + 100)


def test_a_stream_has_the_counts_of_all_its_choices_in_its_last_chunk(server):
    parts = [{"type": "text", "text": TEXT[:50]}, {"type": "text", "text": TEXT[50:]}]
    body = {"n": 3, "stream": True, "stream_options": {"continuous_usage_stats": True}, **predicting(parts)}
    *chunks, last = events(post(server, "chat", sim_output=EDITED, **body))
    assert counts(last["usage"]) == (3 * 370, 3 * 30) and len(chunks) < 3 * len(EDITED) / 2
    assert chunks[-1]["usage"]["completion_tokens"] == last["usage"]["completion_tokens"] == 3 * (len(EDITED) + 1)


@pytest.mark.parametrize(
    ("output", "predicted", "body", "expected"),
    [
        ("No", "No", {}, (2, 0)),
        ("No", "", {}, (0, 0)),
        (TEXT, TEXT, {"stop": TEXT[200:210]}, (210, 190)),
        (TEXT, TEXT, {"max_tokens": 50}, (50, 350)),
        (TEXT * 4, TEXT * 200, {}, (1600, 50_000 - 1600)),  # It is cut to the context.
    ],
    ids=range(5),
)
def test_nothing_counts_past_the_replys_end_or_the_contexts(server, output, predicted, body, expected):
    assert counts(ask(server, "chat", output, **predicting(predicted), **body).whole["usage"]) == expected


def test_it_goes_along_after_a_budget_and_a_lost_message(server, monkeypatch):
    sent, send_on, accept = [], Dispatcher._send_on, Dispatcher._accept

    def recording(dispatcher, state, route):
        send_on(dispatcher, state, route)
        sent.append(len(state.request.prediction))

    def losing(dispatcher, state, output, now):
        is_lost = state.request.attempt == 1 and output.position > 100
        accept(dispatcher, state, wire.Output(output.key, 10**6, []) if is_lost else output, now)

    monkeypatch.setattr(Dispatcher, "_send_on", recording)
    monkeypatch.setattr(Dispatcher, "_accept", losing)
    reply = ask(server, "chat", f"<think>0123456789</think>{TEXT}", thinking_token_budget=4, **predicting(TEXT))
    assert (reply.text, counts(reply.whole["usage"]), sent) == (TEXT, (400, 0), [400] * 3)
    assert reply.whole["kvrelay"]["migrations"] == 1


@pytest.mark.parametrize(
    ("prediction", "param", "words"),
    [
        ("secret", "prediction", "must be an object"),
        ({"content": "secret"}, "prediction.type", "is required"),
        ({"type": "secret", "content": "secret"}, "prediction.type", "'content'"),
        ({"type": "content"}, "prediction.content", "is required"),
        ({"type": "content", "content": 7}, "prediction.content", "a string or a list of text parts"),
        ({"type": "content", "content": ["secret"]}, "prediction.content[0]", "must be an object"),
        ({"type": "content", "content": [{"type": "image_url"}]}, "prediction.content[0].type", "'text'"),
        ({"type": "content", "content": [{"type": "text", "text": 7}]}, "prediction.content[0].text", "string"),
    ],
)
def test_a_malformed_one_is_refused_by_name(server, prediction, param, words):
    response = post(server, "chat", prediction=prediction)
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param)
    assert words in error["message"] and "secret" not in error["message"]


def test_it_is_named_as_ignored_where_it_has_no_effect(server, qwen):
    reply = ask(qwen, "chat", TEXT, **predicting(TEXT))
    assert (reply.ignored, counts(reply.whole["usage"])) == (["prediction"], (0, 0))
    for api in ("completions", "responses", "messages"):
        assert ask(server, api, "Hi", **predicting(TEXT)).ignored == ["prediction"]
    tokenized = httpx.post(f"{server.url}/tokenize", json={"messages": HI, **predicting(TEXT)})
    assert tokenized.headers["x-kvrelay-ignored"] == "prediction"
    assert "prediction" not in json.dumps(ask(server, "chat", "Hi").whole["usage"])


def test_its_text_is_in_no_log_and_no_record(server, caplog):
    caplog.set_level(logging.INFO)
    request_id = post(server, "chat", sim_output="Hi", **predicting("a secret plan")).headers["x-request-id"]
    wait_for(lambda: any(getattr(it, "request_id", None) == request_id for it in caplog.records))
    record = httpx.get(f"{server.url}/requests/{request_id}").text
    assert "secret" not in record + str([vars(it) for it in caplog.records])
