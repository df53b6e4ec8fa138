import pytest

from kvrelay.benchmarks.random_model import TINY_LLAMA, write_checkpoint


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return str(write_checkpoint(tmp_path_factory.mktemp("tiny"), TINY_LLAMA))
