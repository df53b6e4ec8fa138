import socket

import pytest

from tests.cli.scripted import ScriptedServer
from tests.support.checkpoints import QWEN, make_checkpoint
from tests.support.threads import sim_cluster


@pytest.fixture
def server():
    with ScriptedServer() as server:
        yield server


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """One simulated worker, whose tokens are bytes."""
    with sim_cluster(make_checkpoint(tmp_path_factory.mktemp("cli"), "qwen3", QWEN), prefill=0) as cluster:
        yield cluster


@pytest.fixture
def dead_url():
    """A port that is ours, and refuses connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{held.getsockname()[1]}"
