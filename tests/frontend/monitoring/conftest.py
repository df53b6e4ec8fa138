from contextlib import ExitStack

import pytest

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
