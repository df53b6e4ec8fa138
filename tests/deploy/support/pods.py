"""Does the kubelet's part for a rendered chart, without containers: a pod is a Ray node in namespaces of its own.

They share a bridge that has no way out. It needs root.
"""

import ctypes
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from base64 import b64decode
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx
import psutil
import yaml

from tests.deploy.support import kuberay
from tests.support.paths import ROOT

OUTSIDE = "10.77.0.1"  # The test's own address.
_HEAD_CLUSTER_IP = "10.77.0.250"
_CLONE_NEWNET = 0x40000000
_OWN_FOLDERS = ["/dev/shm", "/run", "/tmp/ray", "/tmp/haproxy-serve"]


@dataclass(eq=False)
class Pod:
    name: str
    group: str
    address: str
    process: subprocess.Popen
    env: dict
    log: Path
    spec: dict
    is_deleted: bool = False

    @property
    def container(self):
        return self.spec["containers"][0]

    @property
    def is_running(self):
        return self.process.poll() is None

    def get(self, port, path, **options):
        """None if nothing answers."""
        with suppress(httpx.TransportError):
            return httpx.get(f"http://{self.address}:{port}{path}", trust_env=False, timeout=30, **options)
        return None

    def passes(self, kind):
        """One try of its "readiness" or "liveness" probe."""
        probe = self.container[f"{kind}Probe"]
        if "httpGet" in probe:
            return (answer := self.get(**probe["httpGet"])) is not None and answer.is_success
        with suppress(subprocess.SubprocessError, psutil.Error, IndexError):
            self.run(*probe["exec"]["command"], stderr=subprocess.DEVNULL, timeout=30)
            return True
        return False

    def is_ready(self):
        """It takes several failures in a row, and on a busy machine Ray's head fails one now and then."""
        return any(self.passes("readiness") for _ in range(self.container["readinessProbe"]["failureThreshold"]))

    def run(self, *command, **options):
        """As `kubectl exec`."""
        return subprocess.check_output([*self.entrance(), *command], env=self.env, text=True, **options)

    def entrance(self):
        return ["nsenter", f"-t{self._first().pid}", "--net", "--mount", "--uts", "--pid", "--wd"]

    def delete(self):
        """As `kubectl delete pod --wait=false`. It leaves the Services at once."""
        self.is_deleted = True
        deadline = time.monotonic() + self.spec["terminationGracePeriodSeconds"]

        def stop():
            with suppress(subprocess.SubprocessError, psutil.Error, IndexError):
                if hook := self.container.get("lifecycle", {}).get("preStop"):
                    self.run(*hook["exec"]["command"], timeout=deadline - time.monotonic())
            with suppress(subprocess.TimeoutExpired, psutil.Error, IndexError):
                self._first().terminate()
                self.process.wait(max(deadline - time.monotonic(), 2))
            self.kill()

        threading.Thread(target=stop, daemon=True).start()

    def kill(self):
        """The first process of its PID namespace takes the others with it."""
        with suppress(psutil.Error, IndexError):
            if self.is_running:
                self._first().kill()
        self.process.wait()

    def processes(self):
        """All but the first."""
        return self._first().children(recursive=True)

    @contextmanager
    def frozen(self):
        """Its processes answer nothing, and its connections stay open."""
        processes = self.processes()  # `unshare` would stop along with the first.
        try:
            for process in processes:
                with suppress(psutil.Error):
                    process.suspend()
            yield
        finally:
            for process in processes:
                with suppress(psutil.Error):
                    process.resume()

    def _first(self):
        return psutil.Process(self.process.pid).children()[0]


