from contextlib import ExitStack

import pytest

from kvrelay.benchmarks.random_model import TINY_LLAMA, write_checkpoint
from tests.checkpoints import make_checkpoint
from tests.threads import sim_cluster


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return str(write_checkpoint(tmp_path_factory.mktemp("tiny"), TINY_LLAMA))


@pytest.fixture
def serve(tmp_path):
    """Starts a `sim_cluster` on a checkpoint with that template."""
    with ExitStack() as stack:

        def serve(model_type, template, specials=(), files=None, **flags):
            folder = make_checkpoint(tmp_path, model_type, template, specials, files)
            return stack.enter_context(sim_cluster(folder, **flags))

        yield serve
