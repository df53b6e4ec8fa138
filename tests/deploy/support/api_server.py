"""A real Kubernetes API server with KubeRay's CRDs. No controller runs."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, contextmanager, suppress

import pytest

from tests.deploy.support.chart import CHART, Refused, helm

CRDS = CHART.parents[3] / "shared/data/kuberay"
PROGRAMS = ["helm", "kubectl", "kube-apiserver", "etcd", "openssl"]

needs_api_server = pytest.mark.skipif(
    not (CRDS.is_dir() and all(map(shutil.which, PROGRAMS))), reason=f"needs KubeRay's CRDs and {', '.join(PROGRAMS)}"
)


class Kubernetes:
    def __init__(self, folder, address, port):
        self.address, self.port = address, port
        self.token, self.certificate = secrets.token_hex(), folder / "apiserver.crt"
        self.env = os.environ | {"KUBECONFIG": str(folder / "kubeconfig"), "HOME": str(folder)}

    def kubectl(self, *arguments, document=None):
        command = ["kubectl", *map(str, arguments)]
        result = subprocess.run(command, input=json.dumps(document), capture_output=True, text=True, env=self.env)
        if result.returncode:
            raise Refused(result.stderr)
        return result.stdout

    def get(self, namespace, *what):
        return json.loads(self.kubectl("get", "-n", namespace, *what, "-o", "json"))

    def helm(self, verb, namespace, *arguments):
        return helm(verb, "kvrelay", CHART, "-n", namespace, *arguments, env=self.env)

    def check_strictly(self, namespace):
        """Helm 3 only warns of an unknown field. And a CRD checks a pod's shape, but not what the values mean."""
        manifest = helm("get", "manifest", "kvrelay", "-n", namespace, env=self.env)
        strict = ["-n", namespace, "--dry-run=server", "--validate=strict", "-f", "-"]
        apply = ["kubectl", "apply", "--server-side", "--force-conflicts", *strict]
        subprocess.run(apply, input=manifest, text=True, env=self.env, check=True)
        cluster = self.get(namespace, "rayservice", "kvrelay")["spec"]["rayClusterConfig"]
        for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
            pod = {"apiVersion": "v1", "kind": "Pod", **group["template"]}
            pod["metadata"]["name"] = group.get("groupName", "head")
            self.kubectl("create", *strict, document=pod)


def _free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _monitoring_crd(kind, version):
    """A stand-in for the Prometheus operator's, which takes any fields."""
    group, plural = "monitoring.coreos.com", kind.lower() + "s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{group}"},
        "spec": {
            "group": group,
            "scope": "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [{"name": version, "served": True, "storage": True, "schema": schema}],
        },
    }


@contextmanager
def api_server(folder, address="127.0.0.1"):
    port, *etcd_ports = _free_ports(3)
    api = Kubernetes(folder, address, port)
    clients, peers = (f"http://127.0.0.1:{one}" for one in etcd_ports)
    (folder / "tokens").write_text(f"{api.token},admin,admin,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
    commands = [
        f"etcd --data-dir etcd --listen-client-urls {clients} --advertise-client-urls {clients} "
        f"--listen-peer-urls {peers}",
        f"kube-apiserver --etcd-servers {clients} --bind-address {address} --advertise-address {address} "
        f"--secure-port {port} --cert-dir . --token-auth-file tokens --endpoint-reconciler-type none "
        "--service-account-key-file key --service-account-signing-key-file key --service-account-issuer test "
        "--service-cluster-ip-range 10.96.0.0/24 --disable-admission-plugins ServiceAccount,RuntimeClass",
    ]
    with ExitStack() as stack:
        log = stack.enter_context((folder / "log").open("w"))
        for command in commands:
            process = stack.enter_context(subprocess.Popen(command.split(), cwd=folder, stdout=log, stderr=log))
            stack.callback(process.kill)

        def retry(*arguments):
            while True:
                assert process.poll() is None, (folder / "log").read_text()[-4000:]
                with suppress(Refused):
                    return api.kubectl(*arguments)
                time.sleep(0.5)

        authority = f"--certificate-authority={api.certificate}"
        retry("config", "set-cluster", "test", f"--server=https://{address}:{port}", authority)
        api.kubectl("config", "set-credentials", "test", f"--token={api.token}")
        api.kubectl("config", "set-context", "test", "--cluster=test", "--user=test")
        api.kubectl("config", "use-context", "test")
        retry("get", "--raw", "/readyz")
        api.kubectl("create", "-f", CRDS)
        for kind, version in (("ScrapeConfig", "v1alpha1"), ("PrometheusRule", "v1")):
            api.kubectl("create", "-f", "-", document=_monitoring_crd(kind, version))
        retry("get", "rayservices,rayclusters,scrapeconfigs,prometheusrules")
        yield api
