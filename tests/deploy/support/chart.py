"""Renders the Helm chart."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from huggingface_hub.constants import HF_HUB_CACHE

from tests.deploy.chart_schema import CHART

# Values as users have stored them. Later releases must keep opening these, so add a file and do not edit one.
FULL = Path(__file__).parents[1] / "helm/values_full_v1.yaml"
SHARED = Path(__file__).parents[1] / "helm/values_shared_v1.yaml"
TENANTS = Path(__file__).parents[1] / "helm/values_tenants_v1.yaml"

needs_helm = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")


class Refused(Exception):
    pass


def helm(*arguments, values=None, env=None):
    extra = ["-f", "-"] if values else []
    command = ["helm", *map(str, arguments), *extra]
    result = subprocess.run(command, input=json.dumps(values), capture_output=True, text=True, env=env)
    if result.returncode:
        raise Refused(result.stderr)
    return result.stdout


class Release:
    def __init__(self, *arguments, values=None, name="llm"):
        self.text = helm("template", name, CHART, *arguments, values=values)
        self.gives_keys = bool((values or {}).get("api-key"))  # Otherwise each rendering makes up a new one.
        objects = filter(None, yaml.load_all(self.text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
        self.objects = {(one["kind"], one["metadata"]["name"]): one for one in objects}
        self.ray_service = self.objects["RayService", name]
        self.cluster = self.ray_service["spec"]["rayClusterConfig"]
        self.serve_config = yaml.safe_load(self.ray_service["spec"]["serveConfigV2"])
        self.args = self.serve_config["applications"][0]["args"]
        self.groups = {"head": self.cluster["headGroupSpec"]}
        self.groups |= {group["groupName"]: group for group in self.cluster["workerGroupSpecs"]}

    def specs(self, kind):
        return {name: one["spec"] for (its_kind, name), one in self.objects.items() if its_kind == kind}

    def container(self, group):
        return self.groups[group]["template"]["spec"]["containers"][0]

    def env(self, group):
        return {one["name"]: one.get("value", one.get("valueFrom")) for one in self.container(group)["env"]}

    def selected(self, labels):
        """The groups whose pods have those labels."""
        groups = self.groups.items()
        return {name for name, group in groups if labels.items() <= group["template"]["metadata"]["labels"].items()}


def on_cpus(model, values=None):
    """A release that fits this machine, with the model from its cache."""
    env = {"HF_HUB_CACHE": HF_HUB_CACHE, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    small = {"model": model.name, "device": "cpu", "frontends": 1, "kv-blocks": 256, "worker-timeout-s": 60}
    small["pods"] = {"all": {"env": env, "resources": {"requests": {"cpu": 1}}}}
    return Release(values=small | (values or {}))


def simulated(model, values=None):
    return on_cpus(model, {"engine": "sim"} | (values or {}))
