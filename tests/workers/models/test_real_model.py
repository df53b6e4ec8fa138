"""SmolLM2 in float32, through the real engine and the real transports, against transformers' own tokens."""

import json
import sys

import pytest
import torch

from kvrelay.core.grammars import spellings_of
from kvrelay.frontend.constraints import Json
from kvrelay.frontend.grammar.compiler import to_grammar
from kvrelay.workers.execution.inputs import Capacity
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.kernels.cpu.compiled import fastest_cpu_kernels
from kvrelay.workers.models.loader import ModelLoader
from kvrelay.workers.sampling.grammar_matcher import MatcherFactory
from kvrelay.workers.tensors.kv_cache import allocate_pool
from tests.support.rig import Rig

CPU = torch.device("cpu")
TRANSPORTS = [None, "tcp", *(["nixl"] if sys.platform == "linux" else [])]
STOP = {"stop_token_ids": frozenset({2})}


@pytest.fixture(scope="module")
def model(smollm):
    return ModelLoader(smollm).load(CPU, torch.float32, fastest_cpu_kernels(torch.float32))


@pytest.fixture(scope="module")
def matchers(model, tokenizer):
    return MatcherFactory(lambda: spellings_of(tokenizer), model.vocab_size)


@pytest.fixture
def cluster(model, matchers):
    rigs = []

    def build(transport, blocks=64):
        rigs.append(rig := Rig())
        for name in ["prefill", "decode"] if transport else ["decode"]:
            runner = Runner(
                model, allocate_pool(model.layer_states, blocks, 16, torch.float32, CPU), Capacity(8, 256, 256)
            )
            rig.add(name, runner, block_size=16, step_tokens=24, transport=transport, matchers=matchers)
        return rig, {"via": "prefill"} if transport else {}

    yield build
    for rig in rigs:
        rig.close()


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_greedy_tokens_in_mixed_batches_at_block_edges_and_after_prefix_hits(cluster, transport, prompts, stock_greedy):
    rig, route = cluster(transport)
    for turn in ("cold", "warm"):
        for index, prompt in enumerate(prompts):
            rig.submit(f"{turn}{index}", prompt, 18, **route, **STOP)
        rig.run()
        for index, prompt in enumerate(prompts):
            assert rig.tokens[f"{turn}{index}"] == stock_greedy(prompt, 18)
    assert [rig.reports[f"warm{index}"].cached_tokens for index in range(6)] == [0, 0, 0, 16, 16, 48]
    decode = rig.nodes["decode"]
    if transport:
        assert decode.scheduler.computed_tokens == sum(len(tokens) - 1 for tokens in rig.tokens.values())
    else:
        assert any({end - start > 1 for start, end in step} == {True, False} for step in decode.steps)
    rig.assert_idle()


@pytest.mark.parametrize("transport", TRANSPORTS[::2])
def test_greedy_tokens_under_preemption(cluster, transport, prompts, stock_greedy):
    rig, route = cluster(transport, blocks=7)
    for index, prompt in enumerate(prompts):
        rig.submit(str(index), prompt, 18, **route, **STOP)
    rig.run()
    assert rig.nodes["decode"].scheduler.preemptions
    assert list(rig.tokens.values()) == [stock_greedy(prompt, 18) for prompt in prompts]
    rig.assert_idle()


def test_seeded_sampling_is_the_same_aggregated_disaggregated_and_preempted(cluster, prompts):
    sampling = {"temperature": 1.0, "top_p": 0.95, "top_k": 200, "frequency_penalty": 0.5, "repetition_penalty": 1.1}
    runs = []
    for transport, blocks in [(None, 64), (TRANSPORTS[-1], 64), ("tcp", 4)]:
        rig, route = cluster(transport, blocks)
        for seed in range(3):
            rig.submit(str(seed), prompts[3], 17, seed=seed, **route, **sampling)
        rig.run()
        runs.append(list(rig.tokens.values()))
    assert rig.nodes["decode"].scheduler.preemptions
    assert runs[0] == runs[1] == runs[2]
    assert len({tuple(tokens) for tokens in runs[0]}) == 3


def test_a_schema_holds_with_the_same_tokens_aggregated_disaggregated_and_preempted(cluster, prompts, tokenizer):
    fields = {"ship": {"type": "string", "maxLength": 3}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    params = {"grammar": to_grammar(Json(schema)), "top_k": 5, **STOP}
    runs = []
    for transport, blocks in [(None, 64), ("tcp", 64), ("tcp", 3)]:
        rig, route = cluster(transport, blocks)
        for seed in range(2):
            rig.submit(str(seed), prompts[1][:13], 19, seed=seed, temperature=float(seed), **route, **params)
        rig.run()
        rig.assert_idle()
        assert set(rig.finishes.values()) == {"stop"}
        assert all(report.transport == transport for report in rig.reports.values())
        runs.append(list(rig.tokens.values()))
    assert rig.nodes["decode"].scheduler.preemptions
    assert runs[0] == runs[1] == runs[2]
    for tokens in runs[0]:
        reply = json.loads(b"".join(map(tokenizer.vocabulary.bytes_of, tokens)))
        assert list(reply) == ["ship"] and len(reply["ship"]) <= 3


def test_the_repetition_penalty_is_transformers(cluster, prompts, stock_greedy):
    rig, route = cluster("tcp")
    rig.submit("a", prompts[5], 18, repetition_penalty=1.8, **route, **STOP)
    rig.run()
    assert rig.tokens["a"] == stock_greedy(prompts[5], 18, repetition_penalty=1.8) != stock_greedy(prompts[5], 18)


def test_decode_really_reads_the_transferred_kv(cluster, prompts, stock_greedy):
    rig, route = cluster("tcp")
    rig.submit("a", prompts[5], 6, **route, **STOP)
    rig.run(reads=False)
    rig.nodes["prefill"].runner.pool.views[0].neg_()
    rig.run()
    expected = stock_greedy(prompts[5], 18)[:6]
    assert rig.tokens["a"][0] == expected[0] and rig.tokens["a"] != expected
