import pytest
import torch


@pytest.fixture(autouse=True)
def seeded_torch():
    """Otherwise random inputs and weights would depend on which tests the process has run before."""
    torch.default_generator.manual_seed(0)
