"""The chart's Serve config, environment, Ray flags and probes, on real Ray nodes that stand in for its pods."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.deploy.support.chart import CHART, Release, needs_helm, on_cpus
from tests.deploy.support.nodes import needs_namespaces
from tests.deploy.support.pods import run_pods

pytestmark = [needs_helm, needs_namespaces, pytest.mark.timeout(1200)]

PROMPT = {"prompt": "The capital of France is", "max_tokens": 4, "temperature": 0}


def render(model, **settings):
    return on_cpus(model, {"disagg": "always", "enable-log-requests": True} | settings)


def test_the_charts_serve_config_gets_its_pods_serves_and_is_updated_in_place(smollm, tmp_path):
    with run_pods(render(smollm), tmp_path) as pods:
        assert pods.wait(lambda: pods.head.get(8265, "/api/version")).status_code == 401  # It wants Ray's token.
        pods.deploy(pods.release)
        pods.wait(lambda: pods.wanted() == {"frontend": 1})
        frontend = pods.start("frontend")
        pods.wait(lambda: pods.wanted() == {"prefill": 1, "decode": 1})
        prefill, decode = pods.start("prefill"), pods.start("decode")
        pods.wait(lambda: all(pod.passes("readiness") for pod in (pods.head, frontend, prefill, decode)))

        with pods.client(frontend) as client:
            reply = client.post("/v1/completions", json=PROMPT, headers={"x-request-id": "mine"}).json()
            workers = client.get("/cluster").json()["workers"]
            assert "kvrelay_ready 1" in client.get("/metrics").text
        assert "Paris" in reply["choices"][0]["text"]
        assert reply["kvrelay"]["transferred_tokens"]
        assert {it["role"]: it["node"] for it in workers} == {"prefill": prefill.address, "decode": decode.address}
        assert frontend.get(8000, "/metrics").status_code == 401
        logged = pods.wait(lambda: [line for line in frontend.log.read_text().splitlines() if '"mine"' in line])
        assert json.loads(logged[0])["request_id"] == "mine"
        assert "hard-stop-after 3600s" in frontend.run("sh", "-c", "cat /tmp/haproxy-serve/*/haproxy.cfg")
        assert int(decode.run("ps", "-o", "ni=", "-p", str(workers[1]["pid"]))) == os.nice(0)

        # A larger pool. Serve wants a second frontend before it stops the first, and the workers stay.
        pods.deploy(render(smollm, decode=2))
        pods.wait(lambda: pods.wanted() == {"frontend": 1, "decode": 1})
        with pods.client(frontend) as client:
            assert client.post("/v1/completions", json=PROMPT).is_success
        frontend = pods.start("frontend")
        pods.wait(lambda: frontend.passes("readiness"))
        with pods.client(frontend) as client:
            *kept, new = client.get("/cluster").json()["workers"]
        assert [(it["node"], it["pid"]) for it in kept] == [(it["node"], it["pid"]) for it in workers]
        assert (new["role"], new["state"]) == ("decode", "starting")


def test_a_new_cluster_with_a_slow_link_never_runs_so_kuberay_keeps_the_old_one(smollm, tmp_path):
    with run_pods(render(smollm, transfer="tcp", require_fast_transfer=True), tmp_path) as pods:
        pods.deploy(pods.release)
        frontend, _, _ = map(pods.start, ("frontend", "prefill", "decode"))
        (status,) = pods.endpoints("llm-status")

        def others_run():
            deployments = pods.application()["deployments"]
            return [deployments.get(name, {}).get("status") for name in ("Controller", "Frontend")] == ["HEALTHY"] * 2

        pods.wait(lambda: others_run() and "TCP" in getattr(status.get(8000, "/health"), "text", ""))
        pods.wait(lambda: "Waiting for fast links" in pods.head.log.read_text())
        assert pods.application()["status"] == "DEPLOYING"
        assert (pods.endpoints("llm"), frontend.passes("liveness")) == ([], True)

        pods.deploy(render(smollm, transfer="tcp"))
        pods.scale_until(lambda: pods.application()["status"] == "RUNNING" and pods.endpoints("llm"))


@pytest.mark.skipif(not shutil.which("setcap"), reason="needs setcap")
def test_with_rdma_ray_starts_as_a_plain_user_who_may_pin_memory_and_finds_the_driver():
    container = Release("--set", "model=m,rdma.resource=rdma/hca").container("decode")
    dockerfile = (CHART.parents[1] / "Dockerfile").read_text()
    (step,) = set(re.findall(r"^RUN (cp /usr/bin/setpriv.*?)\n\n", dockerfile, re.M | re.S))  # Both targets have it.
    with tempfile.TemporaryDirectory() as folder:  # pytest's own are closed to other users.
        Path(folder).chmod(0o755)
        subprocess.run(step.replace("/usr/local/bin", folder), shell=True, check=True)
        env = {"PATH": f"{folder}:{os.environ['PATH']}", "LD_LIBRARY_PATH": "/driver"}
        env["KUBERAY_GEN_RAY_START_CMD"] = "cat '/proc/self/status' /proc/self/environ"
        runtime = ["setpriv", "--reuid=1000", "--regid=1000", "--clear-groups", "--bounding-set=-all,+ipc_lock"]
        seen = subprocess.check_output([*runtime, *container["command"], *container["args"]], env=env, text=True)
    assert f"CapEff:\t{1 << 14:016x}" in seen  # IPC_LOCK alone.
    assert "Uid:\t1000\t1000" in seen
    assert "LD_LIBRARY_PATH=/driver\0" in seen
