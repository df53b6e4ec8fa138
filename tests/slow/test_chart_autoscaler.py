"""Ray's own autoscaler, as the chart's sidecar runs it, against a real API server. Only the operator is a stand-in."""

import copy
import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress

import psutil
import pytest

from tests.deploy.support import kuberay
from tests.deploy.support.api_server import api_server, needs_api_server
from tests.deploy.support.chart import Release, simulated
from tests.deploy.support.nodes import needs_namespaces
from tests.deploy.support.pods import OUTSIDE, run_pods
from tests.deploy.support.traffic import steady_traffic

pytestmark = [needs_api_server, needs_namespaces, pytest.mark.timeout(1200)]

ACCOUNT = "/run/secrets/kubernetes.io/serviceaccount"


class Operator:
    """Keeps the pods in step with the RayCluster, which the autoscaler patches."""

    def __init__(self, api, pods):
        self._api, self._pods = api, pods
        spec = copy.deepcopy(pods.release.cluster)
        for group in spec["workerGroupSpecs"]:
            group["scaleStrategy"] = {}  # As Go writes it. The autoscaler can only replace it.
        cluster = {"apiVersion": "ray.io/v1", "kind": "RayCluster", "metadata": {"name": kuberay.CLUSTER}, "spec": spec}
        api.kubectl("create", "-f", "-", document=cluster)
        self._register(pods.head)

    def run_until(self, condition):
        self._pods.wait(lambda: self._reconcile() or condition(), 400)

    def _reconcile(self):
        for group in self._api.get(kuberay.NAMESPACE, "raycluster", kuberay.CLUSTER)["spec"]["workerGroupSpecs"]:
            name = group["groupName"]
            for pod in self._pods.of(name):
                if pod.name in group["scaleStrategy"].get("workersToDelete", ()):
                    self._api.kubectl("delete", "pod", pod.name, "--force")
                    pod.delete()
            for _ in range(group["replicas"] - len(self._pods.of(name))):
                self._pods.start(name, self._register)

    def _register(self, pod):
        labels = {"ray.io/cluster": kuberay.CLUSTER, "ray.io/group": pod.env["RAY_NODE_TYPE_NAME"]}
        labels["ray.io/node-type"] = "head" if pod.group == "head" else "worker"
        document = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": pod.name, "labels": labels}}
        self._api.kubectl("create", "-f", "-", document=document | {"spec": pod.spec})
        status = {"phase": "Running", "containerStatuses": [{"name": "ray", "state": {"running": {}}}]}
        self._api.kubectl("patch", "pod", pod.name, "--subresource=status", "-p", json.dumps({"status": status}))


@contextmanager
def sidecar(api, pods, log):
    """Yields the container's first process."""
    pods.head.run("mkdir", "-p", ACCOUNT)
    pods.head.run("cp", api.certificate, f"{ACCOUNT}/ca.crt")
    pods.head.run("tee", f"{ACCOUNT}/token", input=api.token)
    command, variables = kuberay.autoscaler_container(pods.release, pods.head.name)
    variables |= {"KUBERNETES_SERVICE_HOST": api.address, "KUBERNETES_SERVICE_PORT_HTTPS": str(api.port)}
    apart = [*pods.head.entrance(), "unshare", "--pid", "--mount-proc", "--kill-child"]
    with log.open("w") as output:
        process = psutil.Popen([*apart, *command], env=pods.environment(variables), stdout=output, stderr=output)
    (first,) = pods.wait(lambda: [it for it in process.children(recursive=True) if it.name() == "bash"][:1])
    try:
        yield first
        first.terminate()
        assert process.wait(30) == 0
    finally:
        with suppress(psutil.Error):
            first.kill()


def autoscalers(first):
    with suppress(psutil.Error):
        return [it for it in first.children() if "kuberay-autoscaler" in it.cmdline()]
    return []


def test_pods_follow_the_workers_even_after_the_autoscaler_is_killed(smollm, tmp_path):
    release = simulated(smollm, {"prefill": 0, "ray": {"idleTimeoutSeconds": 45}})
    log = tmp_path / "autoscaler.log"
    with run_pods(release, tmp_path) as pods, api_server(tmp_path, OUTSIDE) as api, ExitStack() as stack:
        operator = Operator(api, pods)
        first = stack.enter_context(sidecar(api, pods, log))
        pods.deploy(release)
        operator.run_until(lambda: pods.application()["status"] == "RUNNING" and pods.endpoints("llm"))

        (autoscaler,) = autoscalers(first)
        assert autoscaler.memory_info().rss < int(first.environ()["MEMORY_LIMIT_KIB"]) * 1024 / 2
        autoscaler.kill()

        def scale(count):
            command = [*pods.head.entrance(), "kvrelay", "scale", f"--decode={count}", "--ray-address=auto"]
            with subprocess.Popen(command, env=pods.head.env) as process:
                operator.run_until(lambda: process.poll() is not None)
            assert process.returncode == 0
            operator.run_until(lambda: [it["state"] for it in pods.cluster()["workers"]] == ["ready"] * count)

        with steady_traffic(pods):
            scale(2)
            both = pods.of("decode")
            scale(1)
            operator.run_until(lambda: [pod.is_running for pod in both].count(True) == 1)
        assert len(pods.of("decode")) == len(pods.of("frontend")) == 1
        assert "has ended, so it is restarted" in log.read_text()


def test_the_sidecar_replaces_an_autoscaler_that_nears_the_memory_limit(tmp_path):
    """Ray's needs less than any limit that the chart takes, so a program that keeps growing stands in for it."""
    command, variables = kuberay.autoscaler_container(Release("--set", "model=m,ray.autoscalerMemory=500Mi"), "head")
    (leak := tmp_path / "leak.py").write_text(
        "import time\nheld = []\nfor _ in range(60):\n    held.append(b'x' * 2**23)\n    time.sleep(0.2)\n"
    )
    env = {"PATH": os.environ["PATH"], "MEMORY_LIMIT_KIB": variables["MEMORY_LIMIT_KIB"]}
    env["KUBERAY_GEN_AUTOSCALER_START_CMD"] = f"{sys.executable} {leak}"
    apart = ["unshare", "--pid", "--mount-proc", "--kill-child"]
    with subprocess.Popen([*apart, *command], env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            lines = [process.stdout.readline() for _ in range(2)]
        finally:
            process.kill()
    for line in lines:
        assert 375 <= int(re.match(r"The autoscaler holds (\d+) MiB", line)[1]) < 500
