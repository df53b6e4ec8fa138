"""The simulated engine says the same with drafts as without."""

from contextlib import ExitStack

import httpx
import pytest

from tests.support.apis import events, post
from tests.support.checkpoints import CALL, QWEN, TIDE, make_checkpoint
from tests.support.clients import wait_for
from tests.support.threads import sim_cluster

SAID = "High water at Brest is at six. " * 6
PORTS = {"type": "array", "items": TIDE["function"]["parameters"], "minItems": 4}
ROWS = "[" + ", ".join(['{"port": "Brest", "days": 2}'] * 5) + "]"


@pytest.fixture(scope="module", params=[True, False], ids=["overlapped", "in turn"])
def servers(request, tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("drafts"), "qwen3", QWEN, ["<think>", "</think>"])
    flags = {"disagg": "always", "async_scheduling": request.param}
    with ExitStack() as stack:
        settings = {"speculative_method": "off"}, {"speculative_method": "ngram", "sim_token_ms": 1}
        yield [stack.enter_context(sim_cluster(folder, **flags, **it)) for it in settings]


def reply(server, body):
    """Its tokens, and how it ended."""
    chunks = events(post(server, "chat", stream=True, return_token_ids=True, **{"max_tokens": 400} | body))
    choices = [choice for chunk in chunks for choice in chunk.get("choices", ())]
    ids = [token for choice in choices for token in choice.get("token_ids", ())]
    return ids, chunks[-1].get("error") or choices[-1]["finish_reason"]


@pytest.mark.parametrize(
    "body",
    [
        {},
        {"sim_output": SAID, "logprobs": True},
        {"sim_output": SAID, "max_tokens": 150},
        {"sim_output": SAID, "ignore_eos": True},
        {"sim_output": SAID + "High tide", "stop": "h t"},
        {"sim_output": SAID + "High~", "allowed_token_ids": [token for token in range(260) if token != 93]},
        {"sim_output": f"<think>{SAID}</think>{SAID}", "thinking_token_budget": 120},
        {"sim_output": CALL * 3, "tools": [TIDE], "tool_choice": "required"},
        {"guided_json": PORTS},
        {"guided_json": PORTS, "sim_output": ROWS},
        {"guided_json": PORTS, "sim_output": ROWS + ROWS},
        {"guided_json": PORTS, "sim_output": ROWS[:-9]},
        {"guided_regex": "(abcdefgh){20}"},
    ],
    ids=range(13),
)
def test_scripts_filler_and_grammars_give_the_same_tokens_and_the_same_end(servers, body):
    plain, speculating = servers

    def accepted():
        drafts = httpx.get(f"{speculating.url}/cluster").json()["speculation"]["drafts"]
        return sum(it["accepted"] for it in drafts.values())

    before, expected = accepted(), reply(plain, body)
    assert len(expected[0]) > 60 and reply(speculating, body) == expected
    wait_for(lambda: accepted() > before)


def test_text_that_a_grammar_forces_is_drafted(servers):
    said = "The quick brown fox jumps over a lazy dog"
    assert len(reply(servers[1], {"guided_regex": said})[0]) == len(said)
    cluster = f"{servers[1].url}/cluster"
    wait_for(lambda: httpx.get(cluster).json()["speculation"]["drafts"].get("grammar", {}).get("accepted"))
