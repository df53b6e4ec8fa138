"""What the banner says of speculation, adapters and images."""

import pytest

from kvrelay.cli.commands.serve import banner
from kvrelay.core.config import ServeConfig
from kvrelay.deploy.launch.launch_config import ClusterSummary


@pytest.mark.parametrize(
    ("flags", "found", "words"),
    [
        ({}, {"speculation": "ngram"}, "speculation from the context (ngram)"),
        ({"speculative_method": "off"}, {}, "speculation is off"),
        ({}, {"speculation_obstacle": "it has recurrent layers"}, "speculation is off: it has recurrent layers"),
        (
            {"speculative_model": "org/small", "num_speculative_tokens": 4},
            {"speculation": "draft"},
            "speculation from org/small (draft), with a bound of 4 a step",
        ),
        ({"engine": "vllm"}, {"speculation": "draft"}, "speculation from a draft model (draft)"),
    ],
)
def test_it_says_what_the_workers_do(flags, found, words):
    config = ServeConfig(model="m", **flags)
    summary = ClusterSummary(config, "cpu", "float32", None, 64, 16, 1024, {"template": None}, 0, 1, **found)
    assert f"  drafts     {words}" in banner(config, summary, 1.0).splitlines()


@pytest.mark.parametrize(
    ("flags", "found", "line"),
    [
        ({"lora_modules": "a=/x,b=/y"}, {"lora_room": (8, 64)}, "adapters   a, b; 8 slot(s) of rank 64 on each worker"),
        ({}, {"takes_images": True}, "images     up to 32 in a request; no URL is fetched"),
        ({}, {"image_obstacle": "it has no tower"}, "images     off: it has no tower"),
    ],
)
def test_it_names_adapters_and_images(flags, found, line):
    config = ServeConfig(model="m", **flags)
    summary = ClusterSummary(config, "cpu", "float32", None, 64, 16, 1024, {"template": None}, 0, 1, **found)
    assert f"  {line}" in banner(config, summary, 1.0).splitlines()
