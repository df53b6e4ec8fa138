"""Packed weights and experts in the C kernels."""

import weakref
from dataclasses import replace

import pytest
import torch

from kvrelay.workers.kernels.cases import matmul
from kvrelay.workers.kernels.cases.matmul import MATMUL_CASES, Format, random_packed, run_matmul_case
from kvrelay.workers.kernels.cases.moe import MOE_CASES, run_moe_case
from kvrelay.workers.kernels.checked import CheckedKernels
from kvrelay.workers.kernels.cpu.compiled import CompiledKernels, WideningKernels
from kvrelay.workers.kernels.reference import FP8
from kvrelay.workers.kernels.specs import SILU, AttentionSpec, DenseLayer, Experts, KVScales
from kvrelay.workers.tensors.batch import lay_out
from kvrelay.workers.tensors.kv_cache import AttentionState, allocate_pool
from kvrelay.workers.tensors.packed import Packed, unpack
from tests.workers.kernels.test_compiled import CPU, needs_gcc

pytestmark = needs_gcc


@pytest.fixture(scope="module")
def kernels():
    return CompiledKernels()


def packed(form, *shape):
    return random_packed(form, shape, torch.manual_seed(sum(shape)), CPU)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_matmuls_and_experts_match_the_reference(dtype):
    checked = CheckedKernels(CompiledKernels() if dtype == torch.float32 else WideningKernels())
    for case in MATMUL_CASES.values():
        run_matmul_case(checked, case, CPU, dtype)
    for case in MOE_CASES.values():
        run_moe_case(checked, case, CPU, dtype)


@pytest.mark.parametrize("name", MATMUL_CASES)
def test_a_product_has_the_bits_of_the_dequantised_weights_however_many_rows_it_has(kernels, name):
    for width, depth in (1, 1), (49, 131), (203, 4001):
        weight, bias, x = packed(MATMUL_CASES[name].format, width, depth), torch.randn(width), torch.randn(111, depth)
        values = unpack(weight, torch.float32)
        product, expected = kernels.own_matmul(weight, bias), kernels.own_matmul(values, bias)(x)
        assert all(torch.equal(product(x[:rows]), expected[:rows]) for rows in (1, 2, 4, 5, 19, 111))
        assert torch.equal(product.rows(torch.arange(width, dtype=torch.int32), x), values)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, FP8, torch.uint8])
def test_every_finite_scale_is_read_exactly(kernels, dtype):
    bits = torch.arange(1, 256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.uint8)
    ones = Packed("int8", len(bits), torch.full((1, len(bits)), 129, dtype=torch.uint8), bits.view(dtype)[None], 1)
    expected = unpack(ones, torch.float32)
    finite = expected.isfinite()
    assert torch.equal(kernels.own_matmul(ones, None).rows(torch.tensor([0]), expected)[finite], expected[finite])


def test_a_matmul_keeps_nothing_of_the_loaded_weight(kernels):
    weight = packed(matmul.AWQ, 50, 256)
    loaded, product = list(map(weakref.ref, weight.tensors)), kernels.own_matmul(weight, None)
    del weight
    assert product(torch.ones(1, 256)).isfinite().all() and all(part() is None for part in loaded)


@pytest.mark.parametrize("index", [-1, 50])
def test_a_row_that_the_weight_lacks_is_refused(kernels, index):
    with pytest.raises(IndexError):
        kernels.own_matmul(packed(matmul.INT8, 50, 8), None).rows(torch.tensor([3, index]), torch.empty(0))


@pytest.mark.parametrize("form", [matmul.MXFP4, Format("int4", torch.float32, 7, zeros=True, row_scales=True)])
def test_experts_give_a_row_the_same_bits_in_any_batch_on_any_number_of_threads(kernels, form):
    experts = Experts(packed(form, 3, 2 * 107, 203), packed(form, 3, 203, 107), down_bias=torch.randn(3, 203))
    plain = replace(experts, gate_up=unpack(experts.gate_up, torch.float32), down=unpack(experts.down, torch.float32))
    x, chosen, shares = torch.randn(200, 203), torch.rand(200, 3).topk(2).indices, torch.rand(200, 2)
    expected, before = CheckedKernels(kernels).mix_experts(x, plain, chosen, shares), torch.get_num_threads()
    try:
        for rows, threads in (1, 3), (5, 1), (200, 2):
            torch.set_num_threads(threads)
            assert torch.equal(kernels.mix_experts(x[:rows], experts, chosen[:rows], shares[:rows]), expected[:rows])
    finally:
        torch.set_num_threads(before)


def test_layers_in_one_call_take_packed_weights_and_an_fp8_pool(kernels):
    shapes = {matmul.INT8: (128, 64), matmul.AWQ: (64, 64), matmul.MXFP4: (192, 64), matmul.FP8_BLOCKS: (64, 96)}
    qkv, out, gate_up, down = matmuls = [
        kernels.own_matmul(packed(form, *shape), None) for form, shape in shapes.items()
    ]
    norm, spec = torch.rand(64), AttentionSpec(0.2, kv_scales=KVScales(0.03, 0.5))
    layer = DenseLayer(norm, None, True, spec, norm, matmuls)
    pool, x = allocate_pool([AttentionState(1, 32)], 2, 16, FP8, CPU).views[0], torch.randn(20, 64)
    batch = lay_out([(0, 20, [1, 0])], 16, CPU)
    rotation = kernels.rotation(batch.positions, torch.rand(32), 1.0)
    together, _ = kernels.own_layers([layer], 1e-6)(x.clone(), pool, batch, rotation)

    checked = CheckedKernels(kernels)
    mixed = qkv(checked.add_norm(x, None, norm, 1e-6)[0]).view(20, 4, 32)
    query = checked.rope_store(mixed, pool, 0, batch, rotation, None, spec.kv_scales)
    normed, _ = checked.add_norm(out(checked.attend(query, pool, 0, batch, spec).flatten(1)), x, norm, 1e-6)
    assert torch.equal(together, down(checked.activate(gate_up(normed), SILU)))
    assert kernels.own_layers([replace(layer, matmuls=[qkv, out, gate_up, torch.relu])], 1e-6) is None
