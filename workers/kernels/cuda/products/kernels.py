"""The GPU's products with weights: packed matmuls, adapters, an MLP's activation, and mixtures of experts."""

import triton
from torch import Tensor

from kvrelay.workers.kernels.cuda.card import Card
from kvrelay.workers.kernels.cuda.products import moe, router
from kvrelay.workers.kernels.cuda.products.activation import activation_kernel
from kvrelay.workers.kernels.cuda.products.lora import GroupedLora
from kvrelay.workers.kernels.cuda.products.matmul import PackedMatmul
from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.specs import Activation, AdapterRows, Experts, LoraWeights, OwnMatmul, Routing
from kvrelay.workers.tensors.packed import Packed, Weight

_ACTIVATED_AT_ONCE = 1024


class TritonProducts(Kernels):
    def __init__(self, card: Card) -> None:
        self.card = card
        self._pdl = card.overlap
        self._checked_matmuls: set[object] = set()
        self._lora = GroupedLora(card)

    def own_matmul(self, weight: Weight, bias: Tensor | None) -> OwnMatmul | None:
        return PackedMatmul(weight, bias, self.card, self._checked_matmuls) if isinstance(weight, Packed) else None

    def add_lora(self, out: Tensor, x: Tensor, weights: LoraWeights, rows: AdapterRows) -> Tensor:
        return self._lora.add(out, x, weights, rows)

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        assert gate_up.is_contiguous()
        rows, width = len(gate_up), gate_up.shape[1] // (2 if activation.is_gated else 1)
        out = gate_up.new_empty(rows, width)
        programs = rows * triton.cdiv(width, _ACTIVATED_AT_ONCE)
        activation_kernel[(programs,)](gate_up, out, activation, width, _ACTIVATED_AT_ONCE, **self._pdl)
        return out

    def mix_experts(self, x: Tensor, experts: Experts, chosen: Tensor, shares: Tensor) -> Tensor:
        return moe.mix_experts(x, experts, chosen, shares, self.card)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        return router.route(logits, routing, self.card)
