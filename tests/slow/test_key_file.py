"""--api-key-file through the real command, on a private Ray and behind Ray Serve."""

import time

import httpx
import pytest

from kvrelay.benchmarks.harness.random_model import write_checkpoint
from kvrelay.benchmarks.harness.server import serve
from tests.deploy.support.nodes import ADDRESS, needs_namespaces, ray_nodes
from tests.support.clients import kvrelay

SIM = ["--engine", "sim", "--prefill", "0"]

pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def model(tmp_path):
    return str(write_checkpoint(tmp_path, {"vocab_size": 256}))


def rotate(model, file, *flags):
    def statuses(key):
        """Each request has a connection of its own, so that every frontend gets some."""
        url, headers = f"{server.url}/v1/models", {"x-api-key": key}
        return {httpx.get(url, headers=headers, trust_env=False, verify=False).status_code for _ in range(20)}

    file.write_text("sk-old\n")
    with serve(model, *SIM, "--frontends", "2", "--api-key-file", str(file), *flags) as server:
        for text, key in [("sk-old", "sk-old"), ("sk-new", "sk-new"), ("", "sk-new")]:
            file.write_text(text)
            time.sleep(1.1)
            for offered in ("", "sk-old", "sk-new"):
                assert statuses(offered) == {200 if offered == key else 401}
        log = server.log.read_text()
    assert "sk-old" not in log and "sk-new" not in log and "Anyone who can reach" not in log
    return log


def test_every_frontend_follows_the_file(model, tmp_path):
    assert f"API keys   {tmp_path}/keys" in rotate(model, tmp_path / "keys")


def test_on_one_machine_a_missing_file_is_refused_before_the_model_is_fetched(tmp_path):
    result = kvrelay("serve", str(tmp_path / "no-model"), "--api-key-file", str(tmp_path / "keys"), status=1)
    assert f"--api-key-file {tmp_path}/keys: No such file" in result.stderr


@needs_namespaces
def test_behind_serve_the_frontends_need_the_file_and_no_key_is_made(model, tmp_path):
    flags = ["--ray-address", ADDRESS, "--port", "8123"]
    with ray_nodes(XDG_CONFIG_HOME=str(tmp_path / "home")) as nodes:
        nodes.add("--num-cpus=1", "--include-dashboard=false")
        result = kvrelay("serve", model, *SIM, *flags, "--api-key-file", str(tmp_path / "keys"), status=1)
        assert f"--api-key-file {tmp_path}/keys: No such file" in result.stderr.splitlines()[-1]
        rotate(model, tmp_path / "keys", *flags)
    assert not (tmp_path / "home/kvrelay").exists()
