"""The GPU's kernels for layer state at published sizes and in whole models, in Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton exists only for Linux")

from kvrelay.workers.kernels.cases import layer_state
from kvrelay.workers.kernels.cases.attention import REAL_CASES, run_case
from kvrelay.workers.kernels.checked import CheckedKernels
from kvrelay.workers.kernels.cuda.card import Card
from kvrelay.workers.kernels.cuda.kernels import TritonKernels
from tests.workers.models.test_families import error
from tests.workers.models.test_models import load, paged_logits
from tests.workers.models.tiny_families import save_family

CPU = torch.device("cpu")
CASES = {
    name: (run, case)
    for run, cases in (
        (run_case, REAL_CASES),
        (layer_state.run_latent_case, layer_state.REAL_LATENT_CASES),
        (layer_state.run_recurrent_case, layer_state.REAL_RECURRENT_CASES),
    )
    for name, case in cases.items()
}


@pytest.mark.parametrize("name", CASES)
def test_the_kernels_match_the_reference_with_an_h100s_tiles(name, monkeypatch):
    monkeypatch.setattr(Card, "overlap", {"PDL": False})  # The interpreter has no inline assembly.
    run, case = CASES[name]
    run(CheckedKernels(TritonKernels(Card(4, (9, 0)))), case, CPU, torch.float16, graphs=True)


@pytest.mark.parametrize("name", layer_state.RECURRENT_CASES)
def test_a_recurrent_layer_matches_the_reference_in_float32(name):
    kernels, case = CheckedKernels(TritonKernels(Card(1))), layer_state.RECURRENT_CASES[name]
    layer_state.run_recurrent_case(kernels, case, CPU, torch.float32, graphs=True)


@pytest.mark.parametrize("name", ["gemma 4 with shared KV", "llama 4", "deepseek v3", "qwen3.5", "nemotron 3"])
def test_a_family_gives_transformers_logits_on_the_gpus_kernels(name, tmp_path):
    """Its layers pass slices of merged matmuls, and several groups share the pool."""
    stock = save_family(tmp_path, name)
    assert error(stock, paged_logits(load(tmp_path, kernels=TritonKernels(Card(1))))) < 1e-4
