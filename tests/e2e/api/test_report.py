"""The `kvrelay` object of a reply: every API has it, and its stages add up to the whole."""

import json
import time

import anthropic
import httpx
import pytest

from kvrelay.frontend.monitoring.reply_models import STAGES
from tests.support.checkpoints import HI, QWEN, make_checkpoint
from tests.support.clients import Stream
from tests.support.held_steps import held_after
from tests.support.threads import sim_cluster

BODIES = {
    "/v1/chat/completions": {"messages": HI, "max_tokens": 5},
    "/v1/completions": {"prompt": "a" * 40, "max_tokens": 5},
    "/v1/responses": {"input": "Hi", "max_output_tokens": 16},
    "/v1/messages": {"messages": HI, "max_tokens": 5},
}
ROUNDING_MS = 0.05 * len(STAGES)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("model"), "qwen3", QWEN)


@pytest.fixture(scope="module")
def server(folder):
    with sim_cluster(folder, disagg="always") as cluster:
        yield cluster


def total_ms(report):
    assert all(report[f"{stage}_ms"] >= 0 for stage in STAGES)
    return sum(report[f"{stage}_ms"] for stage in STAGES)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", BODIES)
def test_every_api_reports_what_the_description_says(server, path, stream):
    began = time.monotonic()
    response = httpx.post(server.url + path, json=BODIES[path] | {"stream": stream})
    taken_ms = (time.monotonic() - began) * 1000
    texts = [line[6:] for line in response.text.splitlines() if line[:7] == "data: {"] if stream else [response.text]
    holders = [event.get("response", event) for event in map(json.loads, texts)]
    (report,) = [holder["kvrelay"] for holder in holders if "kvrelay" in holder]
    described = httpx.get(f"{server.url}/openapi.json").json()["components"]["schemas"]["Report"]
    assert list(report) == described["required"]
    assert 0 < total_ms(report) <= taken_ms + ROUNDING_MS


def test_anthropics_sdk_hands_the_report_on(server):
    messages = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0).messages
    assert messages.create(model="", **BODIES["/v1/messages"]).kvrelay["prefill_worker"] == "w0"
    with messages.stream(model="", **BODIES["/v1/messages"]) as stream:
        assert [event.kvrelay["decode_worker"] for event in stream if event.type == "message_delta"] == ["w1"]


def test_a_recomputation_after_a_migration_is_counted_once(folder):
    with sim_cluster(folder, prefill=0, decode=2, sim_token_ms=2, sim_prefill_tokens_per_s=1000) as cluster:
        dispatcher = cluster.frontends[0].replica.routers.dispatchers[0]
        began = time.monotonic()
        with held_after(200):
            stream = Stream(cluster, prompt="a", max_tokens=220).read(200)
            (state,) = dispatcher.states.values()
            cluster.workers[int(state.decode_worker[1:])].loop.stop()
        report = stream.read().chunks[-1]["kvrelay"]
        assert report["migrations"] == 1 and total_ms(report) <= (time.monotonic() - began) * 1000 + ROUNDING_MS
