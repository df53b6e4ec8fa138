"""The GPU's grouped LoRA in Triton's interpreter."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton exists only for Linux")

from kvrelay.workers.engine.step import NO_ADAPTER
from kvrelay.workers.kernels.cases.lora import LORA_CASES, LoraCase, random_lora, run_lora_case
from kvrelay.workers.kernels.checked import CheckedKernels, KernelMismatchError
from kvrelay.workers.kernels.cuda.card import Card
from kvrelay.workers.kernels.cuda.kernels import TritonKernels
from kvrelay.workers.kernels.cuda.products import lora
from kvrelay.workers.kernels.specs import AdapterRows
from tests.workers.kernels.interpreter_floats import add_floats

CPU = torch.device("cpu")
SMALL = LoraCase(160, (24, 8), (16, 0, 5))


@pytest.fixture(autouse=True)
def unwritten_memory_is_nan():
    """With this, torch also fills new integers with their largest value."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [*((name, "float16") for name in LORA_CASES), ("odd sizes", "float32"), ("high and low ranks", "bfloat16")],
)
def test_the_kernels_match_the_reference(name, dtype, monkeypatch):
    add_floats(monkeypatch)
    run_lora_case(CheckedKernels(TritonKernels(Card(8))), LORA_CASES[name], CPU, getattr(torch, dtype))


@pytest.mark.parametrize(
    ("slots", "num_slots"),
    [
        ([NO_ADAPTER] * 3, 1),
        ([0] * 32, 1),
        ([2, 0, 1] * 17, 3),  # Each slot's last tile has one row, which is the most tiles.
        (torch.randint(NO_ADAPTER, 9, (1100,), generator=torch.Generator().manual_seed(0)).tolist(), 10),
    ],
)
def test_each_row_with_an_adapter_is_listed_once_in_a_tile_of_its_slot(slots, num_slots):
    listed = lora.list_tiles(torch.tensor(slots, dtype=torch.int32), num_slots, 16)
    count = listed.used.item()
    assert count == sum(-(-slots.count(slot) // 16) for slot in range(num_slots)) <= len(listed.slots)
    tiles = zip(listed.slots[:count].tolist(), listed.rows[:count].tolist(), strict=True)
    found = [(slot, row) for slot, rows in tiles for row in rows if row != -1]
    assert found == sorted((slot, row) for row, slot in enumerate(slots) if slot != NO_ADAPTER)


def test_nothing_is_read_of_a_slot_that_is_being_loaded_or_of_a_row_with_no_adapter():
    generator = torch.Generator().manual_seed(0)
    weights, kernels = random_lora(SMALL, generator, CPU, torch.float16), TritonKernels(Card(8))
    x, before = (torch.randn(4, width, generator=generator).half() for width in (160, 32))
    rows = AdapterRows(torch.tensor([2, NO_ADAPTER, 1, 2], dtype=torch.int32))
    expected = CheckedKernels(kernels).add_lora(before.clone(), x, weights, rows)
    weights.a[:2] = weights.b[:2] = weights.a[2, :, 5:] = weights.b[2, 5:] = x[1:3] = torch.nan
    assert torch.equal(kernels.add_lora(before.clone(), x, weights, rows), expected)
    assert torch.equal(expected[1:3], before[1:3]) and len(rows.kernel_metadata) == 1


@pytest.mark.parametrize("height", [16, 64])
def test_the_first_call_finds_a_fault_at_either_height_though_the_slots_are_empty(height, monkeypatch):
    real = lora.list_tiles
    monkeypatch.setattr(lora, "list_tiles", lambda slots, *sizes: real(slots.roll(int(sizes[1] == height)), *sizes))
    with pytest.raises(KernelMismatchError, match="the adapters' product of 32 by 160"):
        run_lora_case(TritonKernels(Card(1)), LoraCase(160, (24, 8), (0,), rows=(1,)), CPU, torch.float16)
