"""However a reply's tokens are grouped into messages, the client gets what one token at a time would give."""

import json
import random
import re

import httpx
import pytest

from kvrelay.core.protocol import wire
from kvrelay.router.dispatch import Dispatcher
from tests.support.apis import LIMIT, ROUTES, ask, events, post, tool_for
from tests.support.checkpoints import CALL, TIDE, TURNS
from tests.support.clients import wait_for

PIECES = ["High water", " at six.", "\n\n", " ", "é潮🌊", "STOP", "ST", "<think>", "</think>", "<s>", "~", CALL]
VARYING = re.compile(r'"(id|\w+_id)": "[^"]*"|"(created|\w+_at|sequence_number)": \d+')
GROWING = {"content", "reasoning", "reasoning_content", "text", "thinking", "partial_json", "arguments", "delta"}
GROWING |= {"logprobs"}


class Regrouping:
    """Holds a worker's tokens back on their way into the router, and passes them on in groups of `sizes()`."""

    def __init__(self, monkeypatch):
        self.sizes, held, receive = lambda: 1, {}, Dispatcher.receive

        def regrouped(dispatcher, worker, message):
            if not isinstance(message, wire.Outputs | wire.Progress):  # That would show the held tokens as lost.
                receive(dispatcher, worker, message)
            for output in message.outputs if isinstance(message, wire.Outputs) else ():
                group, size = held.pop(output.key, None) or (None, self.sizes())
                if group:
                    output.position, output.tokens = group.position, group.tokens + output.tokens
                    output.report = output.report or group.report
                if output.finish or len(output.tokens) >= size:
                    receive(dispatcher, worker, wire.Outputs([output]))
                else:
                    held[output.key] = output, size

        monkeypatch.setattr(Dispatcher, "receive", regrouped)


@pytest.fixture
def regrouping(monkeypatch):
    return Regrouping(monkeypatch)


def draw_body(rng, api):
    output = "<think>" * rng.randrange(2) + "".join(rng.choices(PIECES, k=rng.randint(1, 7)))
    body = {"sim_output": output, "stream": rng.random() < 0.6, LIMIT[api]: rng.choice([999, rng.randint(16, 60)])}
    options = [
        {"stop_sequences" if api == "messages" else "stop": ["STOP", "r at"]} if api != "responses" else {},
        {"include_stop_str_in_output": True},
        {"min_tokens": rng.randint(1, 16)},
        {"stop_token_ids": [7]},
        {"allowed_token_ids": [token for token in range(260) if token != 93]},  # The worker fails at a tilde.
    ]
    if api != "completions":
        options += {"thinking_token_budget": rng.randint(0, 20)}, {"tools": [tool_for(api, TIDE["function"])]}
    if api in ("chat", "completions"):
        options += {"logprobs": True if api == "chat" else 1}, {"return_token_ids": True}
        body["stream_options"] = {"include_usage": True}
    if api == "chat":
        options += [{"separate_reasoning": False}]
    if api == "responses":
        options += [{"include": ["message.output_text.logprobs"]}]
    for option in options:
        body |= option if rng.random() < 0.5 else {}
    return body


def steady(value):
    """Without what differs between any two replies."""
    if isinstance(value, dict):
        return {key: steady(it) for key, it in value.items() if key != "kvrelay"}
    return list(map(steady, value)) if isinstance(value, list) else value


def added(first, second):
    """Two events as one, or None if the second does more than add to the first."""
    if not (isinstance(first, dict) and isinstance(second, dict) and first.keys() == second.keys()):
        return None
    both = {}
    for key, old in first.items():
        if key in GROWING and isinstance(old, str | list):
            both[key] = old + second[key]
        elif inner := added(old, second[key]):
            both[key] = inner
        elif old == second[key]:
            both[key] = old
        else:
            return None
    return both


