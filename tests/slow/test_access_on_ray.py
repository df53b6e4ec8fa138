"""The key and the port of a cluster on an existing Ray."""

import json
import os
import re
import subprocess
from contextlib import suppress

import httpx
import pytest

from kvrelay.benchmarks.harness.random_model import write_checkpoint
from kvrelay.benchmarks.harness.server import serve
from tests.deploy.support.nodes import ADDRESS, HEAD, command, needs_namespaces, ray_nodes
from tests.support.clients import kvrelay, wait_for, workers

ON_CLUSTER = ["--ray-address", ADDRESS]
FLAGS = [*ON_CLUSTER, "--engine", "sim", "--prefill", "0", "--port", "8123"]
FAST_PATH = {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1", "RAY_SERVE_ENABLE_HA_PROXY": "1"}

pytestmark = [needs_namespaces, pytest.mark.timeout(900)]


@pytest.fixture
def model(tmp_path):
    return str(write_checkpoint(tmp_path, {"vocab_size": 256}))


def status_of(path, **headers):
    with suppress(httpx.TransportError):
        return httpx.get(f"http://{HEAD}:8123{path}", headers=headers, trust_env=False, verify=False).status_code


def kill_keeper(server):
    server.process.kill()
    wait_for(lambda: "has no controller" in kvrelay("scale", *ON_CLUSTER, "--decode", "1", status=1).stderr, 90)


def test_where_kvrelay_opens_the_port_it_makes_a_key_and_a_new_command_keeps_it(model, tmp_path):
    file = tmp_path / "home/kvrelay/kvrelay.key"
    with ray_nodes(XDG_CONFIG_HOME=str(tmp_path / "home")) as nodes:
        nodes.add("--num-cpus=1", "--include-dashboard=false")
        with serve(model, *FLAGS) as first:
            key, log = file.read_text().strip(), first.log.read_text()
            assert file.stat().st_mode & 0o777 == 0o600 and len(key) >= 32 and key not in log
            assert [status_of("/v1/models"), status_of("/health")] == [401, 200]
            export = re.search(r"export KVRELAY_API_KEY=.*", log)[0]
            subprocess.run(f"{export}; {command('python')} -m kvrelay status --url {first.url}", shell=True, check=True)

            (worker,) = workers(first, **{"x-api-key": key})
            kill_keeper(first)
            file.unlink()  # As on another node.
            with serve(model, *FLAGS) as second:
                assert file.read_text().strip() == key
                assert [it["pid"] for it in workers(second, **{"x-api-key": key})] == [worker["pid"]]


def test_serve_deploy_makes_a_key_unless_it_is_told_not_to(model, tmp_path):
    def deploy(**args):
        args |= {"model": model, "engine": "sim", "prefill": 0}
        application = {"name": "kvrelay", "import_path": "kvrelay.deploy.serve_app:build", "args": args}
        config = {"http_options": {"host": "0.0.0.0", "port": 8123}, "applications": [application]}
        (file := tmp_path / "serve.yaml").write_text(json.dumps(config))
        subprocess.run([command("serve"), "deploy", file], env=os.environ | {"HOME": str(tmp_path)}, check=True)

    with ray_nodes(XDG_CONFIG_HOME=str(tmp_path), **FAST_PATH) as nodes:
        nodes.add("--num-cpus=1")
        deploy()
        wait_for(lambda: status_of("/health") == 200, 300)
        key = {"x-api-key": (tmp_path / "kvrelay/kvrelay.key").read_text().strip()}
        assert [status_of("/v1/models"), status_of("/v1/models", **key)] == [401, 200]
        kvrelay("status", *ON_CLUSTER, "--api-key", key["x-api-key"])

        deploy(no_api_key=True)  # As the chart does. Its clients use any name.
        wait_for(lambda: status_of("/v1/models", host="llm.default.svc") == 200, 300)


def test_a_second_cluster_cannot_have_the_port_on_the_frontends_node_and_other_settings_replace_the_first(model):
    flags = [*FLAGS, "--ingress", "direct", "--host", "0.0.0.0", "--frontend-labels", "pool=front"]
    with ray_nodes() as nodes:
        nodes.add("--num-cpus=1", "--include-dashboard=false")
        front = nodes.add("--num-cpus=0", "--labels=pool=front")
        url = f"http://{front}:8123/v1/models"
        with serve(model, *flags) as first:
            refusal = kvrelay("serve", model, *flags, "--name", "other", status=1).stderr
            assert f"On the node {front}: Port 8123 on 0.0.0.0 is in use" in refusal
            assert httpx.get(url, trust_env=False).status_code == 200
            kill_keeper(first)
            with serve(model, *flags, "--api-key", "k", "l"):
                assert {httpx.get(url, trust_env=False).status_code for _ in range(10)} == {401}
                for key in "kl":
                    assert f"ready on {front}" in kvrelay("status", *ON_CLUSTER, "--api-key", key).stdout
