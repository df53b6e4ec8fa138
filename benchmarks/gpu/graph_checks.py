"""A worker with four of the model's layers runs each step from a graph and eagerly."""

from functools import partial
from typing import Any

import torch

from kvrelay.benchmarks.gpu.setup import Setup
from kvrelay.benchmarks.gpu.steps import Parts
from kvrelay.benchmarks.random_model import MIXTURE_30B, TINY_MIXTURE
from kvrelay.workers.runner import Runner
from kvrelay.workers.trials import made_up_sequences


def check_mixture_graphs(setup: Setup) -> Parts:
    return check_graphs(setup, MIXTURE_30B if setup.on_gpu else TINY_MIXTURE)


def check_graphs(setup: Setup, mixture: dict[str, Any] | None = None) -> Parts:
    runner = setup.changed({"num_hidden_layers": 4} | (mixture or {})).start_worker(max_num_seqs=96).runner
    assert runner.graphs or not setup.on_gpu, "no graphs were captured"
    for count in (1, 3, 20, 96) if setup.on_gpu else (3,):
        yield f"{count} decode(s)", partial(_compare, runner, count, mixture is not None)


def _compare(runner: Runner, count: int, mixture: bool) -> str:
    eager, on_gpu = Runner(runner.model, runner.pool, runner.capacity), runner.pool.is_cuda
    sequences = made_up_sequences([2 + (37 * index + 300) % 400 // (1 + count // 30) for index in range(count)], runner)
    prefill = tuple(sorted((s.chunk(0, len(s.tokens) - 1, True) for s in sequences), key=lambda chunk: chunk.end))
    decode = tuple(s.chunk(len(s.tokens) - 1, len(s.tokens), True) for s in sequences)
    if on_gpu:
        torch.cuda.set_sync_debug_mode("error")
    try:
        for step in (prefill, decode):
            runner.forward(step)
            runner.sample(step, {})  # Raises if anything in it waits for the GPU.
    finally:
        if on_gpu:
            torch.cuda.set_sync_debug_mode("default")
    graphed, expected = runner.forward(decode).float().clone(), eager.forward(decode).float()
    errors = (graphed - expected).norm(dim=1) / expected.norm(dim=1)
    error = (errors.median() if mixture else errors.max()).item()  # One rounding can pick another expert.
    assert error < 0.05, f"graph and eager logits differ by {error:.3f}"
    return f"logits within {error:.4f} of eager, and no host sync in a step" if on_gpu else "no graphs on a CPU"
