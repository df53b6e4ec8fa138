"""What an engine in another process may choose or lack: its block size, parts of its sampler, an early first token."""

import json

import httpx
import pytest
from msgspec.structs import replace

from kvrelay.core.protocol import wire
from kvrelay.core.protocol.membership import SamplingLimits, Version
from kvrelay.frontend.preprocessing.served_model import ServedModel
from kvrelay.router.dispatch import Dispatcher
from tests.support.checkpoints import QWEN, make_checkpoint
from tests.support.threads import sim_cluster

HELLO = [{"role": "user", "content": "Hi"}]
BODIES = {
    "completions": {"prompt": "Hi", "max_tokens": 4},
    "chat/completions": {"messages": HELLO, "max_tokens": 4},
    "responses": {"input": "Hi", "max_output_tokens": 16},
    "messages": {"messages": HELLO, "max_tokens": 4},
}
LIMITS = SamplingLimits(0.01, 2, 1, 2, 3, {"min_p": "it decodes speculatively", "score_prompt": "no scores."})


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """The workers have blocks of 4 tokens, and the frontend's settings say 16."""
    folder = make_checkpoint(tmp_path_factory.mktemp("limits"), "qwen3", QWEN, ["<tool_call>"])
    (folder / "generation_config.json").write_text(json.dumps({"min_p": 0.05}))
    with sim_cluster(folder, block_size=4, disagg="always") as cluster:
        launch, replica = cluster.launch, cluster.frontends[0].replica
        config = launch.config.model_copy(update={"block_size": 16})
        replica.add_version(1, ServedModel(config, launch.checkpoint, launch.tokenizer_folder))
        limits = replace(cluster.membership.versions[0].limits, sampling=LIMITS)
        cluster.membership.workers = [replace(it, worker_set=1) for it in cluster.membership.workers]
        for known in (None, limits):
            cluster.membership.versions = [Version(1, 1, known)]
            cluster.publish()
        cluster.on_loop(replica.wait_until_connected(30))
        yield cluster


def ask(cluster, route="completions", **fields):
    body = {"model": cluster.launch.config.model_name, "min_p": 0} | BODIES[route] | fields
    return httpx.post(f"{cluster.url}/v1/{route}", json=body, timeout=60)


def test_the_router_finds_a_prefix_in_blocks_of_the_workers_size(cluster):
    counts = cluster.frontends[0].replica.routers.counts
    replies = [ask(cluster, prompt=[7] * 10).json() for _ in range(2)]
    assert replies[1]["usage"]["prompt_tokens_details"]["cached_tokens"] == 8
    assert counts.decisions["remote", "longest"] == 1


@pytest.mark.parametrize("route", BODIES)
def test_what_the_sampler_cannot_take_is_refused_by_name_before_a_stream_opens(cluster, route):
    for fields, words in [
        ({"temperature": 2.5}, "temperature is 2.5, and this server's engine takes at most 2."),
        ({"temperature": 0.001}, "temperature is 0.001, and this server's engine takes 0, or at least 0.01."),
        ({"frequency_penalty": -1.5}, "frequency_penalty is -1.5, and this server's engine takes -1 to 1."),
        ({"logit_bias": {"1": 1, "2": 1, "3": 1}}, "logit_bias has 3 entries"),
        ({"min_tokens": 1, "stop_token_ids": [1, 2, 3]}, "min_tokens works with at most 3 stop tokens"),
        ({"min_p": 0.1}, "min_p is not supported by this server's engine: it decodes speculatively."),
    ]:
        reply = ask(cluster, route, stream=True, **fields)
        message = reply.json()["error"]["message"]
        assert reply.status_code == 400 and words in message and "defaults" not in message
    at_the_limits = {"temperature": 2, "presence_penalty": 1, "logit_bias": {"1": 1, "2": 1}}
    assert ask(cluster, route, stop_token_ids=[1, 2, 3], **at_the_limits).status_code == 200


def test_a_refusal_says_when_the_value_is_the_models_default(cluster):
    error = ask(cluster, min_p=None).json()["error"]
    assert error["param"] == "min_p" and "comes from the model's defaults" in error["message"]


def test_the_frontends_own_bias_against_calls_never_gets_a_request_refused(cluster):
    tools = [{"type": "function", "function": {"name": "f"}}]
    reply = ask(cluster, "chat/completions", tools=tools, tool_choice="none", logit_bias={"1": 1, "2": 1})
    assert reply.status_code == 200


def test_scoring_a_prompt_is_refused_as_echo(cluster):
    assert ask(cluster, echo=True, logprobs=1).json()["error"]["param"] == "echo"
    assert ask(cluster, echo=True).status_code == 200


def test_a_transfer_that_the_first_token_waited_for_is_not_taken_from_the_decode(cluster, monkeypatch):
    accept = Dispatcher._accept

    def after_a_transfer(self, state, output, now):
        output.report = wire.Report(0, 0.0, "w0", "nixl", 2, transfer_ms=1e6, waited_for_kv=True)
        accept(self, state, output, now)

    monkeypatch.setattr(Dispatcher, "_accept", after_a_transfer)
    report = ask(cluster, max_tokens=200, ignore_eos=True).json()["kvrelay"]
    assert report["queue_ms"] == 0 < report["transfer_ms"] and report["decode_ms"] > 0
