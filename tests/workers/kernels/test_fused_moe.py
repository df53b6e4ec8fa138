"""The GPU's MoE in Triton's interpreter."""

import math
from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton", reason="Triton exists only for Linux")

from kvrelay.workers.execution.cuda_graphs import MIXED_SIZES
from kvrelay.workers.kernels.cases.moe import (
    ACTIVATIONS,
    MOE_CASES,
    ROUTING_CASES,
    MoECase,
    run_activation_case,
    run_moe_case,
    run_routing_case,
)
from kvrelay.workers.kernels.checked import CheckedKernels
from kvrelay.workers.kernels.cuda.card import Card
from kvrelay.workers.kernels.cuda.products import moe
from kvrelay.workers.kernels.cuda.products.kernels import TritonProducts
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.specs import Routing

CPU = torch.device("cpu")
KERNELS = TritonProducts(Card(1))


def check(case, dtype):
    run_moe_case(CheckedKernels(KERNELS), case, CPU, dtype)


@pytest.fixture
def routed_by_torch(monkeypatch):
    """The interpreter takes a long time over a program for each row."""
    monkeypatch.setattr(TritonProducts, "route", Kernels.route)


@pytest.mark.usefixtures("routed_by_torch")
@pytest.mark.parametrize("name", ["odd experts", "crowded and idle experts"])
def test_every_tier_matches_the_reference(name):
    check(MOE_CASES[name], torch.float16)


@pytest.mark.usefixtures("routed_by_torch")
@pytest.mark.parametrize("name", ["GELU and biases", "no gate", "MXFP4, clamped", "NVFP4, no gate"])
def test_packed_weights_biases_and_each_activation_match_the_reference(name):
    check(replace(MOE_CASES[name], rows=(1, 9)), torch.float16)


@pytest.mark.parametrize("is_packed", [False, True])
def test_the_cases_take_every_tier(is_packed):
    cases = [case for case in MOE_CASES.values() if any(case.formats) == is_packed]
    taken = {moe.height_for(rows, case.per_token, case.experts) for case in cases for rows in case.rows}
    assert taken == {moe.height_for(rows, 2, 8) for rows in range(1, 8193)}


@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda it: it.kind)
def test_an_activation_matches_the_reference_and_keeps_a_nan(activation, dtype):
    run_activation_case(CheckedKernels(KERNELS), activation, CPU, dtype)
    assert KERNELS.activate(torch.tensor([[math.nan, 1, 1, math.nan]], dtype=dtype), activation).isnan().sum() == 2


@pytest.mark.parametrize("name", ROUTING_CASES)
def test_a_router_matches_the_reference(name):
    run_routing_case(CheckedKernels(KERNELS), ROUTING_CASES[name], CPU, torch.float32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("logit", [0, math.nan, math.inf, -math.inf])
def test_groups_that_tie_go_to_the_lower_numbers(logit):
    routing = Routing(5, True, sigmoid=True, bias=torch.zeros(9), groups=3, kept_groups=2)
    assert KERNELS.route(torch.full((1, 9), float(logit)), routing)[0].tolist() == [[0, 1, 2, 3, 4]]


@pytest.mark.parametrize("normalised", [False, True])
def test_the_router_and_the_matmuls_match_the_reference_in_float32(normalised):
    check(MoECase(experts=5, per_token=3, hidden=24, inner=10, rows=(1, 7), normalised=normalised), torch.float32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_of_any_values_is_routed_to_distinct_experts_that_exist():
    logits = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0, 0, 0])[:, None].repeat(1, 5)
    logits[5].view(torch.int32).fill_(-1)  # The NaN whose bits rank lowest.
    logits[6, 3] = math.nan
    chosen, shares = KERNELS.route(logits, Routing(4, True))
    assert chosen.tolist() == [[0, 1, 2, 3]] * 6 + [[3, 0, 1, 2]]
    assert shares.isnan().all(1).tolist() == [True] * 4 + [False, True, True]


@pytest.mark.parametrize(("per_token", "experts"), [(2, 8), (8, 128), (4, 60), (1, 16), (10, 512), (2, 2)])
@pytest.mark.parametrize("largest", [3, 100, 300, 700, 3000, 8192])
def test_the_graphs_and_the_largest_step_take_every_tier_that_any_step_can(per_token, experts, largest):
    def tiers(steps):
        return {moe.height_for(rows, per_token, experts) for rows in steps}

    assert tiers([1, *(min(size, largest) for size in MIXED_SIZES), largest]) == tiers(range(1, largest + 1))
