"""Does KubeRay's part for a rendered chart, without containers: a pod is a Ray node in a network namespace.

They share a bridge that has no way out. It needs root.
"""

import ctypes
import json
import os
import shlex
import subprocess
import sys
import time
from base64 import b64decode
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil

_CLONE_NEWNET = 0x40000000
# Folders of its own, then a pause until it has its network.
_ENTER = "for d in /dev/shm /tmp/ray /tmp/haproxy-serve; do mount -m -t tmpfs none $d; done; echo; read _; exec "


@dataclass
class Pod:
    group: str
    address: str
    process: subprocess.Popen
    env: dict
    log: Path
    container: dict

    def get(self, port, path):
        """None if nothing answers."""
        with suppress(httpx.TransportError):
            return httpx.get(f"http://{self.address}:{port}{path}", trust_env=False, timeout=30)
        return None

    def probe(self, kind):
        return self.get(**self.container[f"{kind}Probe"]["httpGet"])

    def passes(self, kind):
        return (answer := self.probe(kind)) is not None and answer.is_success

    def run(self, *command, **options):
        """As `kubectl exec`."""
        pid = self.process.pid
        enter = ["nsenter", f"-t{pid}", "--net", "--mount", f"--pid=/proc/{pid}/ns/pid_for_children", "--wd"]
        return subprocess.check_output([*enter, *command], env=self.env, text=True, **options)

    def kill(self):
        """The first process of its PID namespace takes the others with it."""
        with suppress(psutil.Error):
            for first in psutil.Process(self.process.pid).children():
                first.kill()
        self.process.wait()


class Pods:
    def __init__(self, release, folder, stack):
        self.release, self._folder, self._stack = release, folder, stack
        self._secrets = {name: one["data"] for (kind, name), one in release.objects.items() if kind == "Secret"}
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # As in the image: see the Dockerfile.
        self.all = []
        self.head = self.start("head")

    def of(self, group):
        return [pod for pod in self.all if pod.group == group and pod.process.poll() is None]

    def start(self, group):
        """Again if it fails, as Kubernetes would. On a busy machine, Ray does not wait long enough for its agent."""
        for _ in range(5):
            pod = self._launch(group)
            self.wait(lambda pod=pod: pod.process.poll() is not None or pod.passes("liveness"))
            if pod.process.poll() is None:
                return pod
            if "Timed out waiting" not in pod.log.read_text():
                break
        raise AssertionError(f"Ray did not start:\n{pod.log.read_text()[-6000:]}")

    def _launch(self, group):
        number, container = len(self.all) + 2, self.release.container(group)
        address, log = f"10.77.0.{number}", self._folder / f"{group}-{number}.log"
        spec = self.release.groups[group]
        flags = {"node-ip-address": address, "num-cpus": container["resources"]["requests"]["cpu"]}
        flags |= spec["rayStartParams"]
        if group == "head":
            command = "ray start --block --head --no-monitor --dashboard-host=0.0.0.0"
        else:
            labels = ",".join(map("=".join, spec["labels"].items()))
            command = f"ray start --block --address={self.head.address}:6379 --labels={labels}"
        command += "".join(f" --{flag}={value}" for flag, value in flags.items())
        env = self._environment(group)
        unshare = ["unshare", "--net", "--ipc", "--pid", "--mount-proc", "--kill-child"]
        process = subprocess.Popen(
            [*unshare, "bash", "-c", f"{_ENTER}{command} >{shlex.quote(str(log))} 2>&1"],
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self._stack.enter_context(process)
        self.all.append(pod := Pod(group, address, process, env, log, container))
        self._stack.callback(pod.kill)
        process.stdout.readline()
        _ip(f"link add pod{number} up master bridge type veth peer eth0 netns {process.pid}")
        steps = f"link set lo up\naddr add {address}/24 dev eth0\nlink set eth0 up\nroute add default dev eth0\n"
        pod.run("ip", "-batch", "-", input=steps)
        process.stdin.close()
        return pod

    def deploy(self, release):
        (file := self._folder / "serve.yaml").write_text(release.ray_service["spec"]["serveConfigV2"])
        self.head.run("serve", "deploy", file)

    def wanted(self):
        """The pods that Ray's autoscaler would start for what has no place now, by group."""
        cluster = json.dumps({"metadata": {"name": "test", "namespace": "test"}, "spec": self.release.cluster})
        return json.loads(self.head.run(sys.executable, "-m", __name__, input=cluster).splitlines()[-1])

    def wait(self, condition, timeout_s=300):
        deadline = time.monotonic() + timeout_s
        while not (result := condition()):
            assert time.monotonic() < deadline, f"The pods' logs are in {self._folder}."
            time.sleep(1)
        return result

    def _environment(self, group):
        token = {"secretKeyRef": {"name": self.release.cluster["authOptions"]["secretName"], "key": "auth_token"}}
        env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": str(self._folder)}
        env |= {"PYTHONPATH": str(Path(__file__).parents[2]), "RAY_AUTH_MODE": "token"}
        env["RAY_ADDRESS"] = f"{'127.0.0.1' if group == 'head' else self.head.address}:6379"
        for name, value in (self.release.env(group) | {"RAY_AUTH_TOKEN": token}).items():
            if isinstance(value, dict):
                value = b64decode(self._secrets[value["secretKeyRef"]["name"]][value["secretKeyRef"]["key"]]).decode()
            env[name] = value
        return env


@contextmanager
def run_pods(release, folder):
    """Starts the head. Until the end, the calling thread is on the pods' network and no other."""
    libc = ctypes.CDLL(None, use_errno=True)
    with ExitStack() as stack:
        outside = stack.enter_context(Path("/proc/thread-self/ns/net").open())
        if libc.unshare(_CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "Cannot make a network namespace")
        stack.callback(libc.setns, outside.fileno(), _CLONE_NEWNET)
        _ip("link set lo up\nlink add bridge up type bridge\naddr add 10.77.0.1/24 dev bridge")
        yield Pods(release, folder, stack)


def _ip(commands):
    subprocess.run(["ip", "-batch", "-"], input=commands + "\n", text=True, check=True)


def _print_wanted():
    from ray._raylet import GcsClient
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
    from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
    from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    config = AutoscalingConfig(_derive_autoscaling_config_from_ray_cr(json.load(sys.stdin)), skip_content_hash=True)
    state = get_cluster_resource_state(GcsClient(address=os.environ["RAY_ADDRESS"]))
    request = SchedulingRequest(
        disable_launch_config_check=True,
        node_type_configs=config.get_node_type_configs(),
        resource_requests=state.pending_resource_requests,
        gang_resource_requests=state.pending_gang_resource_requests,
    )
    wanted = Counter()
    for launch in ResourceDemandScheduler().schedule(request).to_launch:
        wanted[launch.instance_type] += launch.count
    print(json.dumps(wanted))


if __name__ == "__main__":
    _print_wanted()
