"""Windows and recurrent state in the real engine, on a toy model whose tokens show any wrong block."""

import random

import pytest
import torch

from kvrelay.core.protocol import wire
from kvrelay.core.protocol.block_hashes import BlockHasher
from kvrelay.workers.engine.cache.block_pool import BlockPool
from kvrelay.workers.engine.cache.groups import ALL_FULL, FULL, LayerGroups, Window
from kvrelay.workers.engine.scheduling.scheduler import Scheduler
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.tensors.kv_cache import AttentionState, PoolLayout
from tests.support.rig import Rig
from tests.support.toy_model import ToyRunner, toy_output

BLOCK = 16
MODELS = {
    "windows": LayerGroups((FULL, Window(40), Window(40))),
    "chunks": LayerGroups((FULL, Window(56, is_chunked=True))),
    "recurrent": LayerGroups(state_blocks=5),
    "both": LayerGroups((FULL, Window(40)), state_blocks=3),
}
every_model = pytest.mark.parametrize("groups", MODELS.values(), ids=MODELS)


def text(length, seed):
    return random.Random(seed).choices(range(1000), k=length)


def cluster(groups, blocks=600, names=("prefill", "decode")):
    rig = Rig()
    for name in names:
        rig.add(name, ToyRunner(blocks, BLOCK, groups=groups), block_size=BLOCK, step_tokens=100)
    return rig


def ask(rig, prompt, max_tokens, **options):
    """Returns the reply, and how many of the prompt's tokens came from a cache."""
    rig.submit(name := str(len(rig.tokens)), prompt, max_tokens, **options)
    rig.run()
    assert rig.tokens[name] == toy_output(prompt, max_tokens)
    rig.assert_idle()
    return rig.tokens[name], rig.reports[name].cached_tokens


def evict(node, count):
    node.pool.release(node.pool.allocate(count))


@every_model
@pytest.mark.parametrize("via", [None, "prefill"])
@pytest.mark.parametrize("reply_length", [2, 21, 22, 23, 53, 54, 150])
def test_a_next_turn_computes_at_most_64_tokens_again(groups, via, reply_length):
    rig, prompt = cluster(groups), text(331, 0)
    reply, _ = ask(rig, prompt, reply_length, via=via)
    _, cached = ask(rig, prompt + reply + text(30, 1), 3)
    assert len(prompt + reply) - cached <= 64


@every_model
@pytest.mark.parametrize(("via", "then"), [(None, "decode"), ("prefill", "decode"), ("prefill", "prefill")])
def test_both_workers_resume_at_the_marks_after_all_else_was_evicted(groups, via, then):
    rig, system, question, opening = cluster(groups), text(200, 0), text(300, 1), text(5, 2)
    ask(rig, system + question + opening, 70, via=via, marks=[200, 500])
    evict(node := rig.nodes[then], node.pool.num_free - 32 - 2 * groups.state_blocks - 14 * len(groups.windows))
    assert ask(rig, system + question + text(80, 3), 3, to=then)[1] == 496
    assert ask(rig, system + text(90, 4), 3, to=then)[1] == 192


@pytest.mark.parametrize(("model", "fallback"), [("windows", 320), ("chunks", 336)])  # The second begins a chunk.
def test_in_a_full_cache_windows_resume_in_a_replys_tail_and_no_earlier(model, fallback):
    rig, prompt = cluster(MODELS[model], 200, ["decode"]), text(331, 0)
    for seed in (1, 2, 3, 4):
        ask(rig, text(800, seed), 1)
    reply, _ = ask(rig, prompt, 600)
    ask(rig, text(100, 5), 1)
    assert [ask(rig, prompt + reply[:kept] + [7], 1)[1] for kept in (400, 100)] == [720, fallback]


def test_a_turn_that_computes_cached_blocks_again_outlives_the_turn_that_left_them():
    rig, prompt = cluster(MODELS["recurrent"], 200, ["decode"]), text(331, 0)
    reply, _ = ask(rig, prompt, 105)  # Its last state is a block before its end.
    ask(rig, text(800, 1), 1)
    assert ask(rig, second := prompt + reply + text(300, 2), 1)[1] == 416
    evict(node := rig.nodes["decode"], node.pool.num_free - 60)
    assert ask(rig, [*second, 7], 1)[1] == 720


