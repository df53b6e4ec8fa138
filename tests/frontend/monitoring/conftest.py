import gc
import logging
import sys
from contextlib import ExitStack

import pytest

from tests.frontend.monitoring.tenants import TENANTS
from tests.support.checkpoints import QWEN, make_checkpoint
from tests.support.threads import sim_cluster


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """Its tokens are bytes."""
    return make_checkpoint(tmp_path_factory.mktemp("monitoring"), "qwen3", QWEN)


@pytest.fixture
def serve(folder):
    with ExitStack() as stack:
        yield lambda **flags: stack.enter_context(sim_cluster(folder, **flags))


@pytest.fixture
def tenants_file(tmp_path):
    (path := tmp_path / "tenants.yaml").write_text(TENANTS)
    return path


@pytest.fixture
def shared(serve, tenants_file, patient_monitors):
    """Starts a cluster that has tenants, and two frontends."""
    return lambda **flags: serve(**{"tenants_file": str(tenants_file), "frontends": 2, "prefill": 0} | flags)


@pytest.fixture
def lines(monkeypatch, tmp_path):
    """What has reached the process's own standard error, as Ray would pass it on."""
    with (path := tmp_path / "stderr").open("w") as stderr:
        monkeypatch.setattr(sys, "__stderr__", stderr)
        monkeypatch.setattr(logging.root, "handlers", [])
        gc.disable()  # asyncio logs the tasks and futures that earlier tests left, whenever they are collected.
        yield lambda: [line.decode().rstrip("\r") for line in path.read_bytes().split(b"\n")[:-1]]
        gc.enable()
        logging.captureWarnings(False)
