"""The chart's worker pods: deleted ones, and a new setting for a worker that is alone."""

import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

from tests.deploy.support.chart import needs_helm, simulated
from tests.deploy.support.nodes import needs_namespaces
from tests.deploy.support.pods import run_pods
from tests.deploy.support.traffic import steady_traffic

pytestmark = [needs_helm, needs_namespaces, pytest.mark.timeout(1200)]


def ready_workers(pods):
    return {it["node"]: it for it in pods.cluster()["workers"] if it["state"] == "ready"}


def test_a_deleted_worker_pod_gets_no_new_request_fails_none_and_is_replaced_at_once(smollm, tmp_path):
    with run_pods(simulated(smollm, {"decode": 2, "disagg": "always", "drain-timeout-s": 20}), tmp_path) as pods:
        pods.install()
        with steady_traffic(pods) as traffic:
            for role in ("decode", "prefill"):
                victim = pods.of(role)[0]
                worker = ready_workers(pods)[victim.address]["id"]
                pods.wait(lambda worker=worker: worker in traffic.workers_since(0))
                victim.delete()
                deleted_at = time.monotonic()
                pods.wait(lambda role=role: pods.wanted() == {role: 1}, 20)  # Its node would last for 30 s.
                pods.wait(lambda victim=victim: not victim.is_running)
                assert worker not in pods.wait(partial(traffic.workers_since, deleted_at + 5))
                new = pods.start(role)
                pods.wait(lambda new=new: new.address in ready_workers(pods))
        assert (len(pods.cluster()["workers"]), pods.wanted()) == (3, {})


def test_a_stream_that_outlasts_its_deleted_pod_moves(smollm, tmp_path):
    script = " ".join(map(str, range(300)))
    values = {"prefill": 0, "decode": 2, "drain-timeout-s": 3, "sim-token-ms": 30}
    with run_pods(simulated(smollm, values), tmp_path) as pods, ThreadPoolExecutor(1) as thread:
        pods.install()
        with pods.client(pods.of("frontend")[0]) as client:
            body = {"prompt": "Count:", "sim_output": script, "max_tokens": 2000}
            answer = thread.submit(client.post, "/v1/completions", json=body)
            (node,) = pods.wait(lambda: [node for node, it in ready_workers(pods).items() if it["running"]])
            (victim,) = [pod for pod in pods.of("decode") if pod.address == node]
            victim.delete()
            pods.wait(lambda: not victim.is_running)
            reply = answer.result().raise_for_status().json()
        assert reply["choices"][0]["text"] == script
        assert reply["kvrelay"]["decode_worker"] == next(iter(ready_workers(pods).values()))["id"]


def test_a_lone_worker_waits_for_one_more_pod_unless_downtime_is_allowed(smollm, tmp_path):
    def upgrade(**values):
        pods.deploy(simulated(smollm, {"prefill": 0} | values))
        pods.wait(lambda: pods.application()["status"] == "DEPLOYING")

    def start_frontends():
        """And no worker pod, as on a cluster with no GPU to spare."""
        for _ in range(pods.wanted().get("frontend", 0)):
            pods.start("frontend")
        return pods.application()["status"]

    def places():
        return [(node, it["pid"]) for node, it in ready_workers(pods).items()]

    with run_pods(simulated(smollm, {"prefill": 0}), tmp_path) as pods:
        pods.install()
        before = places()
        with steady_traffic(pods):
            upgrade(max_num_seqs=8, placement_timeout_s=30)
            pods.wait(lambda: pods.wanted().get("decode") == 1)
            pods.wait(lambda: start_frontends() == "DEPLOY_FAILED")
            assert "allow-downtime" in pods.application()["deployments"]["Rollout"]["message"]
            assert places() == before

        upgrade(**{"max-num-seqs": 8, "allow-downtime": True})
        pods.wait(lambda: start_frontends() == "RUNNING")
        ((node, pid),) = places()
        assert node == before[0][0] and pid != before[0][1]

        with steady_traffic(pods):
            upgrade(max_num_seqs=9)
            pods.scale_until(lambda: pods.application()["status"] == "RUNNING")
        assert [node for node, _ in places()] == [pods.of("decode")[1].address]
