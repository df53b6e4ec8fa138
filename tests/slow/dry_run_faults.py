"""Puts one fault into the real CUDA path, runs a dry run of two layers, and prints its faults as JSON.

It needs a process of its own, as the tests' Triton is the interpreter.
"""

import json
import math
import sys
from dataclasses import replace
from unittest import mock

import torch

from kvrelay.benchmarks.gpu_dry_run.cards import CARDS
from kvrelay.benchmarks.gpu_dry_run.run import run_model
from kvrelay.benchmarks.gpu_dry_run.scenarios import SCENARIOS, TOP_P_256, Scenario
from kvrelay.benchmarks.harness.published.catalogue import Files
from kvrelay.benchmarks.harness.random_model import LLAMA_8B
from kvrelay.workers.engine.cache import cache_manager
from kvrelay.workers.execution.cuda_graphs import StepGraphs
from kvrelay.workers.execution.inputs import StepInputs
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.kernels.cuda.attention import tilings
from kvrelay.workers.kernels.cuda.kernels import TritonKernels
from kvrelay.workers.kernels.cuda.products import kernels as products
from kvrelay.workers.sampling.sampler import Sampler
from kvrelay.workers.startup import warmup
from kvrelay.workers.tensors import memory


def around(owner, name, wrapper):
    real = getattr(owner, name)
    return mock.patch.object(owner, name, lambda *args: wrapper(real, *args))


def positions_on_the_host(real, inputs, shape, spans):
    return replace(real(inputs, shape, spans), positions=torch.zeros(shape.tokens, dtype=torch.int32))


def check_for_nan(real, sampler, logits, *rest):
    assert not math.isnan(logits[0, 0])
    return real(sampler, logits, *rest)


def tile_by_rows(real, triton_kernels, gate_up, activation):
    with mock.patch.object(products, "_ACTIVATED_AT_ONCE", 512 if len(gate_up) == 777 else 1024):
        return real(triton_kernels, gate_up, activation)


def half_a_warm_up(real, runner):
    runner.capacity = runner.capacity._replace(tokens=runner.capacity.tokens // 2)
    real(runner)


def capture_with_torch(real, graphs, work):
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), pool=graphs._memory):
        work()
    return graph


def new_buffer_after_capture(real, runner):
    real(runner)
    runner._inputs._tables, runner._inputs._group_tables = (tables := runner._inputs._tables.clone()), [tables]


def sample_from_probabilities(real, triton_kernels, scores, *rest):
    return real(triton_kernels, scores.float().softmax(-1).log(), *rest)


NARROW, WIDE = tilings._SMALL_MEMORY
FAULTS = {
    "none": lambda: mock.patch.dict({}),
    "positions on the host": lambda: around(StepInputs, "batch", positions_on_the_host),
    "a check for NaN": lambda: around(Sampler, "sample", check_for_nan),
    "a tile that is no power of two": lambda: mock.patch.object(products, "_ACTIVATED_AT_ONCE", 1000),
    "too many stages": lambda: mock.patch.object(tilings, "_SMALL_MEMORY", (replace(NARROW, stages=9), WIDE)),
    "too few warps": lambda: mock.patch.object(tilings, "_SMALL_MEMORY", (NARROW, replace(WIDE, warps=2))),
    "a tile that depends on the rows": lambda: around(TritonKernels, "activate", tile_by_rows),
    "half a warm-up": lambda: around(warmup, "run_largest_steps", half_a_warm_up),
    "torch's own capture": lambda: around(StepGraphs, "_capture", capture_with_torch),
    "no reserve for graphs": lambda: mock.patch.object(memory, "_GPU_RESERVE_BYTES", 0),
    "a new buffer after the capture": lambda: around(Runner, "capture_graphs", new_buffer_after_capture),
    "a cache that finds nothing": lambda: around(cache_manager, "find_hit", lambda real, *args: real(*args[:-1], 0)),
    "an unfused sampler": lambda: around(TritonKernels, "sample", sample_from_probabilities),
}

if __name__ == "__main__":
    prompts = [scenario for scenario in SCENARIOS if scenario.prompts in ([777], [8192])]
    prompts.append(Scenario("a hit", [500], [32], follows_on=True))
    with FAULTS[sys.argv[1]]():
        report = run_model(CARDS[89], Files(LLAMA_8B | {"num_hidden_layers": 2}), [TOP_P_256, *prompts])
    print(json.dumps(report.faults))
