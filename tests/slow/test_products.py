"""The GPU's products with packed weights in Triton's interpreter: every case, in every tier and dtype."""

import os
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton", reason="Triton exists only for Linux")

from kvrelay.workers.kernels.cases.matmul import MATMUL_CASES, random_packed, run_matmul_case
from kvrelay.workers.kernels.cases.moe import MOE_CASES, ROUTING_CASES, run_moe_case, run_routing_case
from kvrelay.workers.kernels.checked import CheckedKernels
from kvrelay.workers.kernels.cuda.card import Card
from kvrelay.workers.kernels.cuda.products.kernels import TritonProducts
from kvrelay.workers.kernels.reference import FP8, Kernels, activate
from kvrelay.workers.kernels.specs import SILU, Experts, Routing
from kvrelay.workers.tensors.packed import unpack
from tests.workers.kernels.interpreter_floats import add_floats

CPU = torch.device("cpu")
A100, L40S, H100 = Card(4), Card(4, (8, 9)), Card(4, (9, 0))
DTYPES = [torch.bfloat16, torch.float16, torch.float32]


@pytest.fixture(autouse=True)
def floats(monkeypatch):
    add_floats(monkeypatch)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", MATMUL_CASES)
def test_a_matmul_matches_the_reference(name, dtype):
    case = replace(MATMUL_CASES[name], rows=(3, 140) if dtype == torch.float16 else (3,))  # Its own check has the rest.
    run_matmul_case(CheckedKernels(TritonProducts(A100)), case, CPU, dtype)


@pytest.mark.parametrize("card", [L40S, H100], ids=["our kernel", "torch's, by row"])
@pytest.mark.parametrize("name", ["FP8 by row", "FP8 blocks, the last short"])
def test_a_matmul_of_fp8_inputs_matches_the_reference(name, card, monkeypatch):
    monkeypatch.setattr(Card, "overlap", {"PDL": False})
    run_matmul_case(CheckedKernels(TritonProducts(card)), replace(MATMUL_CASES[name], rows=(140,)), CPU, torch.bfloat16)


def test_more_row_tiles_than_a_band_are_all_computed():
    case = replace(MATMUL_CASES["INT8 by row"], outputs=40, depth=32, rows=(16 * 11 + 1,))
    run_matmul_case(CheckedKernels(TritonProducts(A100)), case, CPU, torch.float32)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [name for name in MOE_CASES if name != "crowded and idle experts"])
def test_experts_match_the_reference(name, dtype, monkeypatch):
    monkeypatch.setattr(TritonProducts, "route", Kernels.route)
    run_moe_case(CheckedKernels(TritonProducts(A100)), MOE_CASES[name], CPU, dtype)


@pytest.mark.parametrize("rows", [30, 100])
@pytest.mark.parametrize("name", ["FP8 by row", "FP8 blocks"])
def test_experts_with_fp8_inputs_match_a_reference_that_rounds_alike(name, rows):
    case, generator = MOE_CASES[name], torch.Generator().manual_seed(0)
    gate_up = random_packed(case.formats[0], (case.experts, 2 * case.inner, case.hidden), generator, CPU)
    down = random_packed(case.formats[1], (case.experts, case.hidden, case.inner), generator, CPU)
    x = torch.randn(rows, case.hidden, generator=generator).half()
    chosen, shares = Kernels().route(torch.randn(rows, case.experts, generator=generator), Routing(2, True))

    def multiply(inputs, weight):
        parts = inputs.float().split(weight.group, -1)
        scales = [part.abs().amax(-1, keepdim=True) / 448 for part in parts]
        rounded = torch.cat([(it * (1 / by)).to(FP8).float() * by for it, by in zip(parts, scales, strict=True)], -1)
        return torch.einsum("rpk,rpnk->rpn", rounded, unpack(weight, torch.float32)[chosen]).half()

    results = multiply(activate(multiply(x[:, None].expand(-1, 2, -1), gate_up), SILU), down)
    expected = (results * shares[..., None]).sum(1)
    arguments = x, Experts(gate_up, down), chosen, shares
    out = TritonProducts(L40S).mix_experts(*arguments)
    assert (out - expected).norm() < 0.005 * expected.norm()
    assert 0.02 < (out - Kernels().mix_experts(*arguments)).norm() / expected.norm() < 0.07


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ROUTING_CASES)
def test_a_router_takes_16_bit_logits(name, dtype):
    run_routing_case(CheckedKernels(TritonProducts(A100)), ROUTING_CASES[name], CPU, dtype)


_COMPILE = """
import torch
from kvrelay.benchmarks.gpu_dry_run.fake_card.cards import CARDS
from kvrelay.benchmarks.gpu_dry_run.fake_card.kernels import Launches
from kvrelay.benchmarks.gpu_dry_run.fake_card.runtime import fake_cuda
from kvrelay.workers.kernels.cases import matmul
from kvrelay.workers.kernels.cuda.card import Card
from kvrelay.workers.kernels.cuda.products.kernels import TritonProducts

with fake_cuda(CARDS[90]) as ledger, (launches := Launches(CARDS[90], ledger)).recording():
    device = torch.device("cuda", 0)
    for form in (matmul.MXFP4, matmul.NVFP4, matmul.INT4, matmul.AWQ):
        weight = matmul.random_packed(form, (64, 2880), torch.Generator(), device)
        x = torch.empty(1, 2880, dtype=torch.bfloat16, device=device)
        TritonProducts(Card.of(device)).own_matmul(weight, None)._multiply(x)
print(*(it.shared_bytes for it in launches.compile(set()) if it.name == "packed_matmul_kernel"))
"""


def test_the_compiler_pipelines_the_codes_and_unpacks_them_in_registers():
    """Two stages of codes and inputs take 32 KiB of shared memory. An unpacked tile there would take 32 more."""
    env = os.environ | {"TRITON_INTERPRET": "0"}
    result = subprocess.run([sys.executable, "-c", _COMPILE], env=env, capture_output=True, text=True)
    assert [32 * 1024 < int(size) < 40 * 1024 for size in result.stdout.split()] == [True] * 4, result
