"""generation_config.json, as a client meets it."""

import httpx
import pytest

from tests.support.checkpoints import HI, TURNS


@pytest.fixture
def chat_with(serve):
    def start(**settings):
        url = serve("llama", TURNS, files={"generation_config.json": settings}).url + "/v1/chat/completions"
        return lambda **body: httpx.post(url, json={"messages": HI, "return_token_ids": True} | body)

    return start


def texts(reply):
    return [choice["message"]["content"] for choice in reply.json()["choices"]]


def test_defaults_apply_until_the_request_sets_its_own(chat_with):
    chat = chat_with(max_new_tokens=6, min_new_tokens=2, stop_strings="!", num_return_sequences=2)
    assert texts(chat(sim_output="abcdefghij")) == ["abcdef"] * 2
    assert texts(chat(sim_output="abc!d", n=1)) == ["abc"]
    assert texts(chat(sim_output="abc!defg?h", n=1, stop="?", max_tokens=20)) == ["abc!defg"]
    assert texts(chat(sim_output="abc", n=1, max_tokens=1)) == ["a"]


def test_suppressed_tokens_never_come_and_allowed_token_ids_narrows_the_rest(chat_with):
    chat = chat_with(suppress_tokens=list(range(0, 256, 2)), max_new_tokens=30)
    assert {token % 2 for token in chat().json()["choices"][0]["token_ids"]} == {1}
    assert set(chat(allowed_token_ids=[70, 71]).json()["choices"][0]["token_ids"]) == {71}
    for ids in ([70], [], [10**6]):
        refusal = chat(allowed_token_ids=ids)
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "allowed_token_ids")
