"""Both engines find the same context length, in either of config.json's spellings."""

import json

import pytest

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.checkpoints.context_length import context_length
from kvrelay.workers.models.loader import ModelLoader

ORIGINAL = "original_max_position_embeddings"
LONGROPE = {"short_factor": [1.0] * 64, "long_factor": [2.0] * 64}


def lengths(folder, config):
    (folder / "config.json").write_text(json.dumps({"num_hidden_layers": 6} | config))
    checkpoint = Checkpoint.from_folder(folder)
    return {ModelLoader(checkpoint).max_model_len, context_length(checkpoint.text_config)}


@pytest.mark.parametrize(
    ("key", "type_key"), [("rope_scaling", "type"), ("rope_scaling", "rope_type"), ("rope_parameters", "rope_type")]
)
@pytest.mark.parametrize(
    ("stated", "kind", "parameters", "expected"),
    [
        (40960, "yarn", {"factor": 4.0, ORIGINAL: 32768}, 131072),
        (32768, "yarn", {"factor": 4.0}, 131072),
        (131072, "yarn", {"factor": 4.0, ORIGINAL: 32768}, 131072),
        (131072, "yarn", {"factor": 2.0, ORIGINAL: 32768}, 131072),
        (131072, "yarn", {"factor": None, ORIGINAL: 32768}, 131072),
        (4096, "linear", {"factor": 4.0}, 16384),
        (4096, "dynamic", {"factor": 4.0}, 4096),
        (131072, "llama3", {"factor": 32.0, ORIGINAL: 8192, "low_freq_factor": 1.0, "high_freq_factor": 4.0}, 131072),
        (131072, "longrope", {"factor": 32.0, ORIGINAL: 4096, **LONGROPE}, 4096),
        (40960, "default", {}, 40960),
    ],
)
def test_each_scaling(key, type_key, stated, kind, parameters, expected, tmp_path):
    config = {"model_type": "qwen3", "max_position_embeddings": stated, key: {type_key: kind, **parameters}}
    assert lengths(tmp_path, config) == {expected}


def by_layer_type(**full):
    plain = {"rope_type": "default", "rope_theta": 1e4}
    return {"rope_parameters": {"sliding_attention": plain, "full_attention": plain | full}}


@pytest.mark.parametrize(
    ("model_type", "rope", "expected"),
    [
        ("gemma3_text", {"rope_scaling": {"rope_type": "linear", "factor": 8.0}, "rope_local_base_freq": 1e4}, 8192),
        ("gemma3_text", by_layer_type(rope_type="linear", factor=8.0), 8192),
        ("gemma3_text", by_layer_type(rope_type="yarn", factor=8.0, **{ORIGINAL: 4096}), 32768),
        ("llama", {"rope_scaling": {"type": "longrope", **LONGROPE}, ORIGINAL: 4096}, 4096),
    ],
)
def test_a_scaling_that_is_spread_over_the_config(model_type, rope, expected, tmp_path):
    assert lengths(tmp_path, {"model_type": model_type, "max_position_embeddings": 8192, **rope}) == {expected}
