"""Attention in which an image's tokens see each other, also the later ones."""

from dataclasses import replace

import pytest
import torch

from kvrelay.workers.engine.cache.groups import Window
from kvrelay.workers.kernels.cpu.compiled import CompiledKernels
from kvrelay.workers.kernels.cpu.kernels import CpuKernels
from kvrelay.workers.kernels.reference import FP8, Kernels, to_pool
from kvrelay.workers.kernels.specs import AttentionSpec, KVScales
from kvrelay.workers.tensors.batch import lay_out
from kvrelay.workers.tensors.kv_cache import AttentionState, allocate_pool
from tests.workers.kernels.test_compiled import CPU, needs_gcc

PATHS = [CpuKernels, pytest.param(CompiledKernels, marks=needs_gcc)]
SPEC = AttentionSpec(0.2, kv_scales=KVScales(0.02, 0.01), sees_whole_images=True)


def batch_with(sequences, images):
    """`images` are ranges of the batch's rows."""
    batch = lay_out(sequences, 16, CPU)
    batch.last_seen = batch.positions.clone()
    for first, end in images:
        batch.last_seen[first:end] = batch.positions[end - 1]
    return batch


def mixed_step(dtype=torch.float32, heads=4):
    """A decode, a prompt that begins and ends with an image, a later chunk with two side by side, and a short one."""
    torch.manual_seed(0)
    pool = allocate_pool([AttentionState(2, 32)], 20, 16, dtype, CPU).views[0]
    pool.copy_(to_pool(torch.randn(pool.shape), dtype, 0.02))
    sequences = [(20, 21, [0, 1]), (0, 40, [2, 3, 4]), (30, 170, list(range(5, 16))), (15, 17, [16, 17])]
    batch = batch_with(sequences, [(1, 10), (22, 41), (50, 130), (130, 175), (181, 183)])
    return torch.randn(183, heads, 32), pool, 0, batch


def test_a_query_sees_its_window_and_the_rest_of_its_image():
    pool = allocate_pool([AttentionState(1, 8)], 1, 16, torch.float32, CPU).views[0].zero_()
    pool[0, 0, 0, 1, :8] = torch.eye(8)  # Each value names its position.
    batch, spec = batch_with([(1, 8, [0])], [(1, 5)]), replace(SPEC, window=Window(3))
    seen = [
        row.nonzero().flatten().tolist() for row in Kernels().attend(torch.ones(7, 1, 8), pool, 0, batch, spec)[:, 0]
    ]
    assert seen == [[0, 1], [0, 1, 2, 3, 4, 5], [1, 2, 3, 4, 5], [2, 3, 4, 5], [3, 4, 5], [4, 5, 6], [5, 6, 7]]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(("dtype", "heads"), [(torch.float32, 4), (FP8, 6)])
@pytest.mark.parametrize(
    "traits", [{}, {"window": Window(21)}, {"window": Window(24, True)}, {"softcap": 2.0}], ids=str
)
def test_the_fast_paths_match_the_reference(path, dtype, heads, traits):
    step, spec = mixed_step(dtype, heads), replace(SPEC, **traits)
    torch.testing.assert_close(path().attend(*step, spec), Kernels().attend(*step, spec), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("path", [Kernels, *PATHS])
def test_a_causal_layer_in_the_same_step_stays_causal(path):
    kernels, (*inputs, batch), causal = path(), mixed_step(), replace(SPEC, sees_whole_images=False)
    whole = kernels.attend(*inputs, batch, SPEC)
    expected = kernels.attend(*inputs, replace(batch, last_seen=None, kernel_metadata={}), SPEC)
    assert torch.equal(kernels.attend(*inputs, batch, causal), expected) and not torch.allclose(whole, expected)
