import pytest
import torch

from kvrelay.benchmarks.harness.random_model import write_checkpoint
from tests.workers.models.tiny_models import save_random

pytest.register_assert_rewrite("tests.workers.speculation.scenes")


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A folder. Its vocabulary has a token for each byte, so it can follow a grammar."""
    folder = write_checkpoint(tmp_path_factory.mktemp("llama"), {"vocab_size": 300})
    save_random(folder, "llama", {"vocab_size": 300, "num_hidden_layers": 2})
    return folder


@pytest.fixture(autouse=True)
def steady(monkeypatch):
    """No clock cuts a grammar's drafts short. One thread is the fastest for models this small."""
    monkeypatch.setattr("kvrelay.workers.sampling.grammar_matcher.DRAFT_MASKS_S", 60)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
