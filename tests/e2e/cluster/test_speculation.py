"""SmolLM2 drafts by default, and its replies stay transformers' own. tests/slow/test_speculation.py has every case."""

import json

import httpx
import pytest

from kvrelay.benchmarks.harness.server import serve
from tests.support.clients import wait_for, wait_until_idle

TEXT = "The lighthouse keeper counted the ships that passed the northern cape each night, and wrote their names down."
COPY = f"{TEXT}\n{TEXT}\nThe lighthouse"
PROPERTIES = {
    "keeper_is_awake_during_the_night": {"type": "boolean"},
    "lamp_has_enough_oil_for_winter": {"enum": [1, 2]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES), "additionalProperties": False}


def accepted(server, *sources):
    drafts = httpx.get(f"{server.url}/cluster", verify=False).json()["speculation"]["drafts"]
    return sum(counts["accepted"] for source, counts in drafts.items() if source in sources or not sources)


def post(server, path="completions", **body):
    body = {"temperature": 0, "max_tokens": 24, "return_token_ids": True} | body
    reply = httpx.post(f"{server.url}/v1/{path}", json=body, timeout=240, verify=False)
    assert reply.status_code == 200, reply.text
    return reply.json()


@pytest.fixture(scope="module")
def server(smollm):
    with serve(str(smollm.path), "--device", "cpu", "--prefill", "0", "--kv-blocks", "64") as server:
        yield server
        wait_until_idle(server)


def test_a_copy_is_drafted_from_the_prompt_and_ends_within_a_draft(server, tokenizer, stock_greedy):
    expected = stock_greedy(tokenizer.encode(COPY, add_special_tokens=False), 16)
    assert post(server, prompt=COPY, max_tokens=16)["choices"][0]["token_ids"] == expected
    wait_for(lambda: accepted(server, "context") >= 6)
    [northern] = tokenizer.encode(" northern", add_special_tokens=False)
    for stop in ({"stop": ["northern"]}, {"stop_token_ids": [northern]}):
        reply = post(server, prompt=COPY, **stop)
        assert reply["choices"][0]["finish_reason"] == "stop"
        assert reply["usage"]["completion_tokens"] == expected.index(northern) + 1


def test_a_prediction_changes_nothing_in_a_seeded_reply(server):
    chat = {"messages": [{"role": "user", "content": "Describe a harbour."}], "temperature": 0.9, "seed": 4}
    [plain] = post(server, "chat/completions", **chat)["choices"]
    prediction = {"type": "content", "content": plain["message"]["content"]}
    assert post(server, "chat/completions", **chat, prediction=prediction)["choices"] == [plain]
    wait_for(lambda: accepted(server, "prediction") >= 10)


def test_the_keys_of_a_schema_are_drafted_from_its_grammar(server):
    reply = post(server, prompt="JSON: ", structured_outputs={"json": SCHEMA}, max_tokens=80)
    assert json.loads(reply["choices"][0]["text"]).keys() == PROPERTIES.keys()
    wait_for(lambda: accepted(server, "grammar"))
