"""Checks that CUDA graphs and eager launches give the same steps, on workers with a few of a model's layers."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from kvrelay.benchmarks.gpu.setup import Setup
from kvrelay.benchmarks.gpu.steps import Parts
from kvrelay.benchmarks.harness.published.catalogue import catalogue
from kvrelay.benchmarks.harness.random_model import MOE_30B, TINY_MOE
from kvrelay.core.protocol.wire import SamplingParams
from kvrelay.workers.engine.step import Step
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.sampling.sampler import Sampler
from kvrelay.workers.startup.warmup import made_up_sequences, with_drafts

_Chunks = list[tuple[int, int]]  # Each sequence's cached tokens and new ones.


def _decodes(count: int) -> _Chunks:
    return [(1 + (37 * index + 300) % 400, 1) for index in range(count)]


_STEPS: dict[str, _Chunks] = {
    "3 decodes": _decodes(3),
    "5 decodes and a prompt of 20": [*_decodes(5), (0, 20)],
    "1 decode": _decodes(1),
    "20 decodes": _decodes(20),
    "96 decodes": _decodes(96),
    "a decode of 8,000 among 40": [*_decodes(40), (8000, 1)],
    "a prompt of 7": [(0, 7)],
    "a prompt of 512": [(0, 512)],
    "32 tokens on a prefix of 8,000": [(8000, 32)],
    "80 decodes and 4 prompts": [*_decodes(80), (90, 2), (0, 3), (700, 130), (0, 200)],
}
# Each sequence's cached tokens and drafts.
_DRAFT_STEPS: dict[str, _Chunks] = {
    "3 rows with 0, 2 and 9 drafts": [(40, 0), (15, 2), (150, 9)],
    "3 drafts": [(300, 3)],
    "31 drafts on a prefix of 8,000": [(8000, 31)],
    "12 rows with 1 to 12 drafts": [(37 * count, count) for count in range(1, 13)],
}

# Published configs with random weights: one for each kind of state, and two with packed weights. Each with whether it
# has experts. FP8 is left out, as a graph's padding may decide whether a matmul rounds its inputs.
_FAMILIES = {
    "windows, sinks and MXFP4": ("gpt-oss-20b", True),
    "latent attention": ("GLM-4.7-Flash", True),
    "a delta net": ("Qwen3.5-27B", False),
    "Mamba-2": ("Nemotron-3-Nano-NVFP4", True),
    "INT4": ("Qwen3-32B-AWQ", False),
}
_TINY = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 64, "vocab_size": 512}
_TINY |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), 0)


def check_family_graphs(setup: Setup) -> Parts:
    for kind, (name, moe) in _FAMILIES.items():
        config = catalogue()[name].cut().text_config | ({} if setup.on_gpu else _TINY)
        yield kind, partial(_compare_all, setup, config, moe)


def check_moe_graphs(setup: Setup) -> Parts:
    return check_graphs(setup, MOE_30B if setup.on_gpu else TINY_MOE)


def check_graphs(setup: Setup, moe: dict[str, Any] | None = None) -> Parts:
    runner = setup.changed({"num_hidden_layers": 4} | (moe or {})).start_worker(max_num_seqs=96).runner
    for name in list(_STEPS)[: None if setup.on_gpu else 2]:
        yield name, partial(_compare, runner, _STEPS[name], moe is not None)
    for name in list(_DRAFT_STEPS)[: None if setup.on_gpu else 1]:
        yield name, partial(_compare_drafts, runner, _DRAFT_STEPS[name], moe is not None)
    yield "eager steps", partial(_run_eagerly, runner)


def _compare_all(setup: Setup, config: dict[str, Any], moe: bool) -> str:
    gc.collect()  # The last family's worker.
    torch.cuda.empty_cache()
    worker = setup.with_model(config).start_worker(max_num_seqs=96)
    try:
        steps = list(_STEPS.items())[: None if setup.on_gpu else 2]
        outcomes = [f"{name}: {_compare(worker.runner, chunks, moe)}" for name, chunks in steps]
        if worker.rank.speculation:
            steps = list(_DRAFT_STEPS.items())[: None if setup.on_gpu else 1]
            outcomes += [f"{name}: {_compare_drafts(worker.runner, chunks, moe)}" for name, chunks in steps]
        return "\n    ".join([f"eager steps: {_run_eagerly(worker.runner)}", *outcomes])
    finally:
        worker.close()


@torch.inference_mode()
def _compare(runner: Runner, chunks: _Chunks, moe: bool) -> str:
    eager = Runner(runner.model, runner.pool, runner.capacity)
    sequences = made_up_sequences([cached + new for cached, new in chunks], runner)
    blocks, states = runner.pool.blocks, [block for sequence in sequences for block in sequence.blocks.state]
    blocks[states] = 0  # No layer writes the end of a state's last block.
    for sequence, (cached, _) in zip(sequences, chunks, strict=True):
        sequence.request.params = SamplingParams(1, seed=sequence.row, temperature=0.6, top_p=0.9)
        eager.run((sequence.chunk(0, max(1, cached), False),))
    step = tuple(s.chunk(cached, len(s.tokens), True) for s, (cached, _) in zip(sequences, chunks, strict=True))
    assert not runner.pool.blocks.is_cuda or (runner.graphs and runner.graphs.shape_for(step)), "no graph runs the step"

    before = blocks[states]
    with _waits_forbidden(runner):
        graphed = runner.forward(step).clone()  # First, so that it cannot read KV that only the eager pass stored.
        launched = runner.sample(step, {})
    outcomes = list(launched.wait().outcomes)
    sampler = Sampler(runner.model.kernels, torch.zeros(len(step), dtype=torch.int32, device=graphed.device))
    sampled = sampler.sample(graphed, step, {})
    after, blocks[states] = blocks[states], before  # A step advances a recurrent state in place.
    worst = _worst_error("logits", graphed, eager.forward(step), moe)
    if states:
        by_graph, by_eager = (it.view(torch.float32).view(len(step), -1) for it in (after, blocks[states]))
        _worst_error("states", by_graph, by_eager, moe)
    assert outcomes == sampled.outcomes(), "the sampler's graph draws other tokens than its eager launches"
    return f"logits within {worst:.4f} of eager, the same tokens, and no wait" if runner.graphs else "a CPU has none"


@torch.inference_mode()
def _compare_drafts(runner: Runner, chunks: _Chunks, moe: bool) -> str:
    """A step with drafts, and a decode that is launched behind it, beside eager steps of one token for each row.

    The drafts are random, so the device must move the decode back by nearly all of them.
    """
    eager = Runner(runner.model, runner.pool, runner.capacity)
    sequences = made_up_sequences([cached + drafts + 2 for cached, drafts in chunks], runner)
    for sequence, (cached, _) in zip(sequences, chunks, strict=True):
        sequence.tokens.pop()  # Its place is for the decode.
        sequence.request.params = SamplingParams(64, seed=sequence.row, temperature=0.6, top_p=0.9)
        eager.run((sequence.chunk(0, cached, False),))
    step = tuple(with_drafts(sequence, drafts) for sequence, (_, drafts) in zip(sequences, chunks, strict=True))
    decode = tuple(
        replace(sequence.decode_chunk(len(sequence.tokens)), slack=chunk.lookahead)
        for sequence, chunk in zip(sequences, step, strict=True)
    )
    assert not runner.pool.blocks.is_cuda or (runner.graphs and runner.graphs.shape_for(step)), "no graph runs the step"

    with _waits_forbidden(runner):
        verified = runner.forward(step).clone()
        launched = runner.sample(step, {})
        decoded = runner.forward(decode).clone()
    plain_verified, plain_decoded = [], []
    for sequence, chunk, outcome in zip(sequences, step, launched.wait().outcomes, strict=True):
        positions = range(chunk.start, chunk.end + chunk.lookahead)
        plain_verified += [eager.forward((sequence.chunk(at, at + 1, True),)).clone() for at in positions]
        sequence.tokens[chunk.end :] = [token.id for token in outcome.tokens]
        plain_decoded.append(eager.forward((sequence.decode_chunk(len(sequence.tokens) - 1),)).clone())
    worst = _worst_error("logits of drafts", verified, torch.cat(plain_verified), moe)
    worst = max(worst, _worst_error("logits after drafts", decoded, torch.cat(plain_decoded), moe))
    return f"logits within {worst:.4f} of one-token steps, " + ("and no wait" if runner.graphs else "with no graph")


@torch.inference_mode()
def compare_with_and_without(runner: Runner, step: Step, plain: Step) -> str:
    """One graph replays a step that has adapters or shifted positions, and then the same one without them."""
    eager = Runner(runner.model, runner.pool, runner.capacity, images=runner.images)
    assert not runner.pool.blocks.is_cuda or (runner.graphs and runner.graphs.shape_for(step)), "no graph runs the step"
    with _waits_forbidden(runner):
        graphed = [runner.forward(it).clone() for it in (step, plain)]
    pairs = zip(graphed, (step, plain), strict=True)
    worst = max(_worst_error("logits", logits, eager.forward(it), moe=False) for logits, it in pairs)
    effect = ((graphed[0] - graphed[1]).float().norm(dim=1) / graphed[1].float().norm(dim=1)).max().item()
    assert effect > max(2 * worst, 0.01), f"they move the logits by only {effect:.4f}, and rounding by {worst:.4f}"
    against = f"within {worst:.4f} of eager, with no wait" if runner.graphs else "a CPU has no graph"
    return f"they move the logits by {effect:.3f}; {against}"


def _worst_error(what: str, graphed: Tensor, eager: Tensor, moe: bool) -> float:
    """Each has a row for each sequence."""
    errors = (graphed.float() - eager.float()).norm(dim=1) / eager.float().norm(dim=1)
    # In an MoE model one rounding can pick another expert, which moves that row far more.
    worst, typical = errors.max().item(), errors.median().item()
    limit = 0.7 if moe else 0.05  # Unrelated rows differ by 1.4.
    assert worst < limit and (typical < 0.05 or len(errors) < 4), f"graph and eager {what} differ by {errors.tolist()}"
    return float(worst)


def _run_eagerly(runner: Runner) -> str:
    """Beyond the graphs' sizes, with penalties, log probabilities and a scored prompt."""
    length = min(3000, runner.capacity.tokens - 1)
    short, long = sequences = made_up_sequences([1, length], runner)
    step = short.chunk(0, 1, True), long.chunk(0, length, True, range(100))
    with _waits_forbidden(runner):
        runner.forward(step)
        launched = runner.sample(step, {sequence.row: sequence.history() for sequence in sequences})
    outcomes = launched.wait().outcomes
    assert [(len(outcome.tokens), len(outcome.scores)) for outcome in outcomes] == [(1, 0), (1, 100)], outcomes
    return "no wait"


@contextmanager
def _waits_forbidden(runner: Runner) -> Iterator[None]:
    if not runner.pool.blocks.is_cuda:
        yield
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")
