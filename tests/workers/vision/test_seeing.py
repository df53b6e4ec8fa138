"""Pictures through the real engine and runner, against transformers. tests/slow has the other families and cases."""

from contextlib import closing

import pytest

from tests.support.rig import Rig
from tests.workers.vision.seeing import Seeing

QUICK = ["idefics3", "gemma 3", "qwen3-vl"]


def check_hand_offs(seeing, **options):
    prompts = seeing.mixed_prompts()
    with closing(Rig()) as rig:
        prefill, decode = (seeing.add_to(rig, role, transport="tcp", **options) for role in ("prefill", "decode"))
        seeing.serve(rig, prompts, via="prefill")
    assert all(rig.reports[name].transferred_tokens == len(prompt.tokens) for name, prompt in prompts.items())
    assert [node.engine.status().images.encodes.done for node in (prefill, decode)] == [3, 0]
    chunks = [chunk for step in prefill.launched for chunk in step]
    is_split = any(it.start < chunk.end < it.end for chunk in chunks for it in chunk.request.images)
    assert is_split != seeing.layout.is_bidirectional


@pytest.mark.parametrize("name", QUICK)
def test_replies_are_transformers_in_small_chunks_and_across_a_hand_off(name, tmp_path):
    check_hand_offs(Seeing(tmp_path, name))
