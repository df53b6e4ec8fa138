import os
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from kvrelay.benchmarks.random_model import TINY_LLAMA, TINY_MIXTURE, write_checkpoint
from kvrelay.core.checkpoint import Checkpoint
from kvrelay.workers import graphs as graph_module
from kvrelay.workers import trials
from kvrelay.workers.group.messages import Forward
from kvrelay.workers.kernels import cpu
from kvrelay.workers.kernels.cases import CASES, check_case
from kvrelay.workers.kernels.checked import KernelMismatchError
from kvrelay.workers.kernels.cpu import CpuKernels
from kvrelay.workers.kv_cache import allocate_pool
from kvrelay.workers.models.loader import ModelLoader
from kvrelay.workers.runner import Runner
from kvrelay.workers.sequence import Chunk

CPU = torch.device("cpu")
needs_triton = pytest.mark.skipif(sys.platform != "linux", reason="Triton exists only for Linux")


def triton_kernels(multiprocessors):
    from kvrelay.workers.kernels.cuda.card import Card
    from kvrelay.workers.kernels.cuda.kernels import TritonKernels

    return TritonKernels(Card(multiprocessors))


def tiny_runner(folder, kernels):
    """One dense layer, and one mixture."""
    config = TINY_LLAMA | TINY_MIXTURE | {"mlp_only_layers": [0]}
    loader = ModelLoader(Checkpoint.from_folder(write_checkpoint(folder, config)), dummy=True)
    model = loader.load(CPU, torch.float32, kernels)
    return Runner(model, allocate_pool(model.kv_shape, 16, 16, torch.float32, CPU))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_cpu_kernels_match_the_reference(name, dtype):
    check_case(CpuKernels(), CASES[name], CPU, dtype)


def test_cpu_decodes_of_unlike_lengths_are_attended_in_separate_groups(monkeypatch):
    monkeypatch.setattr(cpu, "_MAX_GROUP_PADDING", 40)
    check_case(CpuKernels(), CASES["grouped heads"], CPU, torch.float32)


@needs_triton
def test_triton_kernels_compile_for_sm_90(tmp_path):
    script = Path(__file__).with_name("compile_for_sm90.py")
    env = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    kernels = "add_norm attend expert_down expert_product expert_up group_pairs merge plan rope_store rotation route"
    assert result.stdout.split() == [f"{name}_kernel" for name in [*kernels.split(), "silu_mul"]]


@needs_triton
def test_a_graph_captured_on_padding_computes_the_step_that_is_later_copied_into_its_buffer(tmp_path, monkeypatch):
    """Nothing that the host saw at capture may matter at replay. The stand-in graph reruns the captured batch."""
    runner = tiny_runner(tmp_path, triton_kernels(4))
    forward, batches = runner.model.forward, []

    class Graph:
        def replay(self):
            graphs._logits[: len(self.batch.spans)] = forward(self.batch, runner.pool)

    @contextmanager
    def capture(graph, **options):
        yield
        graph.batch = batches[-1]

    monkeypatch.setattr(runner.model, "forward", lambda batch, pool: batches.append(batch) or forward(batch, pool))
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    monkeypatch.setattr(graph_module, "graph_sizes", lambda most: [most])
    for name, stand_in in [("CUDAGraph", Graph), ("graph", capture), ("graph_pool_handle", lambda: None)]:
        monkeypatch.setattr(torch.cuda, name, stand_in)
    graphs = graph_module.DecodeGraphs(runner.model, runner.pool, max_num_seqs=4, max_model_len=48)

    sequences = trials.made_up_sequences([5, 48, 17], runner)
    runner.run([Chunk(s, 0, len(s.tokens) - 1, False) for s in sequences])
    step = [Chunk(s, len(s.tokens) - 1, len(s.tokens), True) for s in sequences]
    assert graphs.size_for(step) == 4
    graphed, announced = Runner(runner.model, runner.pool, graphs), []
    graphed.announce = lambda *step: announced.append(Forward.of(*step))
    torch.testing.assert_close(graphed.logits(step), expected := runner.logits(step))
    graphs._logits.zero_()
    graphs._inputs.zero_()
    graphed.follow(announced[0].unpack(), announced[0].graphed)  # As another rank would.
    torch.testing.assert_close(graphs._logits[:3], expected)
    assert not runner.pool[0].any(), "the padding row wrote to the pool"


@needs_triton
def test_the_start_up_check_passes_on_the_triton_kernels(tmp_path):
    runner = tiny_runner(tmp_path, kernels := triton_kernels(1))
    trials.check_kernels(runner, max_num_seqs=3, max_model_len=24)
    assert runner.model.kernels is kernels and runner.pool[-1].any()


def test_no_step_of_the_start_up_check_writes_a_slot_twice(tmp_path):
    steps = []

    class Watched(CpuKernels):
        def attend(self, query, pool, layer, batch, spec):
            steps.append(batch.slots.tolist())
            return super().attend(query, pool, layer, batch, spec)

    trials.check_kernels(tiny_runner(tmp_path, Watched()), max_num_seqs=256, max_model_len=4096)
    assert len(steps[-1]) == 96 and all(len(set(slots)) == len(slots) for slots in steps)


def test_the_start_up_check_catches_a_wrong_kernel(tmp_path):
    class Forgetful(CpuKernels):
        def attend(self, query, pool, layer, batch, spec):
            return super().attend(query, pool, layer, batch, replace(spec, window=64))

    with pytest.raises(KernelMismatchError, match="attention"):
        trials.check_kernels(tiny_runner(tmp_path, Forgetful()), max_num_seqs=3, max_model_len=4096)


def test_the_start_up_check_catches_a_wrong_mixture(tmp_path):
    class Misrouted(CpuKernels):
        def mix_experts(self, x, experts, chosen, shares):
            return super().mix_experts(x, experts, chosen.flip(1), shares)

    with pytest.raises(KernelMismatchError, match="mixture of experts"):
        trials.check_kernels(tiny_runner(tmp_path, Misrouted()), max_num_seqs=3, max_model_len=24)
