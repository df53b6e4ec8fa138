"""The GPU's matmul with packed weights, in Triton's interpreter. tests/slow/test_products.py has every combination."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton", reason="Triton exists only for Linux")

from kvrelay.workers.kernels.cases import matmul as cases
from kvrelay.workers.kernels.cases.matmul import MATMUL_CASES, MatmulCase, random_packed, run_matmul_case
from kvrelay.workers.kernels.checked import CheckedKernels, KernelMismatchError
from kvrelay.workers.kernels.cuda.card import Card
from kvrelay.workers.kernels.cuda.products import matmul
from kvrelay.workers.kernels.cuda.products.fp8_inputs import round_inputs
from kvrelay.workers.kernels.cuda.products.kernels import TritonProducts
from kvrelay.workers.kernels.cuda.products.tiles import SHORT, tiles_for
from kvrelay.workers.kernels.cuda.products.unpacking import describe
from kvrelay.workers.tensors.packed import Packed, unpack
from tests.workers.kernels.interpreter_floats import add_floats

CPU = torch.device("cpu")
A100, L40S = Card(4), Card(4, (8, 9))


@pytest.fixture(autouse=True)
def floats(monkeypatch):
    add_floats(monkeypatch)


@pytest.fixture
def unchecked(monkeypatch):
    """Leaves out the first call's own check, which takes every tier."""
    monkeypatch.setattr(matmul.PackedMatmul, "_check", lambda *_: None)


def weight_of(form, *shape):
    return random_packed(form, shape, torch.Generator().manual_seed(0), CPU)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("name", MATMUL_CASES)
def test_each_format_matches_the_reference(name):
    run_matmul_case(CheckedKernels(TritonProducts(A100)), replace(MATMUL_CASES[name], rows=(5,)), CPU, torch.bfloat16)


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("element", "depth"), [("int4", 2), ("fp4", 2), ("int8", 1), ("fp8", 1)])
def test_every_code_is_unpacked_exactly(element, depth, dtype):
    codes = torch.arange(256, dtype=torch.uint8)
    codes = (codes.where(codes & 127 != 127, 0) if element == "fp8" else codes).view(16, 16)
    weight = Packed(element, 16 * depth, codes, torch.ones(16, 1), 16 * depth)
    out = TritonProducts(A100).own_matmul(weight, None)(torch.eye(16 * depth, dtype=dtype))
    assert torch.equal(out.T, unpack(weight, dtype))


@pytest.mark.parametrize("form", [cases.FP8_BY_ROW, cases.FP8_BLOCKS])
def test_only_many_rows_are_rounded_to_fp8_and_only_if_the_card_and_the_checkpoint_allow(form):
    weight, x = weight_of(form, 16, 208), torch.randn(65, 208, generator=torch.Generator().manual_seed(1)).half()

    def error(card, weight, rows):
        expected = x[:rows].float() @ unpack(weight, torch.float32).T
        return (TritonProducts(card).own_matmul(weight, None)(x[:rows]) - expected).norm() / expected.norm()

    assert 0.01 < error(L40S, weight, 65) < 0.04
    assert max(error(L40S, weight, 64), error(A100, weight, 65)) < 0.001
    assert error(L40S, replace(weight, fp8_inputs=False), 65) < 0.001


@pytest.mark.parametrize(("depth", "group"), [(320, 128), (4112, 4112)])
def test_inputs_are_scaled_by_group_and_rounded_to_the_nearest(depth, group):
    x = torch.randn(2, depth, generator=torch.Generator().manual_seed(0)).half()
    x[0, -1], x[1] = 900, 0
    rounded, scales = round_inputs(x, group, L40S)
    largest = torch.stack([part.abs().amax(1) for part in x.float().split(group, 1)], 1)
    torch.testing.assert_close(scales, largest / 448)
    expected = x * (1 / scales).repeat_interleave(group, 1)[:, :depth]
    assert torch.equal(rounded.float(), expected.to(rounded.dtype).float())


@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("bias", [False, True])
def test_the_largest_steps_unpack_the_weight_in_slabs(bias, monkeypatch):
    monkeypatch.setattr(matmul, "_SLAB", 1)
    monkeypatch.setattr("kvrelay.workers.kernels.cuda.products.unpacking._UNPACKED_AT_ONCE", (128, 64))
    case = MatmulCase(cases.INT4, 300, 64, bias, rows=(513,))
    run_matmul_case(CheckedKernels(TritonProducts(A100)), case, CPU, torch.float32)


def test_the_first_call_catches_a_fault_in_a_tier_that_it_does_not_use(monkeypatch):
    fused = matmul.PackedMatmul._fused
    monkeypatch.setattr(matmul.PackedMatmul, "_fused", lambda self, x, *it: fused(self, x, *it) + (len(x) > 64))
    with pytest.raises(KernelMismatchError, match="the int4 matmul of 8 by 64 differs"):
        TritonProducts(A100).own_matmul(weight_of(cases.INT4, 8, 64), None)(torch.ones(1, 64).half())


def test_each_shape_and_format_is_checked_once(monkeypatch):
    checked, kernels = [], TritonProducts(A100)
    monkeypatch.setattr(matmul.PackedMatmul, "_check", lambda self, _: checked.append(self))
    weights = [weight_of(form, outputs, 64) for form, outputs in [(cases.INT4, 8), (cases.INT4, 4), (cases.MXFP4, 8)]]
    for weight in weights * 2:
        kernels.own_matmul(weight, None)(torch.ones(1, 64).half())
    assert len(checked) == 3


@pytest.mark.usefixtures("unchecked")
def test_the_weight_is_shared_and_a_plain_one_is_left_to_torch():
    weight, kernels = weight_of(cases.MXFP4, 8, 64), TritonProducts(A100)
    own = kernels.own_matmul(weight, None)
    weight.codes.zero_()
    assert not own(torch.ones(1, 64).half()).any()
    assert kernels.own_matmul(torch.ones(8, 64), None) is None


@pytest.mark.parametrize(("outputs", "depth", "splits"), [(4096, 4096, 8), (6144, 4096, 4), (128_256, 4096, 1)])
def test_a_narrow_weight_is_split_until_it_fills_the_card(outputs, depth, splits):
    card = Card(132, (9, 0))
    tiles = tiles_for(SHORT, describe(weight_of(cases.INT4, 1, depth))[1], torch.bfloat16, card)
    assert matmul.split_depth(outputs // tiles.columns, depth, tiles, card) == (splits, depth // tiles.depth // splits)
