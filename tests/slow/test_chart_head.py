"""The chart's head pod, away for a while and replaced."""

import shutil
import subprocess
import time

import pytest

from tests.deploy.support.chart import needs_helm, simulated
from tests.deploy.support.nodes import needs_namespaces
from tests.deploy.support.pods import OUTSIDE, Pod, run_pods
from tests.deploy.support.traffic import steady_traffic

pytestmark = [needs_helm, needs_namespaces, pytest.mark.timeout(1200)]


def workers(pods, frontend):
    with pods.client(frontend) as client:
        return {it["id"]: it["pid"] for it in client.get("/cluster").json()["workers"] if it["state"] == "ready"}


def add_a_worker(pods, frontend, traffic):
    before = workers(pods, frontend)
    scale = [*pods.head.entrance(), "kvrelay", "scale", "--ray-address=auto"]
    # A new controller refuses until it has adopted the cluster.
    pods.wait(lambda: subprocess.run([*scale, "--decode=1"], env=pods.head.env).returncode == 0)
    with subprocess.Popen([*scale, "--decode=2"], env=pods.head.env) as process:
        pods.scale_until(lambda: process.poll() is not None and len(workers(pods, frontend)) == 2, 300)
    assert process.returncode == 0
    assert workers(pods, frontend).items() > before.items()
    pods.wait(lambda: traffic.workers_since(0) == workers(pods, frontend).keys())
    assert "has died" not in frontend.log.read_text()  # Serve would have replaced the frontend, and hidden that.


def test_frontends_hear_of_new_workers_after_the_head_was_away(smollm, tmp_path):
    with run_pods(simulated(smollm, {"prefill": 0}), tmp_path) as pods:
        pods.install()
        (frontend,) = pods.of("frontend")
        with steady_traffic(pods, services=["llm"]) as traffic:
            # Ray remembers a name until its actor dies. Only then does a frontend ask the head for it.
            (controller,) = [it for it in pods.head.processes() if it.name().startswith("ray::Controller")]
            controller.kill()
            time.sleep(0.5)
            with pods.head.frozen():
                time.sleep(12)  # Under KubeRay, a look-up times out after 5 s.
            add_a_worker(pods, frontend, traffic)


@pytest.mark.skipif(not shutil.which("redis-server"), reason="needs redis-server")
@pytest.mark.parametrize("end", [Pod.kill, Pod.delete])
def test_with_redis_a_new_head_adopts_the_workers(smollm, tmp_path, end):
    password = {"valueFrom": {"secretKeyRef": {"name": "redis", "key": "password"}}}
    ray = {"gcsFaultTolerance": {"redisAddress": f"{OUTSIDE}:6379", "redisPassword": password}}
    redis = ["redis-server", "--bind", OUTSIDE, "--requirepass", "sesame", "--save", ""]
    release = simulated(smollm, {"prefill": 0, "ray": ray})
    with run_pods(release, tmp_path, {"redis": {"password": "sesame"}}, beside=redis) as pods:
        pods.install()
        (frontend,) = pods.of("frontend")
        before = workers(pods, frontend)
        with steady_traffic(pods, services=["llm"]) as traffic:
            end(pods.head)
            pods.wait(lambda: not pods.head.is_running)
            time.sleep(10)
            pods.head = pods.start("head")
            pods.wait(lambda: pods.head.get(8265, "/api/version"))
            pods.wait(lambda: (answer := pods.head.get(8000, "/health")) is not None and answer.is_success)
            pods.wait(lambda: pods.application()["status"] == "RUNNING")
            assert workers(pods, frontend) == before
            add_a_worker(pods, frontend, traffic)
