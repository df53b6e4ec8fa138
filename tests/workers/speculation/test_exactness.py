"""Whatever is drafted, a reply is the one that the same runner gives with no drafts."""

import random
from collections import Counter
from math import inf

import pytest
import torch

from kvrelay.workers.engine.step import Draft
from kvrelay.workers.kernels.cpu.kernels import CpuKernels
from kvrelay.workers.kernels.reference import FP8, Kernels
from kvrelay.workers.models.decoder import NativeDecoder
from tests.support.drafters import KINDS, RUNNERS
from tests.support.rig import Rig
from tests.workers.execution import test_cuda_graphs
from tests.workers.models.test_models import GENERIC
from tests.workers.models.tiny_families import FAMILIES, save_family
from tests.workers.models.tiny_models import save_random
from tests.workers.speculation.scenes import (
    Ask,
    Tiny,
    assert_same_replies,
    check_exact,
    drafts_of,
    draw_asks,
    mislead,
    serve,
    without_drafts,
)

RECURRENT = ("qwen3-next", "qwen3.5", "qwen3.5 moe", "nemotron 3")
EVERY_KIND = (*KINDS, RUNNERS)

replays = test_cuda_graphs.replays


def serve_with_trouble(tiny, seed):
    """Requests come one by one, some by a hand-off and some with output, to a worker that may be too small for them.

    Then each reply is a prompt, which shows what the cache has kept. Returns the cases that were reached.
    """
    rng, reached = random.Random(seed), Counter()
    expected = without_drafts(tiny, asks := draw_asks(rng, tiny.vocab_size, 7))
    rig = Rig(overlap=seed % 4 > 0)
    node = tiny.add_to(rig, pools=rng.choice([1, 1.5, 8]), seqs=rng.choice([2, 4, 8]))
    tiny.add_to(rig, "prefill")
    kinds = rng.choice([KINDS[:2], KINDS[2:], EVERY_KIND, EVERY_KIND])
    mislead(node, rng, expected, kinds, rng.choice(["random", "own"]))
    node.engine.speculator.costs.host_gap = rng.choice([0.0, inf])
    node.engine.speculator.costs.add_step = lambda *_, **__: None  # Or this machine's speed would choose the drafts.

    def watch(steps):
        reached["suspension"] += bool(node.scheduler.queues.suspended)
        return len(node.steps) >= steps

    for ask in asks:
        reply = expected.tokens[ask.name]
        output = reply[: rng.randrange(len(reply))] if reply and rng.random() < 0.25 else []
        ask.submit(rig, output=output, via=rng.choice([None, None, "prefill"]), order=("", 0, rng.random()))
        rig.run(until=lambda steps=len(node.steps) + rng.choice([1, 2, 4]): watch(steps))  # noqa: B008
        reached["migration"] += bool(output)
    rig.run()
    assert_same_replies(rig, expected, asks)

    turns = [Ask(f"after {it.name}", [*it.prompt, *expected.tokens[it.name], 7], 1, {"logprobs": 2}) for it in asks]
    serve(rig, turns)
    assert_same_replies(rig, without_drafts(tiny, turns), turns)

    for ask, turn in zip(asks, turns, strict=True):
        reached["a hit in a reply"] += rig.reports[turn.name].cached_tokens > len(ask.prompt)
        reached[rig.finishes[ask.name]] += len(rig.tokens[ask.name]) > 2
    for source in ("context", "model"):
        drafts = drafts_of(node, source)
        reached[f"{source} accepted"] += drafts.accepted
        reached[f"{source} rejected"] += drafts.proposed - drafts.accepted
    reached["slack"] += any(chunk.slack for step in node.launched for chunk in step)
    reached["one step at a time"] += not rig.overlap
    reached["preemption"] += node.scheduler.preemptions
    reached["hand-off"] += node.engine.status().transfers.done
    return reached


def test_any_drafter_leaves_every_reply_and_the_cache_as_they_were(llama):
    tiny = Tiny(llama, draft=llama)
    reached = sum((serve_with_trouble(tiny, seed) for seed in range(24)), Counter())
    assert reached.keys() == {
        *("context accepted", "context rejected", "model accepted", "model rejected", "slack", "one step at a time"),
        *("stop", "length", "error", "preemption", "suspension", "hand-off", "migration", "a hit in a reply"),
    }