class Pods:
    def __init__(self, release, folder, stack, secrets):
        self.release, self._folder, self._stack = release, folder, stack
        self.secrets = _secrets_of(release) | secrets
        self._volumes = {}  # A folder for each mounted Secret, with the volume's source.
        (folder / "ray_bootstrap_config.yaml").write_text("{}")  # As in the image: see the Dockerfile.
        (folder / "resolv.conf").touch()
        self.all = []
        self.head = self.start("head")

    def of(self, group):
        return [pod for pod in self.all if pod.group == group and pod.is_running and not pod.is_deleted]

    def endpoints(self, service):
        """The pods that one of the chart's Services leads to just now."""
        groups = self.release.selected(self.release.specs("Service")[service]["selector"])
        return [pod for group in groups for pod in self.of(group) if pod.is_ready()]

    def start(self, group, on_launch=lambda pod: None):
        """Another if it fails, as KubeRay would. On a busy machine, Ray does not wait long enough for its agent."""
        for _ in range(5):
            on_launch(pod := self._launch(group))
            self.wait(lambda pod=pod: not pod.is_running or pod.passes("liveness"))
            if pod.is_running:
                return pod
            if "Timed out waiting" not in pod.log.read_text():
                break
        raise AssertionError(f"Ray did not start:\n{pod.log.read_text()[-6000:]}")

    def scale_until(self, condition, timeout_s=600):
        """Starts the pods that Ray's autoscaler asks for, until the condition holds."""

        def step():
            if not (result := condition()):
                for group in Counter(self.wanted()).elements():
                    self.start(group)
                time.sleep(3)
            return result

        return self.wait(step, timeout_s)

    def deploy(self, release):
        """As `helm upgrade` and then KubeRay, for values that start no second cluster. Generated secrets are kept."""
        assert kuberay.compared(release.cluster) == kuberay.compared(self.release.cluster), "It needs a new cluster."
        if release.text != self.release.text:
            for name, entries in _secrets_of(release).items():
                kept = {"auth_token"} if release.gives_keys else entries.keys() - {"tenants.yaml"}
                self.set_secret(name, entries | {key: it for key, it in self.secrets[name].items() if key in kept})
        self.release = release
        self.wait(lambda: self.head.get(8265, "/api/version"))
        self._serve_api("PUT", json=yaml.safe_load(release.ray_service["spec"]["serveConfigV2"]))

    def install(self):
        """KubeRay starts each group's `replicas` at once."""
        self.deploy(self.release)
        for group, spec in self.release.groups.items():
            for _ in range(spec.get("replicas", 0)):
                self.start(group)
        self.wait(lambda: self.application()["status"] == "RUNNING")
        self.wait(lambda: all(pod.passes("readiness") for pod in self.of("frontend")))

    def client(self, pod):
        headers = {"Authorization": f"Bearer {self.api_key()}"}
        return httpx.Client(base_url=f"http://{pod.address}:8000", headers=headers, timeout=120, trust_env=False)

    def cluster(self):
        """/cluster, by way of the status Service."""
        with self.client(self.endpoints("llm-status")[0]) as client:
            return client.get("/cluster").raise_for_status().json()

    def application(self):
        """What KubeRay reads of the Serve application, such as its "status" and "message"."""
        (application,) = self._serve_api("GET").json()["applications"].values()
        return application

    def api_key(self):
        """As the chart's notes tell the user to get it."""
        return self.secrets["llm-generated"]["api-key"]

    def set_secret(self, name, entries):
        """Mounted copies change, and variables do not."""
        self.secrets[name] = entries
        for folder, source in self._volumes.items():
            if source["secretName"] == name:
                _project(entries, source, folder)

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

    def environment(self, variables):
        env = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "HOME": str(self._folder)}
        env |= {"PYTHONPATH": str(ROOT)}
        for name, value in variables.items():
            if isinstance(value, dict):
                value = self.secrets[value["secretKeyRef"]["name"]][value["secretKeyRef"]["key"]]
            env[name] = value
        return env

    def _launch(self, group):
        number = len(self.all) + 2
        name, address = f"{group}-{number}", f"10.77.0.{number}"
        spec, log = self.release.groups[group]["template"]["spec"], self._folder / f"{name}.log"
        command, variables = kuberay.ray_container(self.release, group, name)
        env = self.environment(variables)
        steps = [
            *(f"mount -m -t tmpfs none {folder}" for folder in _OWN_FOLDERS),
            *(f"mount -m --bind -o ro {folder} {path}" for path, folder in self._secret_mounts(name, spec).items()),
            *(f"mount --bind {self._folder / file} /etc/{file}" for file in ("hosts", "resolv.conf")),
            f"hostname {name}",
            "echo; read _",  # Until it has its network.
            f"exec {shlex.join(command)} >&2",
        ]
        # The head's Service is headless unless the chart spells it out.
        cluster_ip = _HEAD_CLUSTER_IP if "headService" in self.release.groups[group] else None
        self._name(address, name, service=(cluster_ip or address) if group == "head" else None)
        unshare = ["unshare", "--net", "--ipc", "--uts", "--pid", "--mount-proc", "--kill-child"]
        with log.open("a") as errors:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
            process = subprocess.Popen([*unshare, "bash", "-ec", "\n".join(steps)], env=env, **pipes)
        self._stack.enter_context(process)
        pod = Pod(name, group, address, process, env, log, spec)
        self._stack.callback(pod.kill)
        assert process.stdout.readline(), log.read_text()
        _ip(f"link add pod{number} up master bridge type veth peer eth0 netns {process.pid}")
        network = f"link set lo up\naddr add {address}/24 dev eth0\nlink set eth0 up\nroute add default dev eth0\n"
        pod.run("ip", "-batch", "-", input=network)
        if cluster_ip:
            pod.run("ip", "addr", "add", f"{cluster_ip}/24", "dev", "eth0")
            for other in filter(lambda it: it.is_running, self.all):
                other.run("ip", "neigh", "flush", cluster_ip)
        process.stdin.write(b"\n")
        process.stdin.close()
        self.all.append(pod)  # Only now, since another thread may probe it.
        return pod

    def _name(self, address, name, service):
        """One hosts file stands in for DNS. A new head gives the address of the head's Service."""
        file = self._folder / "hosts"
        lines = file.read_text().splitlines() if file.exists() else ["127.0.0.1 localhost"]
        if service:
            lines = [line for line in lines if kuberay.HEAD_SERVICE not in line] + [f"{service} {kuberay.HEAD_SERVICE}"]
        with file.open("r+" if file.exists() else "w") as stream:  # In place, and never empty: running pods read it.
            stream.write("\n".join([*lines, f"{address} {name}", ""]))

    def _secret_mounts(self, pod_name, spec):
        """Other volumes are left out."""
        sources = {volume["name"]: volume["secret"] for volume in spec["volumes"] if "secret" in volume}
        mounts = {}
        for mount in spec["containers"][0]["volumeMounts"]:
            if source := sources.get(mount["name"]):
                assert Path(mount["mountPath"]).resolve().is_relative_to("/run"), "It would be made on this machine."
                assert "subPath" not in mount, "The kubelet never updates such a file."
                (folder := self._folder / f"{pod_name}-{mount['name']}").mkdir()
                _project(self.secrets[source["secretName"]], source, folder)
                self._volumes[folder], mounts[mount["mountPath"]] = source, folder
        return mounts

    def _serve_api(self, method, **options):
        headers = {"Authorization": f"Bearer {self.head.env['RAY_AUTH_TOKEN']}"}
        url = f"http://{self.head.address}:8265/api/serve/applications/"
        answer = httpx.request(method, url, headers=headers, trust_env=False, timeout=180, **options)
        assert answer.is_success, answer.text
        return answer


