"""`kvrelay.cached_from`: a reply's cached tokens by source, which add up to the count in its usage."""

import json

import pytest

from tests.support.checkpoints import QWEN, make_checkpoint
from tests.support.threads import sim_cluster
from tests.support.tiers import SMALL_POOL, TWO_PEERS, evict_to_host, flush_device, post, pulled_reply

NONE = {"device": 0, "host": 0, "disk": 0, "peer": 0}
BODIES = {
    "/v1/chat/completions": lambda text: {"messages": [{"role": "user", "content": text}]},
    "/v1/completions": lambda text: {"prompt": text},
    "/v1/responses": lambda text: {"input": text},
    "/v1/messages": lambda text: {"messages": [{"role": "user", "content": text}]},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), "qwen3", QWEN)


@pytest.fixture
def server(folder):
    with sim_cluster(folder, **SMALL_POOL) as cluster:
        yield cluster


def hits(server, path="/v1/completions", stream=False, **body):
    """The reply's last `cached_from`, which must add up to its usage's count."""
    if stream and path.endswith("completions"):
        body["stream_options"] = {"include_usage": True}
    text = post(server, path, stream=stream, **body).text
    texts = [line[6:] for line in text.splitlines() if line[:7] == "data: {"] if stream else [text]
    holders = [event.get("response", event) for event in map(json.loads, texts)]
    report, usage = ([it[key] for it in holders if it.get(key)][-1] for key in ("kvrelay", "usage"))
    details = usage.get("prompt_tokens_details") or usage.get("input_tokens_details")
    cached = details["cached_tokens"] if details else usage["cache_read_input_tokens"]
    assert sum(report["cached_from"].values()) == cached
    return report["cached_from"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_every_api_tells_the_device_from_the_host(server, path, stream):
    body = BODIES[path]("a" * 200)
    assert hits(server, path, stream, **body) == NONE
    warm = hits(server, path, stream, **body)
    assert warm["device"] >= 192 and warm == NONE | {"device": warm["device"]}
    flush_device(server)
    assert hits(server, path, stream, **body) == NONE | {"host": warm["device"]}


@pytest.mark.parametrize("stream", [False, True])
def test_each_prompt_counts_once_however_many_choices_it_has(server, stream):
    evict_to_host(server, "a" * 100)
    post(server, prompt="b" * 50)
    prompts = ["c" * 40, "a" * 100, "b" * 50]
    assert hits(server, stream=stream, prompt=prompts, n=3) == NONE | {"device": 48, "host": 96}


def test_a_prefix_from_another_worker_counts_as_a_peers(folder):
    with sim_cluster(folder, **TWO_PEERS) as cluster:
        reply = pulled_reply(cluster)
    assert reply["kvrelay"]["cached_from"] == NONE | {"peer": reply["usage"]["prompt_tokens_details"]["cached_tokens"]}
