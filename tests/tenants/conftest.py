from contextlib import ExitStack

import pytest
import yaml

from tests.support.checkpoints import QWEN, make_checkpoint
from tests.support.threads import sim_cluster


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Its tokens are bytes."""
    return make_checkpoint(tmp_path_factory.mktemp("tenants"), "qwen3", QWEN)


@pytest.fixture
def serve(folder, tmp_path):
    """Takes each tenant's settings. Its key is its name, unless they say otherwise."""
    file = tmp_path / "tenants.yaml"

    def write(tenants):
        keyed = {name: {"keys": [name]} | settings for name, settings in tenants.items()}
        file.write_text(yaml.safe_dump({"version": 1, "tenants": keyed}))

    def start(tenants, **flags):
        if tenants:
            write(tenants)
            flags["tenants_file"] = str(file)
        cluster = stack.enter_context(sim_cluster(folder, **flags))
        cluster.write = write
        return cluster

    with ExitStack() as stack:
        yield start
