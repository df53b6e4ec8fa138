"""MoE shapes, activations and routers that between them take every branch of a fast path."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.workers.kernels.cases import matmul
from kvrelay.workers.kernels.cases.matmul import Format, random_packed
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.specs import SILU, Activation, Experts, Routing
from kvrelay.workers.tensors.packed import Weight

# The limit is low enough for random values to pass it.
ACTIVATIONS = SILU, Activation("gelu"), Activation("clamped", 1.702, 1.5), Activation("relu2")
_, _GELU, _CLAMPED, _RELU2 = ACTIVATIONS


@dataclass(frozen=True, slots=True)
class MoECase:
    experts: int
    per_token: int
    hidden: int
    inner: int
    rows: tuple[int, ...]
    favoured: int = 0  # So many of the last experts are always chosen.
    normalised: bool = True
    activation: Activation = SILU
    biases: bool = False
    formats: tuple[Format | None, Format | None] = None, None  # Of the two matmuls. None is not packed.


_ODD_INT4 = Format("int4", torch.float32, 7, zeros=True)
MOE_CASES = {
    "odd experts": MoECase(experts=5, per_token=3, hidden=136, inner=70, rows=(1, 20, 40), normalised=False),
    "crowded and idle experts": MoECase(experts=4, per_token=2, hidden=32, inner=16, rows=(17, 1030), favoured=2),
    "GELU and biases": MoECase(3, 2, 40, 24, (1, 9), activation=_GELU, biases=True),
    "no gate": MoECase(3, 2, 40, 72, (1, 9), activation=_RELU2),
    "MXFP4, clamped": MoECase(3, 2, 96, 96, (1, 9, 100), activation=_CLAMPED, biases=True, formats=(matmul.MXFP4,) * 2),
    "NVFP4, no gate": MoECase(3, 2, 48, 80, (1, 9, 40), activation=_RELU2, formats=(matmul.NVFP4,) * 2),
    "FP8 blocks": MoECase(3, 2, 256, 192, (1, 9, 100), formats=(matmul.FP8_BLOCKS,) * 2),
    "FP8 by row": MoECase(3, 2, 64, 48, (1, 9, 100), formats=(matmul.FP8_BY_ROW,) * 2),
    "INT4 with zeros, then INT8": MoECase(4, 3, 256, 32, (1, 9), formats=(matmul.AWQ, matmul.INT8)),
    "plain, then odd INT4": MoECase(3, 2, 21, 37, (1, 9), formats=(None, _ODD_INT4)),
}


@dataclass(frozen=True, slots=True)
class RoutingCase:
    experts: int
    per_token: int
    normalised: bool = True
    sigmoid: bool = True
    bias: bool = False
    groups: tuple[int, int] = 1, 1  # All, and those kept.
    scale: float = 1.0


ROUTING_CASES = {
    "softmax, scaled": RoutingCase(60, 4, normalised=False, sigmoid=False, scale=2.0),
    "one by sigmoid": RoutingCase(16, 1, normalised=False),
    "a bias": RoutingCase(160, 8, bias=True, scale=2.5),
    "groups": RoutingCase(256, 8, bias=True, groups=(8, 4), scale=2.5),
    "odd groups with no bias": RoutingCase(30, 5, normalised=False, groups=(3, 2)),
    "22 of 512": RoutingCase(512, 22, bias=True, scale=5.0),
}


def run_moe_case(kernels: Kernels, case: MoECase, device: torch.device, dtype: torch.dtype) -> None:
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, dtype)

    def weight(form: Format | None, outputs: int, depth: int) -> Weight:
        shape = case.experts, outputs, depth
        return randn(*shape) * depth**-0.5 if form is None else random_packed(form, shape, generator, device)

    width = case.inner * (2 if case.activation.is_gated else 1)
    gate_up, down = weight(case.formats[0], width, case.hidden), weight(case.formats[1], case.hidden, case.inner)
    biases = (randn(case.experts, width), randn(case.experts, case.hidden)) if case.biases else (None, None)
    experts = Experts(gate_up, down, case.activation, *biases)
    for rows in case.rows:
        scores = randn(rows, case.experts).float()
        scores[:, case.experts - case.favoured :] += 20
        chosen, shares = kernels.route(scores.to(dtype), Routing(case.per_token, case.normalised))
        kernels.mix_experts(randn(rows, case.hidden), experts, chosen, shares)


def run_routing_case(kernels: Kernels, case: RoutingCase, device: torch.device, dtype: torch.dtype) -> None:
    """`dtype` is the logits'."""
    generator = torch.Generator().manual_seed(0)
    logits = torch.randn(5, case.experts, generator=generator).to(device, dtype)
    bias = (torch.randn(case.experts, generator=generator) / 4 - 1).to(device) if case.bias else None
    kernels.route(logits, Routing(case.per_token, case.normalised, case.sigmoid, bias, *case.groups, case.scale))


def run_activation_case(kernels: Kernels, activation: Activation, device: torch.device, dtype: torch.dtype) -> None:
    gate_up = 3 * torch.randn(3, 2 * 1100, generator=torch.Generator().manual_seed(0))
    kernels.activate(gate_up.to(device, dtype), activation)
