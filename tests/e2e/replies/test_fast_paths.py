"""The short cuts that tokens take change no byte of a reply."""

import re

import httpx
import pytest

from kvrelay.frontend.api.openai.encoder import OpenAIEncoder
from kvrelay.frontend.generation.choice import Choice
from kvrelay.frontend.http import uvicorn_internals
from kvrelay.frontend.http.uvicorn_internals import StreamWriter
from tests.support.checkpoints import CALL, HI, QWEN, TIDE, make_checkpoint
from tests.support.held_steps import held_stream
from tests.support.threads import sim_cluster

SAID = 'Say "é"\\\n\x7f潮 🌊 now'
THOUGHT = f"<think>{SAID}</think>{SAID}"
CHAT = {"messages": HI, "sim_output": THOUGHT, "max_tokens": 300}
VARYING = re.compile(
    r'[0-9a-f]{32}|"(\w+_ms|created|\w+_at|cache\w+|device|\w+put_tokens)":[0-9.]+|"(id|signature)":"[^"]*"'
)
# `message_start` counts the tokens that have come by then, which is a matter of timing.
COUNTED_SO_FAR = re.compile(r'("type":"message_start".*"thinking_tokens":)\d+')


@pytest.fixture(scope="module")
def http(tmp_path_factory):
    folder = make_checkpoint(tmp_path_factory.mktemp("fast"), "qwen3", QWEN)
    with sim_cluster(folder, prefill=0, sim_token_ms=1) as server, httpx.Client(base_url=server.url) as session:
        yield session


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/chat/completions", CHAT | {"stream_options": {"include_usage": True}}),
        ("/v1/chat/completions", CHAT | {"sim_output": THOUGHT + CALL, "tools": [TIDE]}),
        ("/v1/chat/completions", CHAT | {"logprobs": True, "stop": "🌊 n"}),
        ("/v1/chat/completions", CHAT | {"return_token_ids": True}),
        ("/v1/completions", {"prompt": "Hi", "sim_output": THOUGHT, "max_tokens": 300, "echo": True}),
        ("/v1/completions", {"prompt": "Hi", "sim_output": THOUGHT, "max_tokens": 300, "n": 2}),
        ("/v1/messages", CHAT),
        ("/v1/responses", {"input": "Hi", "sim_output": THOUGHT}),
    ],
)
def test_a_stream_is_the_same_through_plain_asgi_with_each_chunk_encoded_in_full(http, monkeypatch, path, body):
    def events():
        # Tokens that come before the stream has opened take no short cut.
        text = COUNTED_SO_FAR.sub(r"\1", held_stream(http, path, body, tokens=1))
        return sorted(VARYING.sub("", text).split("\n\n"), key=lambda event: "n" in body and '"index":1' in event)

    written_at_once, write = [], StreamWriter.write
    monkeypatch.setattr(StreamWriter, "write", lambda *call: written_at_once.append(write(*call)))
    fast = events()
    assert written_at_once

    written_at_once.clear()
    monkeypatch.setattr(uvicorn_internals, "BODY_WRITER", "a name that the app does not know")
    monkeypatch.setattr(OpenAIEncoder, "stream_delta", lambda self, delta: self.stream_in_full(delta))
    monkeypatch.setattr(Choice, "push", Choice._push_through_stages)
    assert events() == fast
    assert not written_at_once
