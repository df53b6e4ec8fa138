"""Checks each Triton kernel against its reference."""

from functools import partial

import torch

from kvrelay.benchmarks.gpu.setup import Setup
from kvrelay.benchmarks.gpu.steps import Parts
from kvrelay.workers.kernels.cases import layer_state
from kvrelay.workers.kernels.cases.attention import CASES, IMAGE_CASES, REAL_CASES, check_case
from kvrelay.workers.kernels.cases.moe import MOE_CASES, run_moe_case
from kvrelay.workers.kernels.cases.sampling import SAMPLING_CASES, run_sampling_case
from kvrelay.workers.kernels.checked import CheckedKernels
from kvrelay.workers.kernels.cuda.kernels import TritonKernels


def check_kernels(setup: Setup) -> Parts:
    kernels, device, dtype = _subject(setup)
    cases = CASES | IMAGE_CASES | REAL_CASES
    for name in cases if setup.on_gpu else ["odd sizes", "images"]:
        yield name, partial(check_case, kernels, cases[name], device, dtype, graphs=True)


def check_layer_state(setup: Setup) -> Parts:
    fast, device, dtype = _subject(setup)
    kernels = CheckedKernels(fast)
    latents = layer_state.LATENT_CASES | layer_state.REAL_LATENT_CASES
    for name in latents if setup.on_gpu else ["odd latent in FP8"]:
        yield name, partial(layer_state.run_latent_case, kernels, latents[name], device, dtype, graphs=True)
    scans = layer_state.RECURRENT_CASES | layer_state.REAL_RECURRENT_CASES
    for name in scans if setup.on_gpu else ["odd delta net"]:
        yield name, partial(layer_state.run_recurrent_case, kernels, scans[name], device, dtype, graphs=True)


def check_experts(setup: Setup) -> Parts:
    kernels, device, dtype = _subject(setup)
    for name, case in MOE_CASES.items():
        yield name, partial(run_moe_case, CheckedKernels(kernels), case, device, dtype)


def check_sampler(setup: Setup) -> Parts:
    """Scores are 16-bit as the model gives them, and float32 after penalties."""
    kernels, device, model_dtype = _subject(setup)
    size = 256 if setup.on_gpu else 16, setup.config["vocab_size"]
    for dtype in (model_dtype, torch.float32):
        for name in SAMPLING_CASES if setup.on_gpu else ["flat"]:
            yield f"{name}, {dtype}", partial(run_sampling_case, CheckedKernels(kernels), name, device, dtype, *size)


def _subject(setup: Setup) -> tuple[TritonKernels, torch.device, torch.dtype]:
    device = torch.device(setup.device)
    return TritonKernels.for_device(device), device, getattr(torch, setup.dtype)
