"""Checks the products with weights against their references: packed matmuls, adapters, experts and more."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kvrelay.benchmarks.gpu.setup import Setup
from kvrelay.benchmarks.gpu.steps import Parts
from kvrelay.workers.engine.step import NO_ADAPTER
from kvrelay.workers.kernels.cases import matmul, moe
from kvrelay.workers.kernels.cases.lora import LORA_CASES, REAL_LORA_CASES, random_lora, run_lora_case
from kvrelay.workers.kernels.cases.matmul import MATMUL_CASES, Format, random_packed, run_matmul_case
from kvrelay.workers.kernels.cases.moe import ACTIVATIONS, ROUTING_CASES
from kvrelay.workers.kernels.cases.products import FORMATS, REAL_EXPERTS, REAL_MATMULS
from kvrelay.workers.kernels.checked import CheckedKernels
from kvrelay.workers.kernels.cuda.card import Card
from kvrelay.workers.kernels.cuda.products.kernels import TritonProducts
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.specs import AdapterRows, Experts


def check_products(setup: Setup) -> Parts:
    device, dtype = torch.device(setup.device), getattr(torch, setup.dtype)
    checked = CheckedKernels(kernels := TritonProducts(Card.of(device)))
    for name, routing in ROUTING_CASES.items():
        yield f"router: {name}", partial(moe.run_routing_case, checked, routing, device, dtype)
    for activation in ACTIVATIONS:
        yield activation.kind, partial(moe.run_activation_case, checked, activation, device, dtype)
    for name in MATMUL_CASES if setup.on_gpu else ["INT4"]:
        yield name, partial(run_matmul_case, checked, MATMUL_CASES[name], device, dtype)
    loras = LORA_CASES | REAL_LORA_CASES
    for name in loras if setup.on_gpu else ["three parts"]:
        yield f"adapters: {name}", partial(run_lora_case, checked, loras[name], device, dtype)
    if not setup.on_gpu:
        return
    for other in torch.float16, torch.float32:
        yield f"adapters: {other}", partial(run_lora_case, checked, REAL_LORA_CASES["qkv"], device, other)
    yield "adapters: in graphs", partial(_check_lora_graphs, kernels, device, dtype)
    for name, case in REAL_MATMULS.items():
        yield f"{name}, large", partial(run_matmul_case, checked, case, device, dtype)
    for name in ("FP8 blocks", "NVFP4", "INT8", "INT4 with zeros"):  # Each element has other bits in float16.
        yield f"{name}, float16", partial(run_matmul_case, checked, REAL_MATMULS[name], device, torch.float16)
    for name, experts in REAL_EXPERTS.items():
        yield f"experts: {name}, large", partial(moe.run_moe_case, checked, experts, device, dtype)
    for name in ("FP8 by row", "FP8 blocks", "INT4"):
        yield f"{name}, in graphs", partial(_check_graphs, kernels, FORMATS[name], device, dtype)
    yield "experts past 4 GiB", partial(_check_far_experts, checked, device, dtype)


def _check_graphs(kernels: Kernels, form: Format, device: torch.device, dtype: torch.dtype) -> None:
    """A replay on new inputs gives the bits of a plain call, also where the depth is split."""
    generator = torch.Generator().manual_seed(0)
    weight = random_packed(form, (4, 1024, 1024), generator, device)
    own = kernels.own_matmul(weight[0], None)
    assert own is not None
    experts = Experts(random_packed(form, (4, 2048, 1024), generator, device), weight)
    for rows in (1, 40, 300):
        x = torch.zeros(rows, 1024, dtype=dtype, device=device)
        shares, chosen = torch.rand(rows, 4, device=device).topk(2)
        _replay(partial(own, x), x)
        _replay(partial(kernels.mix_experts, x, experts, chosen, shares), x)


def _check_lora_graphs(kernels: Kernels, device: torch.device, dtype: torch.dtype) -> None:
    """Each replay has other adapters for the rows, and the capture had none."""
    weights = random_lora(REAL_LORA_CASES["qkv"], torch.Generator().manual_seed(0), device, dtype)

    def add(x: Tensor, slots: Tensor) -> Tensor:
        return kernels.add_lora(x.new_zeros(len(x), weights.edges[-1]), x, weights, AdapterRows(slots))

    for rows in (1, 40, 300):
        x = torch.zeros(rows, weights.a.shape[3], dtype=dtype, device=device)
        slots = torch.full((rows,), NO_ADAPTER, dtype=torch.int32, device=device)
        _replay(partial(add, x, slots), x, partial(slots.random_, NO_ADAPTER, len(weights.ranks)))


def _replay(work: Callable[[], Tensor], x: Tensor, change: Callable[[], object] = lambda: None) -> None:
    work()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = work()
    for _ in range(3):
        x.normal_()
        change()
        graph.replay()
        assert torch.equal(out, work()), f"a graph of {len(x)} rows differs from a plain call"


def _check_far_experts(checked: Kernels, device: torch.device, dtype: torch.dtype) -> None:
    """Only the last two experts have values, and an offset that wrapped round would read zeros."""
    generator, count = torch.Generator().manual_seed(0), 514

    def at_the_end(part: Tensor) -> Tensor:
        whole = part.new_zeros(count, *part.shape[1:])
        whole[-2:] = part
        return whole

    gate_up, down = (
        random_packed(matmul.FP8_BLOCKS, shape, generator, device).map(at_the_end)
        for shape in ((2, 2048, 4096), (2, 4096, 1024))
    )
    for rows in (1, 8, 300):
        x = torch.randn(rows, 4096, dtype=dtype, device=device)
        shares, chosen = torch.rand(rows, 2, device=device).topk(2)
        checked.mix_experts(x, Experts(gate_up, down), chosen + count - 2, shares)
