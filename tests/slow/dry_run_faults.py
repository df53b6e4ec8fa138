"""Puts one fault into the real CUDA path, runs a dry run of two layers, and prints its faults as JSON.

It needs a process of its own, as the tests' Triton is the interpreter.
"""

import json
import math
import sys
import threading
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from unittest import mock

import torch

from kvrelay.benchmarks.gpu_dry_run.fake_card import copy_threads, runtime
from kvrelay.benchmarks.gpu_dry_run.fake_card.cards import CARDS
from kvrelay.benchmarks.gpu_dry_run.run import run_model
from kvrelay.benchmarks.gpu_dry_run.scenarios import DRAFT_MODEL_SCENARIOS, SCENARIOS, TOP_P_256, Scenario
from kvrelay.benchmarks.harness.published.catalogue import Files
from kvrelay.benchmarks.harness.random_model import LLAMA_8B
from kvrelay.benchmarks.harness.random_vision import GEMMA3_27B
from kvrelay.workers.engine.cache import cache_manager
from kvrelay.workers.engine.tiers.host_tier import HostTier
from kvrelay.workers.execution.cuda_graphs import StepGraphs
from kvrelay.workers.execution.draft_model import DraftModel
from kvrelay.workers.execution.inputs import StepInputs
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.kernels.cuda.attention import tilings
from kvrelay.workers.kernels.cuda.kernels import TritonKernels
from kvrelay.workers.kernels.cuda.products import kernels as products
from kvrelay.workers.models.adapters.bank import AdapterBank
from kvrelay.workers.offload import host_memory
from kvrelay.workers.offload.copier import RankCopier
from kvrelay.workers.offload.host_memory import HostMemory
from kvrelay.workers.sampling.sampler import Sampler
from kvrelay.workers.startup import warmup
from kvrelay.workers.tensors import memory
from kvrelay.workers.vision.encoder import ImageEncoder
from kvrelay.workers.vision.towers import Tower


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
    runner._inputs.first_tables = tables


def sample_from_probabilities(real, triton_kernels, scores, *rest):
    return real(triton_kernels, scores.float().softmax(-1).log(), *rest)


def to_host_by(
    copy, *, stream=lambda tier: tier._streams[0], mode=torch.inference_mode, then=lambda it: it.synchronize()
):
    def to_host(tier, blocks, slots):
        with torch.cuda.stream(stream(tier)), mode():
            for block, slot in zip(blocks, slots, strict=True):
                copy(tier.slots[slot], tier._pool[block])
            (ended := torch.cuda.Event()).record()
        then(ended)

    return mock.patch.object(HostMemory, "to_host", to_host)


def plainly(slot, block):
    slot.copy_(block, non_blocking=True)


def with_scratch(slot, block):
    torch.empty_like(block)
    plainly(slot, block)


def on_the_callers_thread(copier, copy, ended):
    ended(copier._carry_out(copy))


def copies_that_are_awaited():
    def copy_and_wait(real, copier, copy, ended):
        done = threading.Event()
        real(copier, copy, lambda failed: (ended(failed), done.set()))
        done.wait()

    stack = ExitStack()
    stack.enter_context(mock.patch.object(copy_threads, "_PATIENCE_S", 1))
    stack.enter_context(around(RankCopier, "copy", copy_and_wait))
    return stack


def no_graph_for_drafts(real, graphs, step):
    return None if any(chunk.drafts for chunk in step) else real(graphs, step)


def slack_on_the_host(real, inputs, packed):
    if packed.slack.size:
        inputs.rejected.tolist()
    return real(inputs, packed)


def drafts_always_read(real, runner, step, histories):
    return real(runner, runner.with_drafts(step), histories)


def drafts_read_after_the_pass(real, runner, step):
    runner._now().synchronize()
    return real(runner, step)


def no_stream_for_loads(real, bank):
    real(bank)
    bank._stream = None


def then_wait_for_the_card(real, *args):
    real(*args)
    torch.cuda.synchronize()


