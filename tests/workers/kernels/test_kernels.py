import sys
from dataclasses import replace

import pytest
import torch

from kvrelay.benchmarks.harness.random_model import TINY_LLAMA, TINY_MOE, write_checkpoint
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.workers.engine.cache.groups import Window
from kvrelay.workers.execution.inputs import Capacity
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.kernels.cases.attention import CASES, check_case
from kvrelay.workers.kernels.checked import KernelMismatchError
from kvrelay.workers.kernels.cpu import kernels as cpu
from kvrelay.workers.kernels.cpu.kernels import CpuKernels
from kvrelay.workers.models.loader import ModelLoader
from kvrelay.workers.startup import warmup
from kvrelay.workers.tensors.kv_cache import allocate_pool

CPU = torch.device("cpu")
needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton exists only for Linux")


def triton_kernels(multiprocessors):
    from kvrelay.workers.kernels.cuda.card import Card
    from kvrelay.workers.kernels.cuda.kernels import TritonKernels

    return TritonKernels(Card(multiprocessors))


def tiny_runner(folder, kernels):
    """One dense layer, and one MoE."""
    config = TINY_LLAMA | TINY_MOE | {"mlp_only_layers": [0]}
    loader = ModelLoader(Checkpoint.from_folder(write_checkpoint(folder, config)), dummy=True)
    model = loader.load(CPU, torch.float32, kernels)
    return Runner(model, allocate_pool(model.layer_states, 16, 16, torch.float32, CPU), Capacity(8, 256, 256))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_cpu_kernels_match_the_reference(name, dtype):
    check_case(CpuKernels(), CASES[name], CPU, dtype)


def test_cpu_decodes_of_unlike_lengths_are_attended_in_separate_groups(monkeypatch):
    monkeypatch.setattr(cpu, "_MAX_GROUP_PADDING", 40)
    check_case(CpuKernels(), CASES["grouped heads"], CPU, torch.float32)


@needs_triton
def test_the_start_up_check_passes_on_the_triton_kernels(tmp_path):
    runner = tiny_runner(tmp_path, kernels := triton_kernels(1))
    warmup.check_kernels(runner)
    assert runner.model.kernels is kernels and runner.pool.blocks[-1].any()


def test_no_step_of_the_start_up_check_writes_a_slot_twice(tmp_path):
    steps = []

    class Watched(CpuKernels):
        def attend(self, query, pool, layer, batch, spec):
            steps.append(batch.slots.tolist())
            return super().attend(query, pool, layer, batch, spec)

    warmup.check_kernels(tiny_runner(tmp_path, Watched()))
    assert len(steps[-1]) == 96 and all(len(set(slots)) == len(slots) for slots in steps)


def test_the_start_up_check_catches_a_wrong_kernel(tmp_path):
    class Forgetful(CpuKernels):
        def attend(self, query, pool, layer, batch, spec):
            return super().attend(query, pool, layer, batch, replace(spec, window=Window(64)))

    with pytest.raises(KernelMismatchError, match="attention"):
        warmup.check_kernels(tiny_runner(tmp_path, Forgetful()))


def test_the_start_up_check_catches_a_wrong_moe(tmp_path):
    class Misrouted(CpuKernels):
        def mix_experts(self, x, experts, chosen, shares):
            return super().mix_experts(x, experts, chosen.flip(1), shares)

    with pytest.raises(KernelMismatchError, match="mixture of experts"):
        warmup.check_kernels(tiny_runner(tmp_path, Misrouted()))
