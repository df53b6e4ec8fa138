"""Adapters on the CPU, by torch's operators and in C."""

from dataclasses import replace

import pytest
import torch

from kvrelay.workers.engine.step import NO_ADAPTER
from kvrelay.workers.kernels.cases.lora import LORA_CASES, LoraCase, random_lora, run_lora_case
from kvrelay.workers.kernels.checked import CheckedKernels
from kvrelay.workers.kernels.cpu.compiled import CompiledKernels
from kvrelay.workers.kernels.cpu.kernels import CpuKernels
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.specs import SILU, AdapterRows, AttentionSpec, DenseLayer
from kvrelay.workers.tensors.batch import lay_out
from kvrelay.workers.tensors.kv_cache import AttentionState, allocate_pool
from tests.workers.kernels.test_compiled import CPU, needs_gcc

PATHS = [CpuKernels, pytest.param(CompiledKernels, marks=needs_gcc)]
RANKS = (1, 64, 0, 7, 16, 2, 33)
# Decodes that share slots, a prompt of more than one group, a short one, base rows and padding.
SLOTS = [3, 0, NO_ADAPTER, 1, 3, 2, 5, 0, 3] + [4] * 71 + [6] * 5 + [NO_ADAPTER] * 3


@pytest.fixture(scope="module")
def kernels():
    return CompiledKernels()


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def random_weights(depth, widths, dtype=torch.float32):
    return random_lora(LoraCase(depth, widths, RANKS, max(RANKS)), torch.default_generator, CPU, dtype)


def random_product(depth, widths, dtype=torch.float32):
    torch.manual_seed(0)
    out, x = torch.randn(len(SLOTS), sum(widths), dtype=dtype), torch.randn(len(SLOTS), depth, dtype=dtype)
    return out, x, random_weights(depth, widths, dtype)


def rows_of(slots):
    return AdapterRows(torch.tensor(slots, dtype=torch.int32))


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(("depth", "widths"), [(1, [1]), (64, [96]), (37, [53, 5, 19]), (150, [801, 790])], ids=str)
def test_they_match_the_reference_and_leave_base_rows_alone(path, dtype, depth, widths):
    out, x, weights = random_product(depth, widths, dtype)
    result, rows = out.clone(), rows_of(SLOTS)
    expected = Kernels().add_lora(out.clone(), x, weights, rows)
    assert path().add_lora(result, x, weights, rows) is result
    torch.testing.assert_close(result, expected, atol=2e-5, rtol=2 * torch.finfo(dtype).eps)
    is_base = rows.slots == NO_ADAPTER
    assert torch.equal(result[is_base], out[is_base]) and not torch.equal(result, out)


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("name", LORA_CASES)
def test_they_pass_the_cases_that_all_paths_share(path, name):
    run_lora_case(CheckedKernels(path()), LORA_CASES[name], CPU, torch.float32)


@pytest.mark.parametrize("path", PATHS)
def test_they_read_only_a_slots_own_rank(path):
    out, x, weights = random_product(20, [30, 9])
    expected = path().add_lora(out.clone(), x, weights, rows_of(SLOTS))
    for slot, rank in enumerate(RANKS):
        weights.a[slot, :, rank:] = weights.b[slot, rank:] = torch.nan
    assert torch.equal(path().add_lora(out, x, weights, rows_of(SLOTS)), expected)


@pytest.mark.parametrize("path", PATHS)
def test_they_take_slices_of_wider_rows_and_a_step_with_no_adapter(path):
    out, x, weights = random_product(20, [30, 9])
    expected = Kernels().add_lora(out.clone(), x, weights, rows_of(SLOTS))
    wide = torch.cat([out, x], 1)
    for slots in SLOTS, [NO_ADAPTER] * len(SLOTS):
        path().add_lora(wide[:, :39], wide[:, 39:], weights, rows_of(slots))
        torch.testing.assert_close(wide, torch.cat([expected, x], 1))
    assert path().add_lora(out[:0], x[:0], weights, rows_of([])).shape == (0, 39)


@needs_gcc
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_row_gets_the_same_bits_alone_as_among_others_on_any_number_of_threads(kernels, threads, dtype):
    out, x, weights = random_product(150, [101, 790], dtype)
    alone = [kernels.add_lora(out[[at]], x[[at]], weights, rows_of([slot])) for at, slot in enumerate(SLOTS)]
    x[[0, 10]] = torch.nan
    for count in 1, 3:
        threads(count)
        together = kernels.add_lora(out.clone(), x, weights, rows_of(SLOTS))
        assert [at for at, row in enumerate(alone) if not torch.equal(row[0], together[at])] == [0, 10]


@needs_gcc
def test_layers_in_one_call_give_the_bits_of_one_kernel_after_another(kernels, threads):
    torch.manual_seed(0)
    shapes = [(40, [64, 32, 32]), (64, [40]), (40, [50, 50]), (50, [40])]
    matmuls = [kernels.own_matmul(torch.randn(sum(widths), depth) / 8, None) for depth, widths in shapes]
    loras, norm, spec = [random_weights(*shape) for shape in shapes], torch.rand(40), AttentionSpec(0.2)
    layer = DenseLayer(norm, None, True, spec, norm, matmuls, loras)
    pool, x = allocate_pool([AttentionState(1, 32)], 6, 16, torch.float32, CPU).views[0], torch.randn(60, 40)
    batch = lay_out([(0, 1, [0]), (0, 9, [1]), (0, 40, [2, 3, 4]), (0, 10, [5])], 16, CPU)
    rows = rows_of([3] + [NO_ADAPTER] * 9 + [1] * 40 + [3] * 10)
    rotation = kernels.rotation(batch.positions, torch.rand(32), 1.0)
    with_slots, without = (kernels.own_layers([it], 1e-6) for it in (layer, replace(layer, loras=[])))
    loras[0].ranks[3] = 5  # A load after the start.

    def project(index, inputs):
        return kernels.add_lora(matmuls[index](inputs), inputs, loras[index], rows)

    qkv = project(0, kernels.add_norm(x, None, norm, 1e-6)[0]).view(60, 4, 32)
    attended = kernels.attend(kernels.rope_store(qkv, pool, 0, batch, rotation, None), pool, 0, batch, spec)
    normed, _ = kernels.add_norm(project(1, attended.flatten(1)), x.clone(), norm, 1e-6)
    expected = project(3, kernels.activate(project(2, normed), SILU))

    base, _ = without(x.clone(), pool, batch, rotation)
    assert torch.equal(with_slots(x.clone(), pool, batch, rotation)[0], base)
    for count in 1, 3:
        threads(count)
        together, _ = with_slots(x.clone(), pool, replace(batch, adapter_slots=rows.slots), rotation)
        assert torch.equal(together, expected)
    assert torch.equal((together == base).all(1), rows.slots == NO_ADAPTER)
    assert kernels.own_layers([replace(layer, loras=loras[:3])], 1e-6) is None
