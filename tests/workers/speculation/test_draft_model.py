"""A model that drafts for itself is always right, if its noise and its KV are. Any other is merely exact."""

import random

import pytest

from tests.support.drafters import RUNNERS
from tests.support.rig import Rig
from tests.workers.models.tiny_families import save_family
from tests.workers.models.tiny_models import save_random
from tests.workers.speculation.scenes import (
    Tiny,
    assert_same_replies,
    check_exact,
    drafts_of,
    draw_asks,
    draw_noise,
    mislead,
    without_drafts,
)

OTHER_HEADS = {"hidden_size": 36, "num_attention_heads": 3, "num_key_value_heads": 3, "num_hidden_layers": 1}


@pytest.mark.parametrize("family", [None, "gpt-oss", "deepseek v3"], ids=["llama", "windows", "latent"])
def test_its_own_drafts_are_all_accepted_behind_rejected_ones_and_wherever_its_kv_came_from(llama, family, tmp_path):
    folder = tmp_path if family and save_family(tmp_path, family) else llama
    tiny, rng = Tiny(folder, draft=folder), random.Random(0)
    expected = without_drafts(tiny, asks := draw_asks(rng, tiny.vocab_size, 6, draw_noise))
    assert {bool(ask.params) for ask in asks} == {True, False}
    node = tiny.add_to(rig := Rig(), pools=1.5)
    tiny.add_to(rig, "prefill")
    mislead(node, rng, expected, (RUNNERS, RUNNERS, "right, then wrong"))
    for options in ({}, {"salt": "other", "via": "prefill"}):
        rig.finishes.clear()
        rig.sampled.clear()
        for ask in asks:
            ask.submit(rig, **options)
        rig.run()
        assert_same_replies(rig, expected, asks)
    drafts, chunks = drafts_of(node, "model"), [chunk for step in node.launched for chunk in step]
    assert drafts.accepted == drafts.proposed > 50
    assert node.scheduler.preemptions and node.engine.status().transfers.done
    assert any(chunk.slack and chunk.draft_source == "model" for chunk in chunks)
    assert drafts_of(node).accepted < drafts_of(node).proposed


@pytest.mark.parametrize(
    "changes",
    [
        OTHER_HEADS | {"vocab_size": 300},
        {"vocab_size": 270, "num_hidden_layers": 1},
        {"vocab_size": 600, "num_hidden_layers": 1},
        {"vocab_size": 300, "num_hidden_layers": 1, "max_position_embeddings": 8},
    ],
    ids=["other heads", "smaller vocabulary", "larger vocabulary", "shorter context"],
)
def test_another_model_leaves_the_replies_as_they_were(llama, changes, tmp_path):
    save_random(tmp_path, "llama", changes)
    drafts = drafts_of(check_exact(Tiny(llama, draft=tmp_path), 4, (RUNNERS, RUNNERS, "right"), count=4), "model")
    assert drafts.accepted < drafts.proposed


@pytest.mark.parametrize("is_the_draft", [True, False])
def test_either_model_alone_may_have_windows(llama, is_the_draft, tmp_path):
    save_family(tmp_path, "gemma 3")
    tiny = Tiny(llama, draft=tmp_path) if is_the_draft else Tiny(tmp_path, draft=llama)
    drafts = drafts_of(check_exact(tiny, 5, (RUNNERS, RUNNERS, "right"), count=4), "model")
    assert drafts.accepted < drafts.proposed
