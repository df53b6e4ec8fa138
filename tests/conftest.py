import gc
import os

# Triton reads this when it is imported. The GPU itself is checked by `make gpu-check`.
os.environ["TRITON_INTERPRET"] = "1"
# Or a stray call starts a default Ray, which listens on every interface and asks the cloud's metadata address.
os.environ["RAY_ENABLE_AUTO_CONNECT"] = "0"

import pytest
from hypothesis import settings
from hypothesis.internal.conjecture import providers

from kvrelay.core.checkpoints import hub

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"  # Tests expect its exact tokens and template.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.support.rig")


@pytest.fixture
def patient_monitors(monkeypatch):
    """A census leaves out whoever is silent for a second, and one garbage collection here can take that long."""
    for module in ("peers", "monitor"):
        monkeypatch.setattr(f"kvrelay.frontend.monitoring.{module}.PATIENCE_S", 30)


def pytest_collection_finish():
    # Hypothesis also draws from the literals of our loaded modules. Those that a test loads later would make its
    # examples depend on the order of the tests.
    constants = providers._get_local_constants()
    providers._get_local_constants = lambda: constants
    # A full collection over the modules and the tests stops every thread, and so any cluster in them, for a second.
    gc.freeze()
    gc.freeze = gc.unfreeze = lambda: None  # Or `kvrelay bench` would undo it.


@pytest.fixture(scope="session")
def smollm():
    checkpoint = hub.fetch_checkpoint(SMOLLM, SMOLLM_REVISION)
    hub.fetch_weights(checkpoint)
    return checkpoint


@pytest.fixture(scope="session")
def stock_smollm(smollm):
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(smollm.path, dtype=torch.float32)


@pytest.fixture(scope="session")
def tokenizer(smollm):
    from kvrelay.core.tokenizer import Tokenizer

    return Tokenizer(smollm.path)


@pytest.fixture(scope="session")
def stock_greedy(stock_smollm):
    """transformers' own greedy continuation of a prompt."""
    import torch

    known = {}

    def generate(prompt, max_tokens, **options):
        key = (tuple(prompt), max_tokens, *options.items())
        if key not in known:
            ids = torch.tensor([prompt])
            output = stock_smollm.generate(
                ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens, do_sample=False, **options
            )
            known[key] = output[0, len(prompt) :].tolist()
        return known[key]

    return generate


@pytest.fixture(scope="session")
def prompts(tokenizer):
    """Different texts, with lengths on both sides of a 16-token block's edges."""
    text = (
        "The lighthouse keeper counted the ships that passed the northern cape each night, and wrote their names "
        "in a ledger that nobody read. In winter the supply boat came once a month, bringing flour, lamp oil and "
        "letters from his sister, who taught mathematics in the capital and did not understand why he stayed. He "
        "had tried to explain it once, but the reasons looked small on paper, and he had used the page to light"
    )
    ids = tokenizer.encode(text, add_special_tokens=False)
    return [ids[start : start + length] for start, length in enumerate([1, 15, 16, 17, 32, 49])]
