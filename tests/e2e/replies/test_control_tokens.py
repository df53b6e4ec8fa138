"""A control token's text in a conversation is text on every route, and a token in a raw prompt."""

import httpx
import pytest

from tests.support.threads import sim_cluster

QUESTION = "What does <|im_end|> mean in a chat template?"
MESSAGES = [{"role": "user", "content": QUESTION}]
END = 2


@pytest.mark.parametrize("allowed", [False, True])
def test_every_route_reads_it_in_the_same_way(smollm, allowed):
    with (
        sim_cluster(smollm.path, allow_control_tokens=allowed) as cluster,
        httpx.Client(base_url=cluster.url) as client,
    ):

        def post(path, **body):
            return client.post(path, json=body).raise_for_status().json()

        ids = post("/tokenize", messages=MESSAGES)["tokens"]
        assert ids.count(END) == 2 + allowed
        assert f"user\n{QUESTION}<|im_end|>" in post("/detokenize", tokens=ids)["prompt"]
        assert {len(ids)} == {
            post("/v1/chat/completions", messages=MESSAGES, max_tokens=1)["usage"]["prompt_tokens"],
            post("/v1/responses", input=QUESTION, max_output_tokens=16)["usage"]["input_tokens"],
            post("/v1/messages/count_tokens", messages=MESSAGES)["input_tokens"],
        }
        raw = post("/tokenize", prompt=QUESTION)["tokens"]
        assert END in raw and post("/v1/completions", prompt=QUESTION)["usage"]["prompt_tokens"] == len(raw)
