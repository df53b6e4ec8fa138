"""Two steps in flight. test_parallel.py has the same for several ranks, and test_sim.py its engine."""

import random
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.protocol.wire import Token
from kvrelay.workers.engine.step import Draft, SamplerOutput, StepResult
from kvrelay.workers.execution.inputs import Capacity
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.kernels.cpu.compiled import fastest_cpu_kernels
from kvrelay.workers.models.loader import ModelLoader
from kvrelay.workers.sampling.grammar_matcher import MatcherFactory
from kvrelay.workers.tensors.kv_cache import allocate_pool
from tests.support.rig import Rig
from tests.support.toy_model import toy_output
from tests.workers.models.tiny_models import save_random

CPU = torch.device("cpu")
SETTINGS = [
    {},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 30, "min_p": 0.01, "logprobs": 2},
    {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    {"temperature": 1.0, "grammar": "start: /(ab|cd|e){9}/"},
    {"temperature": 1.0, "stop_token_ids": frozenset(range(0, 120, 6)), "min_tokens": 3, "logit_bias": {7: 2.0}},
    {"score_prompt": True, "logprobs": 1},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    save_random(folder := tmp_path_factory.mktemp("tiny"), "llama", {"num_hidden_layers": 2})
    return ModelLoader(Checkpoint.from_folder(folder)).load(CPU, torch.float32, fastest_cpu_kernels(torch.float32))


def serve(model, overlap, blocks, via):
    """Requests of every kind arrive and are cancelled between steps. Returns what the others got."""
    rng, rig = random.Random(0), Rig(overlap)
    matchers = MatcherFactory(lambda: [bytes([byte]) for byte in range(120)], 120)
    for name in ("prefill", "decode"):
        runner = Runner(model, allocate_pool(model.layer_states, blocks, 4, torch.float32, CPU), Capacity(8, 16, 64))
        rig.add(name, runner, transport=via and "tcp", matchers=matchers)
    for index, params in enumerate(SETTINGS * 3):
        rig.submit(str(index), rng.choices(range(120), k=rng.randint(1, 30)), 20, via=via, seed=index, **params)
        rig.submit(f"doomed {index}", [index] * 3, 20, **params)
        for _ in range(rng.randrange(4)):
            rig.nodes["decode"].step()
        rig.cancel(f"doomed {index}")
    rig.run()
    rig.assert_idle()
    rig.close()
    assert bool(rig.nodes["decode"].scheduler.preemptions) == (blocks < 100)
    assert not via or any(report.transferred_tokens for report in rig.reports.values() if report)
    names = [name for name in rig.tokens if name.isdigit()]
    return [(rig.tokens[name], rig.finishes[name], rig.prompt_scores.get(name)) for name in names]


@pytest.mark.parametrize(("blocks", "via"), [(200, None), (16, None), (200, "prefill"), (16, "prefill")])
def test_tokens_are_those_of_one_step_at_a_time(model, blocks, via):
    expected = serve(model, False, 200, None)
    assert {finish for _, finish, _ in expected} == {"stop", "length"} and any(scores for *_, scores in expected)
    assert serve(model, True, blocks, via) == expected


@pytest.mark.parametrize("overlap", [True, False])
def test_a_position_whose_mask_was_late_gives_the_same_token_when_it_is_computed_again(model, overlap):
    def tokens_with(late_share):
        rng, rig = random.Random(0), Rig(overlap)
        runner = Runner(model, allocate_pool(model.layer_states, 64, 4, torch.float32, CPU), Capacity(8, 16, 64))
        node = rig.add("decode", runner, matchers=MatcherFactory(lambda: [bytes([byte]) for byte in range(120)], 120))

        def sample(step, histories):
            late = frozenset(row for row, it in histories.items() if it.matcher and rng.random() < late_share)
            pending = runner.sample(step, {row: it for row, it in histories.items() if row not in late})
            node.pending.append(SimpleNamespace(wait=lambda: replace(pending.wait(), late_rows=late)))

        node.sample = sample
        for index in range(6):
            rig.submit(str(index), [index] * 5, 20, seed=index, presence_penalty=0.5, **SETTINGS[4 if index else 1])
        while node.step() or node.matchers_behind:
            while node.matchers_behind:
                node.engine.matcher_advanced(node.matchers_behind.popleft()[0])
        rig.assert_idle()
        return rig.tokens, rig.finishes, node.scheduler.computed_tokens

    (*expected, fewest), (*got, computed) = tokens_with(0), tokens_with(0.3)
    assert got == expected and len(expected[1]) == 6 and computed > fewest


def test_the_next_step_is_launched_before_the_last_ones_token_is_known():
    rig = Rig()
    node = rig.add("decode")
    rig.submit("a", [1, 2], 5)
    node.begin_step()
    assert [chunk.tokens for step, _ in node.scheduler.in_flight for chunk in step] == [(1, 2), ()]
    assert len(node.pending) == 2


def test_with_overlap_off_one_step_is_in_flight():
    rig = Rig(overlap=False)
    node = rig.add("decode")
    rig.submit("a", [1, 2], 5)
    node.begin_step()
    assert node.steps == [[(0, 2)]]


def test_only_the_sampling_of_a_row_with_a_penalty_waits():
    rig = Rig()
    node = rig.add("decode")
    rig.submit("a", [1, 2], 5, presence_penalty=1)
    node.begin_step()
    assert (len(node.steps), len(node.pending)) == (2, 1)


def test_a_prompt_waits_for_at_most_one_step_beyond_the_one_that_runs():
    rig = Rig()
    node = rig.add("decode")
    rig.submit("old", [1, 2], 50)
    for _ in range(5):
        node.step()
    node.begin_step()
    running = len(node.steps) - 2
    rig.submit("new", range(7), 1)
    rig.run()
    assert (0, 7) in node.steps[running + 2]


def test_no_step_is_scheduled_past_the_limit_and_one_past_a_stop_token_is_dropped():
    rig = Rig()
    node = rig.add("decode")
    rig.submit("limit", [1, 2], 3)
    rig.run()
    assert len(node.steps) == 3
    rig.submit("stop", [1, 2], 9, stop_token_ids=frozenset(rig.tokens["limit"][-1:]))
    rig.run()
    assert len(node.steps) == 3 + 4 and rig.tokens["stop"] == rig.tokens["limit"]
    rig.assert_idle()


def test_a_scheduled_step_does_not_change_when_its_sequence_does():
    rig = Rig()
    node = rig.add("decode")
    rig.submit("a", [1, 2, 3], 20)
    node.begin_step()
    steps = [step for step, _ in node.scheduler.in_flight]
    before = repr(steps)
    rig.run()
    assert repr(steps) == before and rig.tokens["a"] == toy_output([1, 2, 3], 20)


@pytest.mark.parametrize(("returned", "kept"), [([5, 6], [5, 6]), ([5, 99, 6], [5, 99])])
def test_a_step_with_lookahead_returns_several_tokens_and_can_give_back_the_unused_room(returned, kept):
    rig = Rig(overlap=False)
    node = rig.add("decode")
    node.scheduler.lookahead = lambda sequences: dict.fromkeys(sequences, Draft(12))
    rig.submit("a", [1, 2], 50, stop_token_ids=frozenset({99}))
    node.step()
    node.begin_step()
    assert node.pool.num_pinned == 4
    node.engine.finish_step(StepResult((SamplerOutput(tuple(map(Token, returned))),)))
    rig.collect()
    for sequence in node.scheduler.running:
        node.scheduler.cache.trim(sequence)
    assert rig.tokens["a"][1:] == kept and node.pool.num_pinned == (0 if 99 in kept else 1)
