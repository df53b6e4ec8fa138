"""The GPU's kernels for layer state at published models' sizes, in Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton exists only for Linux")

from kvrelay.workers.kernels.cases import layer_state
from kvrelay.workers.kernels.cases.attention import REAL_CASES, run_case
from kvrelay.workers.kernels.checked import CheckedKernels
from kvrelay.workers.kernels.cuda.card import Card
from kvrelay.workers.kernels.cuda.kernels import TritonKernels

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