def test_right_drafts_are_all_accepted_whatever_the_sampling_fields(llama):
    """The other tests would pass if a wrong penalty or mask only ever rejected a draft."""
    tiny, rng = Tiny(llama), random.Random(0)
    asks = draw_asks(rng, tiny.vocab_size, 40)
    expected = without_drafts(tiny, asks)
    asks = [it for it in asks if expected.finishes[it.name] == "length"]
    mislead(node := tiny.add_to(rig := Rig(overlap=False)), rng, expected, ["right"])
    serve(rig, asks)
    assert_same_replies(rig, expected, asks)
    assert drafts_of(node).accepted == drafts_of(node).proposed > 100


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in RECURRENT])
def test_each_family_verifies_drafts(name, tmp_path):
    save_family(tmp_path, name)
    drafts = drafts_of(check_exact(Tiny(tmp_path), seed=1, count=4))
    assert 0 < drafts.accepted < drafts.proposed


def test_a_model_that_transformers_runs_verifies_drafts(llama, tmp_path):
    save_random(tmp_path, *GENERIC["gemma 2 soft caps"])
    tiny = Tiny(tmp_path, draft=llama)
    assert not isinstance(tiny.model, NativeDecoder)
    drafts = drafts_of(check_exact(tiny, 1, EVERY_KIND, count=4))
    assert 0 < drafts.accepted < drafts.proposed


@pytest.mark.parametrize("kv_dtype", [torch.float32, FP8], ids=["float32", "FP8"])
@pytest.mark.parametrize("kernels", [None, CpuKernels(), Kernels()], ids=["compiled", "torch", "reference"])
def test_each_set_of_kernels_verifies_drafts(llama, kernels, kv_dtype):
    tiny = Tiny(llama, llama, kernels, kv_dtype=kv_dtype)
    # In FP8, a difference in a key's last bit may round it to the next value.
    node = check_exact(tiny, 2, (*KINDS, *[RUNNERS] * 3), tolerance=0.05 if kv_dtype == FP8 else 1e-3)
    assert drafts_of(node).accepted and drafts_of(node, "model").accepted


@pytest.mark.parametrize("family", [None, "gpt-oss"], ids=["llama", "windows"])
@pytest.mark.parametrize("has_model", [False, True], ids=["given drafts", "draft model"])
def test_graphs_verify_as_eager_steps_do_and_their_padding_writes_nothing(llama, family, has_model, replays, tmp_path):
    def capture(node):
        node.runner.capture_graphs()
        assert not node.runner.pool.blocks.any()

    folder = tmp_path if family and save_family(tmp_path, family) else llama
    tiny, kinds = Tiny(folder, folder if has_model else None, Kernels()), (*KINDS, *[RUNNERS] * 15 * has_model)
    eager, graphed = check_exact(tiny, 3, kinds, 6), check_exact(tiny, 3, kinds, 6, capture)
    assert graphed.engine.status().drafts == eager.engine.status().drafts
    assert bool(drafts_of(graphed, "model").accepted) == has_model
    torch.testing.assert_close(
        *(it.runner.pool.blocks.view(torch.float32) for it in (graphed, eager)), atol=1e-3, rtol=0
    )
    verifying = [work for work in replays if getattr(work.args[-1], "verifies", False)]
    assert len(verifying) == sum(any(chunk.lookahead for chunk in step) for step in graphed.launched) > 0


def test_drafts_after_a_prompts_last_token_count_towards_the_penalties(llama):
    tiny, replies = Tiny(llama), []
    for lookahead in (None, lambda sequences: dict.fromkeys(sequences, Draft(8, (7,) * 8, "context"))):
        node = tiny.add_to(rig := Rig())
        node.scheduler.lookahead = lookahead
        rig.submit("a", [7], 12, logit_bias={7: 12.0}, frequency_penalty=2.0)
        rig.run()
        replies.append(rig.tokens["a"])
    assert replies[0] == replies[1] and set(replies[0][:9]) > {7} and node.launched[0][0].lookahead
