"""The chart against a real Kubernetes API server on loopback, with KubeRay's CRDs. No operator and no pod runs."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack, suppress

import pytest

from tests.deploy.chart import CHART, FULL, SHARED, Refused, helm

CRDS = CHART.parents[3] / "shared/data/kuberay"
PROGRAMS = ["helm", "kubectl", "kube-apiserver", "etcd", "openssl"]

pytestmark = pytest.mark.skipif(
    not (CRDS.is_dir() and all(map(shutil.which, PROGRAMS))), reason=f"needs KubeRay's CRDs and {', '.join(PROGRAMS)}"
)


class Kubernetes:
    def __init__(self, folder):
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


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def monitoring_crd(kind, version):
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


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    port, *etcd_ports = free_ports(3)
    clients, peers = (f"http://127.0.0.1:{one}" for one in etcd_ports)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", folder / "key", "2048"], check=True, capture_output=True)
    commands = [
        f"etcd --data-dir etcd --listen-client-urls {clients} --advertise-client-urls {clients} "
        f"--listen-peer-urls {peers}",
        f"kube-apiserver --etcd-servers {clients} --bind-address 127.0.0.1 --advertise-address 127.0.0.1 "
        f"--secure-port {port} --cert-dir . --token-auth-file tokens --endpoint-reconciler-type none "
        "--service-account-key-file key --service-account-signing-key-file key --service-account-issuer test "
        "--service-cluster-ip-range 10.96.0.0/24 --disable-admission-plugins ServiceAccount,RuntimeClass",
    ]
    api = Kubernetes(folder)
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

        authority = f"--certificate-authority={folder / 'apiserver.crt'}"
        retry("config", "set-cluster", "test", f"--server=https://127.0.0.1:{port}", authority)
        api.kubectl("config", "set-credentials", "test", f"--token={token}")
        api.kubectl("config", "set-context", "test", "--cluster=test", "--user=test")
        api.kubectl("config", "use-context", "test")
        retry("get", "--raw", "/readyz")
        api.kubectl("create", "-f", CRDS)
        for kind, version in (("ScrapeConfig", "v1alpha1"), ("PrometheusRule", "v1")):
            api.kubectl("create", "-f", "-", document=monitoring_crd(kind, version))
        retry("get", "rayservices,scrapeconfigs,prometheusrules")
        yield api


@pytest.fixture
def namespace(kubernetes):
    name = f"test-{secrets.token_hex(4)}"
    kubernetes.kubectl("create", "namespace", name)
    return name


def test_a_model_alone_installs_and_upgrades_and_keeps_its_secrets(kubernetes, namespace):
    kubernetes.kubectl("label", "namespace", namespace, "pod-security.kubernetes.io/enforce=restricted")
    kubernetes.helm("install", namespace, "--set", "model=org/model")
    kubernetes.check_strictly(namespace)
    before = kubernetes.get(namespace, "secret", "kvrelay-generated")["data"]
    assert len({before["auth_token"], before["api-key"]}) == 2

    kubernetes.helm("upgrade", namespace, "--reset-then-reuse-values", "--set", "decode=3")
    assert "decode: 3" in kubernetes.get(namespace, "rayservice", "kvrelay")["spec"]["serveConfigV2"]
    assert kubernetes.get(namespace, "secret", "kvrelay-generated")["data"] == before

    kubernetes.helm("upgrade", namespace, "--reset-then-reuse-values", "--set", "api-key=new,ray.suspend=true")
    assert kubernetes.get(namespace, "secret", "kvrelay-generated")["data"] == before | {"api-key": "bmV3"}
    assert kubernetes.get(namespace, "rayservice", "kvrelay")["spec"]["suspend"]


def test_full_values_install_and_upgrade(kubernetes, namespace):
    kubernetes.helm("install", namespace, "-f", FULL)
    kubernetes.check_strictly(namespace)
    kinds = "rayservice,service,ingress,networkpolicy,pdb,pvc,configmap,scrapeconfig,prometheusrule"
    assert len({one["kind"] for one in kubernetes.get(namespace, kinds)["items"]}) == len(kinds.split(","))

    kubernetes.helm("upgrade", namespace, "-f", FULL, "--set-string", "image.tag=8")
    assert "registry.example/kvrelay:8" in json.dumps(kubernetes.get(namespace, "rayservice", "kvrelay"))

    kubernetes.helm("upgrade", namespace, "-f", SHARED)
    kubernetes.check_strictly(namespace)
    assert kubernetes.get(namespace, "ingress,networkpolicy,pdb")["items"] == []


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ("decode=-1", "decode"),
        ("replicas=2", "replicas"),
        ("pods.decode.affinity.nodeAfinity.a=b", "nodeAfinity"),
        ("ray.gcsFaultTolerance.redisAdress=redis", "redisAdress"),
        ("ray.gcsFaultTolerance.backend=etcd", "backend"),
    ],
)
def test_a_bad_upgrade_is_refused_and_changes_nothing(kubernetes, namespace, values, message):
    if message in ("nodeAfinity", "redisAdress") and helm("version", "--short").startswith("v3"):
        pytest.skip("Helm 3 only warns of an unknown field in a custom resource")
    kubernetes.helm("install", namespace, "--set", "model=m")
    before = kubernetes.get(namespace, "rayservice", "kvrelay")["spec"]
    with pytest.raises(Refused, match=message):
        kubernetes.helm("upgrade", namespace, "--reset-then-reuse-values", "--set", values)
    assert kubernetes.get(namespace, "rayservice", "kvrelay")["spec"] == before
