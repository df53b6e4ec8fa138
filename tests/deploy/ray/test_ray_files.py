"""The files for `ray up` and `serve deploy`, read by Ray's own code."""

import os
import subprocess
from unittest import mock

import pytest
import yaml

from kvrelay.core.config import ServeConfig
from kvrelay.deploy.runtime.resource_requests import ResourceRequest
from tests.support.paths import ROOT

FILES = ROOT / "deploy/ray"

pytestmark = pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince20")  # From Ray's own models.


def read(name):
    return yaml.safe_load((FILES / name).read_text())


@pytest.fixture(scope="module")
def config():
    from ray.serve.schema import ServeDeploySchema

    (application,) = ServeDeploySchema.model_validate(read("serve.yaml")).applications
    config = ServeConfig(**{key.replace("-", "_"): value for key, value in application.args.items()})
    assert application.name == config.name
    return config


@pytest.fixture
def ray_up(tmp_path, monkeypatch):
    from tests.deploy.support.ray_up import Launch

    monkeypatch.chdir(FILES.parents[1])
    with mock.patch.dict(os.environ):
        yield lambda cluster: Launch(cluster, tmp_path)


def with_hosts(addresses):
    cluster = read("hosts.yaml")
    cluster["provider"] |= {"head_ip": "10.0.0.1", "worker_ips": addresses}
    return cluster


def groups(config, strategy):
    """A placement group for each worker. It is strict if some node may hold it whole."""
    roles = ["prefill"] * config.prefill + ["decode"] * config.decode
    requests = [ResourceRequest.of(config, role, 1) for role in roles]
    return [([it.resources] * it.devices, strategy) for it in requests]


@pytest.mark.parametrize("cluster", [read("aws.yaml"), with_hosts([])], ids=["aws", "hosts"])
def test_the_head_has_a_place_for_the_frontends_and_reports_no_usage(cluster, config, ray_up):
    from ray.autoscaler._private.util import prepare_config

    (head,) = ray_up(cluster).starts.values()
    ((key, value),) = config.frontend_labels.items()
    assert f"--labels={key}={value}" in head.arguments
    assert "--disable-usage-stats" in head.arguments  # `ray up` overrides node.env's variable.
    assert head.env["RAY_AUTH_MODE"] == "token"
    prepared = prepare_config(cluster)
    for commands in (prepared["head_setup_commands"], prepared["worker_setup_commands"]):
        assert commands == cluster["setup_commands"]  # And none of Ray's defaults, which install another Ray.


@pytest.mark.parametrize("count", [1, 4])
def test_every_listed_host_is_started_at_its_listed_address(count, config, ray_up):
    workers = [f"10.0.0.{number + 2}" for number in range(count)]
    launch = ray_up(with_hosts(workers))
    launch.autoscale(groups(config, "PACK"), count)
    assert sorted(launch.starts) == ["10.0.0.1", *workers]
    for address in workers:
        assert {"--address=10.0.0.1:6379", f"--node-ip-address={address}"} <= set(launch.starts[address].arguments)


@pytest.mark.parametrize("strategy", ["PACK", "STRICT_PACK"])
@pytest.mark.parametrize(("decode", "max_workers", "machines"), [(1, None, 1), (4, 4, 3)])
def test_the_cloud_starts_the_machines_that_the_workers_need(decode, max_workers, machines, strategy, config, ray_up):
    cluster = read("aws.yaml")
    if max_workers:
        cluster["max_workers"] = cluster["available_node_types"]["gpu"]["max_workers"] = max_workers
    launch = ray_up(cluster)
    launch.autoscale(groups(config.model_copy(update={"decode": decode}), strategy), machines)
    assert [start.env["RAY_NODE_TYPE_NAME"] for start in launch.starts.values()] == ["head"] + ["gpu"] * machines


def test_the_cloud_has_the_devices_that_the_serve_config_counts(config):
    machine = read("aws.yaml")["available_node_types"]["gpu"]
    gpus = machine["resources"]["GPU"]
    assert config.count_devices(config.prefill, config.decode) <= gpus * machine["max_workers"]
    assert gpus % config.devices_of("prefill") == gpus % config.devices_of("decode") == 0


def test_a_node_has_token_authentication_the_fast_path_and_the_secrets(tmp_path):
    (tmp_path / "kvrelay").mkdir()
    (tmp_path / "kvrelay/secrets.env").write_text("KVRELAY_API_KEY=sesame\n")
    command = ["bash", "-ec", '. "$0"; env', FILES / "node.env"]
    variables = subprocess.check_output(command, env={"HOME": tmp_path, "PATH": "/usr/bin:/bin"}, text=True).split()
    assert set(variables) >= {
        "RAY_AUTH_MODE=token",
        "RAY_SERVE_THROUGHPUT_OPTIMIZED=1",
        "RAY_SERVE_ENABLE_HA_PROXY=1",
        "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S=3600",
        "RAY_worker_niceness=0",
        "KVRELAY_API_KEY=sesame",
    }
