"""Chunks, FP8 pools, latents and recurrent state, in both of the CPU's fast paths."""

import pytest
import torch

from kvrelay.workers.kernels.cases.attention import Case, check_case
from kvrelay.workers.kernels.cases.layer_state import (
    LATENT_CASES,
    RECURRENT_CASES,
    LatentCase,
    RecurrentCase,
    run_latent_case,
    run_recurrent_case,
)
from kvrelay.workers.kernels.checked import CheckedKernels
from kvrelay.workers.kernels.cpu import recurrence
from kvrelay.workers.kernels.cpu.compiled import CompiledKernels, WideningKernels
from kvrelay.workers.kernels.cpu.kernels import CpuKernels
from kvrelay.workers.kernels.reference import FP8, to_pool
from kvrelay.workers.kernels.specs import AttentionSpec, KVScales, Scan
from kvrelay.workers.tensors.batch import lay_out
from kvrelay.workers.tensors.kv_cache import AttentionState, allocate_pool
from tests.workers.kernels.test_compiled import CPU, needs_gcc

TORCH = [(CpuKernels, torch.float32), (CpuKernels, torch.bfloat16)]
COMPILED = pytest.param(CompiledKernels, torch.float32, marks=needs_gcc)
WIDENING = pytest.param(WideningKernels, torch.bfloat16, marks=needs_gcc)


@pytest.mark.parametrize(("path", "dtype"), [*TORCH, COMPILED])
def test_latent_attention_matches_the_reference(path, dtype):
    checked = CheckedKernels(path())
    for case in *LATENT_CASES.values(), LatentCase(2, 64, 32, fp8=True), LatentCase(50, 32, 8):
        run_latent_case(checked, case, CPU, dtype)


@pytest.mark.parametrize(("path", "dtype"), [*TORCH, COMPILED])
def test_chunks_of_any_size_match_the_reference_in_any_pool(path, dtype):
    kernels = path()
    for size, block_size, fp8 in (1, 16, False), (7, 5, True), (32, 16, True), (100, 40, False):
        case = Case(dim=32, block_size=block_size, window=size, is_chunked=True, fp8=fp8, sinks=size == 32)
        check_case(kernels, case, CPU, dtype)


@pytest.mark.parametrize(("path", "dtype"), [*TORCH, COMPILED, WIDENING])
def test_recurrent_layers_match_the_reference(path, dtype, monkeypatch):
    monkeypatch.setattr(recurrence, "_MAX_RUN_BYTES", 2**18)  # Two of the largest states, so three take two runs.
    checked = CheckedKernels(path())
    for case in *RECURRENT_CASES.values(), RecurrentCase(False, 1, 1, 20, 149), RecurrentCase(True, 1, 3, 37, 5):
        run_recurrent_case(checked, case, CPU, dtype)


@pytest.mark.parametrize("path", [CpuKernels, pytest.param(CompiledKernels, marks=needs_gcc)])
def test_an_fp8_pool_rounds_and_reads_every_value_as_torch_does(path):
    kernels, codes = path(), torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (codes[1:] + codes[:-1]) / 2
    sizes = torch.cat(
        [codes, ties, ties.nextafter(codes[1:]), ties.nextafter(codes[:-1]), torch.tensor([465, torch.inf])]
    )
    values, spec = torch.cat([sizes, -sizes]) / 4, AttentionSpec(1.0, kv_scales=KVScales(3.0, 0.25))
    pool, batch = (
        allocate_pool([AttentionState(1, len(values))], 1, 1, FP8, CPU).views[0],
        lay_out([(0, 1, [0])], 1, CPU),
    )
    qkv = torch.stack([torch.zeros_like(values), values, values])[None]
    query = kernels.rope_store(qkv, pool, 0, batch, None, None, spec.kv_scales)
    key, value = (to_pool(values, FP8, scale) for scale in spec.kv_scales)
    assert torch.equal(pool.view(torch.uint8).flatten(), torch.cat([key, value]).view(torch.uint8))
    assert torch.equal(kernels.attend(query, pool, 0, batch, spec).flatten(), value.float() / 4)


@needs_gcc
@pytest.mark.parametrize("is_mamba", [False, True])
def test_a_recurrent_layer_gives_the_same_bits_however_the_tokens_are_cut_into_steps(is_mamba):
    torch.manual_seed(0)
    kernels, size, tokens = CompiledKernels(), 37, 20
    x, weight, steps = torch.randn(tokens, 1, 4 * size), torch.randn(1, 4 * size, 4), torch.randn(tokens, 2)
    scan = Scan(torch.rand(2), torch.randn(2), size, size, torch.randn(2) if is_mamba else None)

    def run(cuts):
        pool, results = torch.full((1, 1, 12 + 2 * size, size), torch.nan), []
        for start, end in zip([0, *cuts], [*cuts, tokens], strict=True):
            batch, own = lay_out([(start, end, [0, 0])], 0, CPU), steps[start:end]
            mixed = kernels.convolve(x[start:end], weight, None, pool, 0, batch)
            inputs, advance = ((own,), kernels.mamba_scan) if is_mamba else ((own, -own), kernels.delta_scan)
            results.append(advance(mixed, *inputs, scan, pool, 12, batch))
        return torch.cat([torch.cat(results).flatten(), pool.flatten()])

    assert torch.equal(run([]), run(range(1, tokens))) and torch.equal(run([]), run([2, 3, 11]))
