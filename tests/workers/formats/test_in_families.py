"""Each native family takes packed weights wherever it has a matrix, in however many pieces it merges or reorders."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file

from tests.workers.formats.packed_checkpoints import in_fp8_blocks, logits_of, write_checkpoint
from tests.workers.models.tiny_families import FAMILIES, save_family

BLOCK = [20, 20]  # Square, as some families store their experts transposed.


@pytest.mark.parametrize("name", FAMILIES)
def test_an_fp8_copy_gives_the_logits_of_its_dequantised_weights(name, tmp_path):
    save_family(tmp_path, name)
    config, plain = json.loads((tmp_path / "config.json").read_text()), load_file(tmp_path / "model.safetensors")
    packed = dict(plain)
    for key, weight in plain.items():
        if weight.dim() > 1 and re.search(r"(proj[^.]*|\.w[123])(\.weight)?$", key) and not key.endswith("bias"):
            packed[key], packed[f"{key}_scale_inv"], plain[key] = in_fp8_blocks(weight, *BLOCK)
    assert len(packed) > len(plain) + 10
    expected = logits_of(write_checkpoint(tmp_path / "plain", {"config.json": config}, plain))
    config["quantization_config"] = {"quant_method": "fp8", "weight_block_size": BLOCK}
    logits = logits_of(write_checkpoint(tmp_path / "packed", {"config.json": config}, packed))
    torch.testing.assert_close(logits, expected, atol=5e-4, rtol=1e-4)