def no_graph_for_adapters(real, graphs, step):
    return None if any(chunk.request.adapter for chunk in step) else real(graphs, step)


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
TIER_FAULTS = {
    "a tier that is not pinned": lambda: mock.patch.object(HostMemory, "_pin", lambda tier: None),
    "a copy across two ranges": lambda: mock.patch.object(host_memory, "_COPY_BYTES", 2**40),
    "a blocking copy": lambda: to_host_by(torch.Tensor.copy_),
    "the model's stream": lambda: to_host_by(plainly, stream=lambda tier: None),
    "one stream for both ways": lambda: to_host_by(plainly, stream=lambda tier: tier._streams[1]),
    "a kernel": lambda: to_host_by(lambda slot, block: plainly(slot, block.add_(0))),
    "scratch memory": lambda: to_host_by(with_scratch),
    "no wait for the bytes": lambda: to_host_by(plainly, then=lambda ended: None),
    "a wait for the whole card": lambda: to_host_by(
        plainly, then=lambda it: (torch.cuda.synchronize(), it.synchronize())
    ),
    "steps queued behind a copy": lambda: to_host_by(plainly, then=lambda it: (it.wait(), it.synchronize())),
    "no inference mode": lambda: to_host_by(lambda slot, block: block.copy_(slot, non_blocking=True), mode=nullcontext),
    "copies on the caller's thread": lambda: mock.patch.object(RankCopier, "copy", on_the_callers_thread),
    "copies that are awaited": copies_that_are_awaited,
    "the whole node's share": lambda: around(host_memory, "default_bytes", lambda real, pool, share: real(pool, 1)),
    "no tier": lambda: mock.patch.object(host_memory, "_TOTAL_SHARE", 0),
    "a tier that keeps nothing": lambda: mock.patch.object(HostTier, "write", lambda tier: None),
}
DRAFT_FAULTS = {
    "a draft model": lambda: mock.patch.dict({}),
    "no graph for drafts": lambda: around(StepGraphs, "shape_for", no_graph_for_drafts),
    "no graph for the draft model": lambda: mock.patch.object(DraftModel, "capture_graphs", lambda *args: None),
    "slack on the host": lambda: around(StepInputs, "take_up_slack", slack_on_the_host),
    "drafts that are always read": lambda: around(Runner, "sample", drafts_always_read),
    "drafts read after the pass": lambda: around(Runner, "with_drafts", drafts_read_after_the_pass),
}
ADAPTER_FAULTS = {
    "adapters": lambda: mock.patch.dict({}),
    "a load on the model's stream": lambda: around(AdapterBank, "finish", no_stream_for_loads),
    "a load that is not awaited": lambda: mock.patch.object(AdapterBank, "_copy", lambda bank, to, values: to.zero_()),
    "a load that waits for the card": lambda: around(AdapterBank, "_copy", then_wait_for_the_card),
    "a load with scratch memory": lambda: around(
        AdapterBank, "_copy", lambda real, bank, to, it: real(bank, to + 0, it)
    ),
    "no graph for adapters": lambda: around(StepGraphs, "shape_for", no_graph_for_adapters),
}
IMAGE_FAULTS = {
    "images": lambda: mock.patch.dict({}),
    "no image in the warm-up": lambda: mock.patch.object(warmup, "with_image", lambda it, runner: it.chunk(0, 9, True)),
    "no warm-up for the tower": lambda: mock.patch.object(ImageEncoder, "warm_up", lambda encoder: None),
    "pixels on the host": lambda: mock.patch.object(Tower, "_pixels", lambda tower, values: values.bfloat16()),
    "embeddings that are not recorded": lambda: mock.patch.object(runtime, "record_stream", lambda *args: None),
}

if __name__ == "__main__":
    prompts = [scenario for scenario in SCENARIOS if scenario.prompts in ([777], [8192])]
    prompts.append(Scenario("a hit", [500], [32], follows_on=True))
    files, is_of_the_tier = Files(LLAMA_8B | {"num_hidden_layers": 2}), sys.argv[1] in TIER_FAULTS
    with (FAULTS | TIER_FAULTS | DRAFT_FAULTS | ADAPTER_FAULTS | IMAGE_FAULTS)[sys.argv[1]]():
        if sys.argv[1] in DRAFT_FAULTS:
            drafting = [scenario for scenario in DRAFT_MODEL_SCENARIOS if scenario.drafts]
            report = run_model(CARDS[89], files, drafting, draft=files, compiles=False)
        elif sys.argv[1] in ADAPTER_FAULTS:
            report = run_model(CARDS[89], files, [], compiles=False, max_loras=8)
        elif sys.argv[1] in IMAGE_FAULTS:
            seeing = GEMMA3_27B.changed({"num_hidden_layers": 2}, {"num_hidden_layers": 2})
            files = Files(seeing.config, processor=seeing.files)
            report = run_model(CARDS[89], files, [], compiles=False, image_cache_tokens=1024)
        else:
            scenarios = [] if is_of_the_tier else [TOP_P_256, *prompts]
            report = run_model(CARDS[89], files, scenarios, compiles=not is_of_the_tier)
    print(json.dumps(report.faults))
