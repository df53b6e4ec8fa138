"""The lists of published tensors add up, and the loader's verdict on them can go either way."""

import math
from dataclasses import replace

import pytest

from kvrelay.benchmarks.gpu_dry_run.fake_card.cards import CARDS
from kvrelay.benchmarks.gpu_dry_run.loading.whole import WholeModel
from kvrelay.benchmarks.harness.published.catalogue import catalogue
from kvrelay.core.errors import UnsupportedModelError
from kvrelay.workers.models.architectures import ARCHITECTURES

SINKS = "model.layers.23.self_attn.sinks"


def test_each_list_adds_up_to_its_sources_totals():
    for name, published in catalogue().items():
        if published.totals:
            headers = published.whole().tensors.values()
            found = {"tensors": len(headers), "values": sum(math.prod(header.shape) for header in headers)}
            assert published.totals.items() <= found.items(), name


def test_every_family_has_a_published_checkpoint():
    listed = {ARCHITECTURES[published.config["model_type"]].family for published in catalogue().values()}
    assert listed == {architecture.family for architecture in ARCHITECTURES.values()}


def test_a_published_checkpoint_loads_with_all_its_layers_and_stays_packed():
    whole = WholeModel.load(CARDS[90], catalogue()["gpt-oss-20b"], 1, None)
    assert len(whole.layer_states) == 24 and whole.weight_bytes / 2**30 == pytest.approx(12.82, abs=0.01)


@pytest.mark.parametrize(
    ("tensors", "config", "words"),
    [
        ({SINKS: "BF16 63"}, {}, f"{SINKS} has the shape"),
        ({SINKS: "I32 64"}, {}, f"{SINKS} is int32"),
        ({f"{SINKS}_2": "BF16 64"}, {}, f"hold {SINKS}_2"),
        ({}, {"num_hidden_layers": 25}, "lack model.layers.24"),
        ({}, {"logit_scale": 2}, "logit_scale 2"),
    ],
)
def test_a_wrong_tensor_or_field_is_refused(tensors, config, words):
    published = catalogue()["gpt-oss-20b"]
    published = replace(published, tensors=published.tensors | tensors, config=published.config | config)
    with pytest.raises(UnsupportedModelError, match=words):
        WholeModel.load(CARDS[90], published, 1, None)