def _secrets_of(release):
    secrets = {name: one["data"] for (kind, name), one in release.objects.items() if kind == "Secret"}
    return {name: {key: b64decode(it).decode() for key, it in data.items()} for name, data in secrets.items()}


def _project(entries, source, folder):
    """As the kubelet does: each file is a link through `..data`, which one rename turns to a new folder."""
    files = {item["path"]: entries[item["key"]] for item in source["items"]} if "items" in source else entries
    new, link = Path(tempfile.mkdtemp(prefix="..", dir=folder)), folder / "..data"
    old = link.resolve() if link.exists() else None
    for path, text in files.items():
        (new / path).write_text(text)
    (folder / "..data_tmp").symlink_to(new.name)
    (folder / "..data_tmp").replace(link)
    for path in files:
        with suppress(FileExistsError):
            (folder / path).symlink_to(f"..data/{path}")
    if old:
        shutil.rmtree(old)


@contextmanager
def run_pods(release, folder, secrets=None, beside=None):
    """Starts the head. Until the end, the calling thread and those it starts are on the pods' network and no other.

    `secrets` are the user's own, as {name: {entry: text}}. `beside` is the command of a server that the pods need.
    """
    libc = ctypes.CDLL(None, use_errno=True)
    with ExitStack() as stack:
        outside = stack.enter_context(Path("/proc/thread-self/ns/net").open())
        if libc.unshare(_CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), "Cannot make a network namespace")
        stack.callback(libc.setns, outside.fileno(), _CLONE_NEWNET)
        _ip(f"link set lo up\nlink add bridge up type bridge\naddr add {OUTSIDE}/24 dev bridge")
        if beside:
            stack.callback(stack.enter_context(subprocess.Popen(beside, cwd=folder, stdout=subprocess.DEVNULL)).kill)
        yield Pods(release, folder, stack, secrets or {})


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
