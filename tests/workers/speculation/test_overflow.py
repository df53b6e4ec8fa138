"""A draft whose KV is not finite spoils the rows before it, as attention weighs its values by zero."""

import random
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.workers.engine.step import NOT_FINITE, Draft
from kvrelay.workers.kernels.cpu.kernels import CpuKernels
from kvrelay.workers.kernels.reference import Kernels
from tests.support.rig import Rig
from tests.workers.speculation.scenes import (
    FORBIDDEN,
    Ask,
    Tiny,
    assert_same_replies,
    draw_params,
    mislead,
    serve,
    without_drafts,
)

BROKEN = sorted(FORBIDDEN)[:12]  # Tokens whose embeddings are not numbers.


@pytest.fixture(scope="module")
def broken(llama, tmp_path_factory):
    folder = shutil.copytree(llama, tmp_path_factory.mktemp("broken"), dirs_exist_ok=True)
    weights = {name: it.clone() for name, it in load_file(folder / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][BROKEN] = torch.nan
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("overlap", [True, False])
@pytest.mark.parametrize("kernels", [None, CpuKernels(), Kernels()], ids=["compiled", "torch", "reference"])
def test_a_request_fails_only_where_it_would_with_no_drafts(broken, kernels, overlap):
    tiny, rng = Tiny(broken, kernels=kernels), random.Random(0)
    asks = [Ask(f"r{n}", rng.choices(range(100, 300), k=9), 24, draw_params(rng, 300)) for n in range(12)]
    expected = without_drafts(tiny, asks)
    assert NOT_FINITE.error in expected.errors.values() and "length" in expected.finishes.values()
    for policy in ("random", "own"):
        mislead(tiny.add_to(rig := Rig(overlap), seqs=4), rng, expected, ["stops", "right"], policy)
        serve(rig, asks)
        assert_same_replies(rig, expected, asks)


def test_a_drafter_that_always_overflows_costs_one_attempt(broken):
    tiny = Tiny(broken, kernels=Kernels())
    asks = [Ask("a", [7, 8, 9], 12, {"logit_bias": dict.fromkeys(BROKEN, -100.0)})]
    node = tiny.add_to(rig := Rig(overlap=False))
    node.scheduler.lookahead = lambda sequences: dict.fromkeys(sequences, Draft(1, (BROKEN[0],), "context"))
    serve(rig, asks)
    assert_same_replies(rig, without_drafts(tiny, asks), asks)
    assert rig.finishes["a"] == "length" and sum(chunk.lookahead for step in node.launched for chunk in step) == 1
