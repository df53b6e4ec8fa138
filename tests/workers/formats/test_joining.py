"""Weights of unlike layouts become one matrix, or one stack of experts, with no rounding."""

import pytest
import torch

from kvrelay.core.errors import UnsupportedModelError
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.models.linear import Linear, pack_weights
from kvrelay.workers.tensors.packed import Packed, join_rows, stack
from tests.workers.formats.packed_checkpoints import HIDDEN, INNER, MLP, Fixture, values


def downs(names, folder):
    return [Fixture(name).weights(folder / name).matrix(f"{MLP}.down_proj", HIDDEN, INNER) for name in names.split()]


@pytest.mark.parametrize(
    ("names", "element", "group"),
    [
        ("ct-fp8-tensor modelopt-fp8 ct-fp8-channel", "fp8", 96),
        ("ct-fp8-channel fp8-block ct-mxfp8", "fp8", 8),
        ("ct-mxfp4 ct-nvfp4 modelopt-nvfp4", "fp4", 16),
        ("ct-nvfp4 ct-fp8-channel", "fp8", 16),
        ("ct-int4 gptq-int4 awq", "int4", 8),
        ("ct-int4 ct-int8 ct-int4-zeros gptq-int8", "int8", 16),
    ],
)
def test_they_stay_packed_and_exact(names, element, group, tmp_path):
    parts = downs(names, tmp_path)
    expected = torch.stack([values(part) for part in parts])
    for whole in (join_rows(parts), stack(iter(parts), len(parts))):
        assert isinstance(whole, Packed) and (whole.element, whole.group) == (element, group)
        assert torch.equal(values(whole).view_as(expected), expected)


def test_one_plain_expert_makes_them_all_plain(tmp_path):
    experts = [*downs("awq ct-int4", tmp_path), torch.randn(HIDDEN, INNER), *downs("ct-nvfp4", tmp_path)]
    assert torch.equal(stack(experts, 4), torch.stack([values(it) for it in experts]))


@pytest.mark.parametrize(("names", "words"), [("awq ct-nvfp4", "mix fp4 and int4"), ("awq gptq-desc-act", "g_idx")])
def test_those_with_no_common_layout_are_refused(names, words, tmp_path):
    with pytest.raises(UnsupportedModelError, match=words):
        join_rows(downs(names, tmp_path))


def test_an_embedding_keeps_its_rows_when_its_plain_copy_would_be_dropped(monkeypatch):
    monkeypatch.setattr("kvrelay.workers.tensors.memory.free_bytes", lambda device: 0)
    table, ids = torch.randn(20, 8), torch.tensor([3, 19])
    pack_weights([linear := Linear(table, is_embedding=True)], Kernels())
    assert torch.equal(linear.rows(ids, table), table[ids])
    torch.testing.assert_close(linear(table), table @ table.T)
