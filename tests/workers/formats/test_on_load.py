"""--quantization, on plain checkpoints."""

import pytest
import torch
from safetensors.torch import load_file

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.workers.models.formats import rounding
from kvrelay.workers.models.loader import ModelLoader
from kvrelay.workers.models.weights import StoredWeights
from kvrelay.workers.tensors.shard import ShardSlice
from tests.workers.formats.packed_checkpoints import CPU, logits_of, rounded, values, write_checkpoint
from tests.workers.models.tiny_models import EXPERTS, save_random

pytestmark = pytest.mark.parametrize("flag", ["fp8", "int8"])


def test_logits_are_those_of_the_rounded_weights_with_the_router_plain(flag, tmp_path):
    save_random(tmp_path, "qwen3_moe", EXPERTS | {"tie_word_embeddings": True, "mlp_only_layers": [0]})
    checkpoint, tensors = Checkpoint.from_folder(tmp_path), load_file(tmp_path / "model.safetensors")
    tensors |= {name: rounded(it, flag) for name, it in tensors.items() if "_proj" in name}
    tensors |= {name: rounded(it, "int8") for name, it in tensors.items() if "embed" in name}
    expected = logits_of(write_checkpoint(tmp_path / "rounded", {"config.json": checkpoint.config}, tensors))
    torch.testing.assert_close(logits_of(checkpoint, quantization=flag), expected, atol=2e-4, rtol=1e-4)
    assert not torch.allclose(logits_of(checkpoint), expected, atol=1e-2)
    sizes = [ModelLoader(checkpoint, quantization=it).weight_bytes(torch.float32) for it in (flag, None)]
    assert sizes[0] < 0.3 * sizes[1]


@pytest.mark.parametrize("transposed", [False, True])
def test_every_rank_count_makes_the_same_weights(flag, transposed, tmp_path, monkeypatch):
    monkeypatch.setattr(rounding, "_VALUES_AT_A_TIME", 100)
    plain = torch.randn(2, 11, 30, generator=torch.Generator().manual_seed(0)).bfloat16()
    plain[1, 4] = 0
    checkpoint = write_checkpoint(tmp_path, {"config.json": {}}, {"experts": plain.mT if transposed else plain})
    weights = StoredWeights(checkpoint, CPU, torch.float16, flag)
    part = weights.stacked("experts", 2, ShardSlice(1, 11, 11), ShardSlice(7, 19, 30), transposed=transposed)
    assert (part.element, part.fp8_inputs) == (flag, flag == "fp8")
    assert torch.equal(values(part), rounded(plain.float(), flag)[:, 1:, 7:19])
