"""The chart against a real Kubernetes API server on loopback, with KubeRay's CRDs. No operator and no pod runs."""

import json
import secrets
from base64 import b64decode, b64encode

import pytest

from kvrelay.core.tenants import parse_tenants
from tests.deploy.support.api_server import api_server, needs_api_server
from tests.deploy.support.chart import FULL, SHARED, TENANTS, Refused, helm

pytestmark = needs_api_server


@pytest.fixture(scope="module")
def kubernetes(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("kubernetes")) as api:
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

    new = {"api-key": b64encode(b"new").decode(), "api-keys": b64encode(b'["new"]').decode()}
    kubernetes.helm("upgrade", namespace, "--reset-then-reuse-values", "--set", "api-key=new,ray.suspend=true")
    assert kubernetes.get(namespace, "secret", "kvrelay-generated")["data"] == before | new
    assert kubernetes.get(namespace, "rayservice", "kvrelay")["spec"]["suspend"]


def test_tenants_survive_reused_values_and_change_only_the_secret(kubernetes, namespace):
    def secret(entry):
        return b64decode(kubernetes.get(namespace, "secret", "kvrelay-generated")["data"][entry]).decode()

    kubernetes.helm("install", namespace, "-f", TENANTS)
    kubernetes.check_strictly(namespace)
    before = parse_tenants(secret("tenants.yaml")).by_name
    ray_service = kubernetes.get(namespace, "rayservice", "kvrelay")["spec"]
    kubernetes.helm("upgrade", namespace, "--reuse-values", "--set-json", "tenants.coding.keys=[]")
    kubernetes.helm("upgrade", namespace, "--reset-then-reuse-values", "--set", "tenants.ops=null")
    after = parse_tenants(secret("tenants.yaml"))
    assert (list(after.by_digest.values()), after.by_name.keys()) == ([before["007"]], {"007", "coding"})
    assert kubernetes.get(namespace, "rayservice", "kvrelay")["spec"] == ray_service
    with pytest.raises(Refused, match="Prometheus would get 403"):
        kubernetes.helm("upgrade", namespace, "--reuse-values", "--set-string", f"tenants.old.keys={secret('api-key')}")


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
