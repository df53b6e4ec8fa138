"""The GPU's MoE in Triton's interpreter."""

import math

import pytest
import torch

from kvrelay.workers.execution.cuda_graphs import MIXED_SIZES
from kvrelay.workers.kernels.cases.moe import MOE_CASES, MoECase, run_moe_case
from kvrelay.workers.kernels.checked import CheckedKernels
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.specs import Routing

moe = pytest.importorskip("kvrelay.workers.kernels.cuda.products.moe", reason="Triton exists only for Linux")
CPU = torch.device("cpu")


def check(case, dtype):
    from kvrelay.workers.kernels.cuda.kernels import TritonKernels

    run_moe_case(CheckedKernels(TritonKernels.for_device(CPU)), case, CPU, dtype)


@pytest.fixture
def routed_by_torch(monkeypatch):
    """The interpreter takes a long time over a program for each row."""
    monkeypatch.setattr(moe, "route", Kernels().route)


@pytest.mark.usefixtures("routed_by_torch")
@pytest.mark.parametrize("name", list(MOE_CASES)[:2])
def test_every_tier_matches_the_reference(name):
    check(MOE_CASES[name], torch.float16)


def test_the_cases_take_every_tier():
    taken = {
        moe.tiles_for(rows, case.per_token, case.experts, torch.float16)
        for case in MOE_CASES.values()
        for rows in case.rows
    }
    assert taken == {moe.tiles_for(rows, 2, 8, torch.float16) for rows in range(1, 8193)}


@pytest.mark.parametrize("normalised", [False, True])
def test_the_router_and_the_matmuls_match_the_reference_in_float32(normalised):
    check(MoECase(experts=5, per_token=3, hidden=24, inner=10, rows=(1, 7), normalised=normalised), torch.float32)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_row_of_any_values_is_routed_to_distinct_experts_that_exist():
    logits = torch.tensor([math.nan, -math.nan, math.inf, -math.inf, 0, 0, 0])[:, None].repeat(1, 5)
    logits[5].view(torch.int32).fill_(-1)  # The NaN whose bits rank lowest.
    logits[6, 3] = math.nan
    chosen, shares = moe.route(logits, Routing(4, True))
    assert chosen.tolist() == [[0, 1, 2, 3]] * 6 + [[3, 0, 1, 2]]
    assert shares.isnan().all(1).tolist() == [True] * 4 + [False, True, True]


@pytest.mark.parametrize(("per_token", "experts"), [(2, 8), (8, 128), (4, 60), (1, 16), (10, 512), (2, 2)])
@pytest.mark.parametrize("largest", [3, 100, 300, 700, 3000, 8192])
def test_the_graphs_and_the_largest_step_take_every_tier_that_any_step_can(per_token, experts, largest):
    def tiers(steps):
        return {moe.tiles_for(rows, per_token, experts, torch.bfloat16) for rows in steps}

    assert tiers([1, *(min(size, largest) for size in MIXED_SIZES), largest]) == tiers(range(1, largest + 1))