@pytest.mark.parametrize("reply_length", range(85, 96))
def test_a_next_turn_that_drops_a_replys_last_tokens_hits_in_a_full_cache(reply_length):
    rig, prompt = cluster(MODELS["recurrent"], names=["decode"]), text(331, 0)
    ask(rig, text(9000, 1), 2)
    reply, _ = ask(rig, prompt, reply_length)
    ask(rig, text(500, 2), 2)
    assert len(prompt + reply) - ask(rig, prompt + reply[:-5] + text(30, 3), 3)[1] <= 64


def test_a_prefix_with_no_mark_is_kept_once_two_prompts_have_branched_there():
    rig, shared = cluster(MODELS["recurrent"]), text(200, 0)
    assert [ask(rig, shared + text(100, seed), 2)[1] for seed in (1, 2, 3)] == [0, 0, 192]


def test_a_burst_with_one_prefix_computes_it_at_most_twice():
    rig, shared = cluster(MODELS["recurrent"]), text(400, 0)
    for seed in range(1, 5):
        rig.submit(str(seed), shared + text(50, seed), 2)
    rig.run()
    assert [rig.tokens[str(seed)] for seed in range(1, 5)] == [
        toy_output(shared + text(50, it), 2) for it in range(1, 5)
    ]
    assert rig.nodes["decode"].scheduler.computed_tokens <= 2 * 400 + 4 * 52


def test_a_long_reply_keeps_two_states_and_not_one_for_each_save():
    rig = cluster(LayerGroups(state_blocks=20))
    ask(rig, text(10, 0), 630)
    assert rig.nodes["decode"].pool.num_cached == 639 // BLOCK + 2 * 20


@every_model
def test_a_hand_off_moves_only_what_is_in_view(groups):
    rig = cluster(groups)
    ask(rig, text(1000, 0), 2, via="prefill", marks=[1000])
    in_view = 63 + 5 * (len(groups.windows) - 1) + 2 * groups.state_blocks
    assert 62 < rig.nodes["decode"].engine.status().transfers.bytes / 2**26 <= in_view


@every_model
@pytest.mark.parametrize("via", [None, "prefill"])
def test_requests_that_outgrow_the_smallest_pool_are_preempted_and_end_right(groups, via):
    rig = cluster(groups, groups.most_blocks(300, BLOCK, 100))
    prompts = [text(20 + 7 * seed, seed) for seed in range(4)]
    for index, prompt in enumerate(prompts):
        rig.submit(str(index), prompt, 300 - len(prompt), via=via)
    rig.run()
    assert list(rig.tokens.values()) == [toy_output(prompt, 300 - len(prompt)) for prompt in prompts]
    assert rig.nodes["decode"].scheduler.preemptions
    rig.assert_idle()


def test_the_longest_request_is_the_last_that_fits():
    for groups in (ALL_FULL, *MODELS.values()):
        longest = groups.longest(40, BLOCK, 100, 10_000)
        assert groups.most_blocks(longest, BLOCK, 100) <= 40 < groups.most_blocks(longest + 1, BLOCK, 100)
    assert LayerGroups((Window(40),)).longest(40, BLOCK, 100, 10_000) == 10_000


def held_at_once(layers, pool_bytes, length):
    """The most requests that decode together, of many that arrive at once."""
    layout = PoolLayout(layers, BLOCK, torch.bfloat16)
    pool = BlockPool(pool_bytes // layout.block_bytes)
    scheduler = Scheduler(pool, BlockHasher(b"secret", BLOCK), 256, 8192, layout.groups)
    for index in range(24):
        scheduler.add(
            Sequence(wire.Request(str(index), [index] * (length - 100), wire.SamplingParams(100)), b"", index)
        )
    while step := scheduler.schedule(0):
        for chunk, sequence in zip(*scheduler.update(), strict=True):
            sequence.tokens += [0] * chunk.samples
    assert not step and not scheduler.preemptions
    return sum(len(sequence.tokens) == length for sequence in scheduler.running)


def test_gemma_3_holds_over_four_times_as_many_long_requests_as_with_full_kv():
    gemma = [AttentionState(16, 128, Window(1024 * (layer % 6 < 5))) for layer in range(62)]
    pool_bytes = 4 * 32_000 * 62 * 2 * 16 * 128 * 2
    assert held_at_once([AttentionState(16, 128)] * 62, pool_bytes, 32_000) == 4
    assert held_at_once(gemma, pool_bytes, 32_000) == 19
