"""Three Ray nodes on a network of their own."""

import httpx
import pytest

from kvrelay.benchmarks.harness.server import serve
from kvrelay.core.checkpoints.hub import fetch_checkpoint, fetch_weights
from tests.deploy.support.nodes import ADDRESS, needs_namespaces, ray_nodes
from tests.support.clients import Stream, kvrelay, wait_for, wait_for_restart, wait_until_idle, workers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
STORY = {"prompt": "Once upon a time there was a little dragon. " * 20, "temperature": 0, "ignore_eos": True}
ON_CLUSTER = ["--ray-address", ADDRESS]

pytestmark = [needs_namespaces, pytest.mark.timeout(900)]


def test_kv_crosses_nodes_behind_serve_and_a_reply_outlives_a_node():
    fetch_weights(fetch_checkpoint(MODEL))
    with ray_nodes() as nodes:
        nodes.add("--num-cpus=0", "--include-dashboard=false", "--labels=pool=head")
        giver = nodes.add("--num-cpus=1", "--labels=pool=prefill")
        taker = nodes.add("--num-cpus=1", "--labels=pool=decode")
        flags = "--prefill-labels pool=prefill --decode-labels pool=decode --frontend-labels pool=head --kv-blocks 256"
        with serve(
            MODEL, *ON_CLUSTER, *flags.split(), "--disagg", "always", "--transfer", "nixl", "--no-api-key"
        ) as server:
            prefill, decode = workers(server)
            assert (prefill["node"], decode["node"]) == (giver, taker)
            assert any("haproxy" in name for name in nodes.process_names())
            assert "not on its fast path" not in server.log.read_text()

            before = nodes.bytes_sent(giver)
            whole = Stream(server, **STORY, max_tokens=60).read()
            report = whole.chunks[-1]["kvrelay"]
            assert report["transport"] == "nixl" and report["transferred_tokens"] >= 200
            assert nodes.bytes_sent(giver) - before > 200 * 46080  # The KV of a token.
            assert len(whole.response.headers.get_list("x-request-id")) == 1
            assert "between nodes" in kvrelay("doctor", *ON_CLUSTER).stdout

            stream = Stream(server, **STORY, max_tokens=60).read(5)
            nodes.lose(taker)
            assert stream.read().text == whole.text and stream.done
            assert stream.chunks[-1]["kvrelay"]["migrations"] == 1

            # The operator is told what is missing, and the worker comes back when there is a node for it.
            wait_for(lambda: "pool=decode" in (httpx.get(f"{server.url}/cluster").json()["warning"] or ""), 180)
            spare = nodes.add("--num-cpus=1", "--labels=pool=decode")
            assert wait_for_restart(server, decode | {"pid": None})["node"] == spare
            again = Stream(server, **STORY, max_tokens=60, cache_salt="new").read()
            assert again.text == whole.text and again.chunks[-1]["kvrelay"]["transport"] == "nixl"
            wait_until_idle(server)
        assert server.process.returncode == 0
        wait_for(
            lambda: (
                not [
                    it
                    for it in nodes.process_names()
                    if it.startswith("ray::") and "IDLE" not in it and "Agent" not in it
                ]
            )
        )


def test_each_worker_gets_a_gpu_of_its_own_and_sees_its_peers():
    """Ray is only told that there are GPUs, so the workers must be told to compute on the CPU."""
    fetch_checkpoint(MODEL)
    with ray_nodes() as nodes:
        nodes.add("--num-cpus=2", "--num-gpus=2", "--include-dashboard=false")
        assert "Ray has given a worker GPU" in kvrelay("doctor", *ON_CLUSTER, status=1).stderr
        on_cpu = ["--device", "cpu", "--prefill-resources", "GPU=1", "--decode-resources", "GPU=1"]
        report = kvrelay("doctor", *ON_CLUSTER, *on_cpu).stdout
        assert "sees GPUs 0,1" in report and "sees GPUs 1,0" in report

        flags = [MODEL, *ON_CLUSTER, "--load-format", "dummy", "--ingress", "direct"]
        refusal = kvrelay("serve", *flags, "--decode", "2", status=1).stderr
        assert "1 decode worker(s) have no place. Each needs 1 GPU. The 1 node(s) have 2 GPU in all" in refusal
        assert "None of the cluster's 1 node(s)" in kvrelay("serve", *flags, "--decode-labels", "a=b", status=1).stderr
        assert "Ray refuses" in kvrelay("serve", *flags, "--decode-labels", "a b=c", status=1).stderr


def test_the_apis_key_does_not_resize_a_cluster_and_a_new_command_adopts_what_a_killed_one_left(monkeypatch):
    fetch_checkpoint(MODEL)
    flags = [*ON_CLUSTER, "--engine", "sim", "--api-key", "k", "--ingress", "direct", "--port", "8123"]
    key = {"x-api-key": "k"}
    with ray_nodes() as nodes:
        nodes.add("--num-cpus=1", "--include-dashboard=false")
        with serve(MODEL, *flags) as first:
            with monkeypatch.context() as stranger:
                stranger.setenv("RAY_AUTH_TOKEN", "k")
                assert "wants its token" in kvrelay("scale", *ON_CLUSTER, "--decode", "2", status=1).stderr
            assert "runs here already" in kvrelay("serve", MODEL, *flags, status=1).stderr
            kvrelay("scale", *ON_CLUSTER, "--decode", "2")
            pids = [worker["pid"] for worker in workers(first, **key)]
            first.process.kill()
            wait_for(lambda: "has no controller" in kvrelay("scale", *ON_CLUSTER, "--decode", "2", status=1).stderr, 90)
            with serve(MODEL, *flags) as second:
                assert [worker["pid"] for worker in workers(second, **key)] == pids and len(pids) == 3
