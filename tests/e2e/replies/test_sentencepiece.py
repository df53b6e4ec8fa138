"""Texts and offsets with a tokenizer that puts a dummy space before a text."""

import json

import httpx
import pytest

from tests.support.checkpoints import HI, QWEN
from tests.support.sentencepieces import make_sentencepiece_checkpoint
from tests.support.threads import sim_cluster

MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]


@pytest.fixture(scope="module", params=[True, False], ids=["legacy", "first"])
def post(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sentencepiece")
    make_sentencepiece_checkpoint(folder, QWEN, legacy=request.param, markers=MARKERS, model_type="qwen3")
    with sim_cluster(folder) as cluster, httpx.Client(base_url=cluster.url, timeout=30) as client:

        def post(path, **body):
            reply = client.post(path, json=body)
            assert reply.status_code == 200, reply.text
            if body.get("stream"):
                return [json.loads(line[6:]) for line in reply.text.splitlines() if line.startswith("data: {")]
            return reply.json()

        yield post


def chat(post, output, **body):
    return post("/v1/chat/completions", **{"messages": HI, "sim_output": output} | body)["choices"][0]


def complete(post, prompt, output, **body):
    return post("/v1/completions", prompt=prompt, sim_output=output, **body)["choices"][0]


def test_chat_content_does_not_begin_with_the_dummy_space(post):
    ids = post("/tokenize", prompt="Hello world", add_special_tokens=False, return_token_strs=True)
    choice = chat(post, "Hello world", return_token_ids=True)
    assert ids["token_strs"][0].startswith("▁") and choice["token_ids"][:-1] == ids["tokens"]
    assert choice["message"]["content"] == "Hello world"

    chunks = post("/v1/chat/completions", messages=HI, sim_output="Hello world", stream=True)
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == "Hello world"
    assert post("/v1/messages", messages=HI, max_tokens=50, sim_output="Hello")["content"][0]["text"] == "Hello"
    assert post("/v1/responses", input="Hi", sim_output="Hello")["output"][0]["content"][0]["text"] == "Hello"


@pytest.mark.parametrize("text", ["Hello world", "  Hello", "潮 high", "\nyes"])
@pytest.mark.parametrize("reasoning", ["", "<think>the tide</think>"])
def test_the_tokens_of_the_logprobs_spell_the_content(post, reasoning, text):
    choice = chat(post, reasoning + text, logprobs=True, top_logprobs=1)
    message, entries = choice["message"], choice["logprobs"]["content"]
    assert (message["reasoning"], message["content"]) == ("the tide" if reasoning else None, text)
    assert b"".join(bytes(entry["bytes"]) for entry in entries).decode() == text
    assert all(entry["top_logprobs"][0]["bytes"] == entry["bytes"] for entry in entries)


def test_a_stop_string_does_not_match_the_dummy_space(post):
    assert chat(post, "Hello world", stop=" ")["message"]["content"] == "Hello"
    assert complete(post, "Hello", " world", stop=" ")["text"] == ""


@pytest.mark.parametrize("output", [" world", "s"])
def test_a_continuation_keeps_the_space_that_joins_it(post, output):
    messages = [*HI, {"role": "assistant", "content": "Hello"}]
    choice = chat(post, output, messages=messages, continue_final_message=True, return_token_ids=True)
    assert choice["message"]["content"] == complete(post, "Hello", output)["text"] == output
    assert post("/detokenize", tokens=post("/tokenize", prompt="Hello")["tokens"][1:] + choice["token_ids"][:-1]) == {
        "prompt": "Hello" + output
    }


@pytest.mark.parametrize(("rule", "output"), [({"choice": ["yes", "no"]}, "yes"), ({"regex": " [a-z]+"}, " yes")])
def test_a_reply_under_a_grammar_is_the_text_that_the_grammar_saw(post, rule, output):
    assert chat(post, output, structured_outputs=rule, thinking=False)["message"]["content"] == output
    assert complete(post, "Hello", output, structured_outputs=rule)["text"] == output


@pytest.mark.parametrize("prompt", ["Hello world", " Hello  world", "Hello</s>the <think> tide", "é Hello"])
@pytest.mark.parametrize("as_ids", [False, True])
def test_each_offset_of_an_echo_is_where_its_token_stands(post, prompt, as_ids):
    ids = post("/tokenize", prompt=prompt, add_special_tokens=False)["tokens"]
    choice = complete(post, ids if as_ids else prompt, " is high", echo=True, logprobs=1)
    text, logprobs = choice["text"], choice["logprobs"]
    assert text == (post("/detokenize", tokens=ids)["prompt"] if as_ids else prompt) + " is high"
    placed = list(zip(logprobs["tokens"], logprobs["text_offset"], logprobs["top_logprobs"], strict=True))
    for token, offset, alternatives in placed[not as_ids : -1]:  # Not the tokens that begin and end the sequence.
        assert token.startswith("bytes:") or text.startswith(token, offset)
        assert alternatives is None or token in alternatives
    assert placed[-1][1] == len(text)
