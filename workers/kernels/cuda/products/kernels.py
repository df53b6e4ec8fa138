"""The GPU's products with weights: quantised matmuls, an MLP's activation, and mixtures of experts."""

import triton
from torch import Tensor

from kvrelay.workers.kernels.cuda.card import Card
from kvrelay.workers.kernels.cuda.products import moe
from kvrelay.workers.kernels.cuda.products.activation import silu_mul_kernel
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.specs import SILU, Activation, Experts, Routing

_SILU_COLUMNS = 1024


class TritonProducts(Kernels):
    def __init__(self, card: Card) -> None:
        self.card = card
        self._pdl = card.overlap

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        if activation != SILU:
            return super().activate(gate_up, activation)
        assert gate_up.is_contiguous()
        rows, width = len(gate_up), gate_up.shape[1] // 2
        out = gate_up.new_empty(rows, width)
        programs = rows * triton.cdiv(width, _SILU_COLUMNS)
        silu_mul_kernel[(programs,)](gate_up, out, width, _SILU_COLUMNS, **self._pdl)
        return out

    def mix_experts(self, x: Tensor, experts: Experts, chosen: Tensor, shares: Tensor) -> Tensor:
        return moe.mix_experts(x, experts, chosen, shares)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        return moe.route(logits, routing)