def outcome(response):
    """The whole reply, or a stream's events with each run of deltas joined."""
    if "json" in response.headers["content-type"]:
        return response.status_code, VARYING.sub("", json.dumps(steady(response.json())))
    runs, listed = [], {}
    for event in steady(events(response)):
        if event.get("type") == "message_start":  # It counts the tokens that have come by then.
            continue
        pieces = [event]
        for choice in event.get("choices", ()):
            # These are not tied to the text that shares their chunk.
            for key, items in ((choice.pop("logprobs") or {}) | {"ids": choice.pop("token_ids", [])}).items():
                listed[key] = listed.get(key, []) + (items or [])
            delta = choice.get("delta") or {"text": choice.get("text")}
            calls = delta.pop("tool_calls", [])
            pieces = [delta] * any(delta.values())
            for call in calls:
                pieces += [{"name": call["function"]["name"]}] if "id" in call else []
                pieces += [{"call": call["index"], "arguments": it} for it in [call["function"]["arguments"]] if it]
            pieces += [{"finish": it} for it in [choice["finish_reason"]] if it]
        for piece in pieces:
            piece.pop("sequence_number", None)
            if runs and (both := added(runs[-1], piece)):
                runs[-1] = both
            else:
                runs.append(piece)
    return [VARYING.sub("", json.dumps(run)) for run in runs], {key: it for key, it in listed.items() if it}


@pytest.mark.parametrize("api", ROUTES)
def test_any_grouping_gives_the_same_reply_usage_and_counts(qwen, regrouping, api):
    counts, http = qwen.frontends[0].replica.routers.counts, httpx.Client(base_url=qwen.url)

    def run(body, sizes):
        regrouping.sizes, before = sizes, counts.output_tokens
        response = post(qwen, api, **body | {"cache_salt": str(random.random())})
        lookup = f"/requests/{response.headers['x-request-id']}"
        record = wait_for(lambda: (it := http.get(lookup).json()["requests"][0])["outcome"] != "running" and it)
        return outcome(response), record["outcome"], record["output_tokens"], counts.output_tokens - before

    for seed in range(40):
        rng = random.Random(f"{api} {seed}")
        body = draw_body(rng, api)
        expected = run(body, lambda: 1)
        assert expected[1] != "invalid", body
        assert run(body, lambda rng=rng: rng.randint(1, 8)) == expected, body
        assert run(body, lambda: 32) == expected, body


def test_an_error_comes_after_the_tokens_before_it_and_not_at_all_if_they_end_the_reply(qwen, regrouping):
    regrouping.sizes = lambda: 32
    body = {"sim_output": "High water~", "allowed_token_ids": [token for token in range(260) if token != 93]}
    *chunks, last = events(post(qwen, "completions", stream=True, **body))
    assert [it["choices"][0]["text"] for it in chunks] == ["High water"] and "suppressed" in last["error"]["message"]
    reply = ask(qwen, "completions", body.pop("sim_output"), stop="wat", **body)
    assert (reply.text, reply.tokens) == ("High ", 8)


def test_a_reply_that_no_stage_reads_is_the_same_too(serve, regrouping):
    server, regrouping.sizes = serve(None, TURNS), lambda: 5
    reply = ask(server, "chat", said := "High water é潮🌊 at six.")
    assert (reply.text, reply.tokens) == (said, len(said.encode()) + 1)


def test_a_budget_ends_the_reasoning_in_a_message_that_also_ends_the_request(qwen, regrouping):
    regrouping.sizes = lambda: 32
    reply = ask(qwen, "chat", "<think>long plan</think>Six.", thinking_token_budget=5)
    assert (reply.reasoning, reply.text, reply.tokens) == ("long", "Six.", 11)


def test_each_chunk_of_a_chat_has_one_kind_of_thing(qwen, regrouping):
    regrouping.sizes = lambda: 999
    response = post(qwen, "chat", sim_output=f"<think>a</think>So.{CALL}{CALL}", tools=[TIDE], stream=True)
    choices = [it["choices"][0] for it in events(response)[1:]]
    kinds = [sorted(it["delta"]) for it in choices]
    assert kinds == [["reasoning", "reasoning_content"], ["content"], ["tool_calls"], ["tool_calls"], []]
    assert [it["finish_reason"] for it in choices] == [None] * 4 + ["tool_calls"]
