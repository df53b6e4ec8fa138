"""The files for `ray up` and `serve deploy`, read by Ray's own code."""

import subprocess
from pathlib import Path

import pytest
import yaml

from kvrelay.core.config import ServeConfig

FILES = Path(__file__).parents[2] / "deploy/ray"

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


@pytest.mark.parametrize("name", ["aws.yaml", "hosts.yaml"])
def test_a_cluster_file_passes_rays_schema_and_has_a_place_for_the_frontends(name, config):
    from ray.autoscaler._private.util import prepare_config, validate_config

    cluster = prepare_config(read(name))
    validate_config(cluster)
    assert cluster["auth_mode"] == "token"
    for commands in (cluster["head_setup_commands"], cluster["worker_setup_commands"]):
        assert commands == read(name)["setup_commands"]  # And none of Ray's defaults, which install another Ray.
    ((key, value),) = config.frontend_labels.items()
    assert f"--labels={key}={value}" in cluster["head_start_ray_commands"][-1].split()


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
