"""A mixture of experts. Every rank has a slice of every expert, so the ranks have equal work wherever tokens go."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.workers.kernels.specs import SILU, Activation, Experts, Routing
from kvrelay.workers.models.layers.block import Mixer
from kvrelay.workers.models.layers.builder import Builder, Projection
from kvrelay.workers.models.layers.forward_pass import ForwardPass
from kvrelay.workers.tensors.packed import Weight, join_rows, stack
from kvrelay.workers.tensors.shard import ShardSlice


class Router:
    def __init__(
        self, builder: Builder, module: str, count: int, routing: Routing, *, bias: bool = False, wide: bool = False
    ) -> None:
        """`wide`: the logits are worked out in float32, as a bias on the choice is finer than 16 bits."""
        weights, self._routing = builder.weights, routing
        self._is_widened = wide and weights.dtype != torch.float32
        weight = weights.get(f"{module}.weight", count, builder.hidden, dtype=torch.float32 if wide else None)
        if self._is_widened:
            self._weight = weight
            builder.hold(weight)
        else:
            self._linear = builder.merge(Projection(weight, weights.get(f"{module}.bias", count) if bias else None))

    def __call__(self, x: Tensor, run: ForwardPass) -> tuple[Tensor, Tensor]:
        logits = functional.linear(x.float(), self._weight) if self._is_widened else self._linear(x)
        return run.kernels.route(logits, self._routing)


def grouped_router(builder: Builder, module: str) -> Router:
    """DeepSeek V3's, which other families have taken over with its settings' names."""
    c = builder.config
    bias = builder.weights.get(f"{module}.e_score_correction_bias", c.n_routed_experts, dtype=torch.float32)
    groups = c.n_group or 1, c.topk_group or 1
    routing = Routing(
        c.num_experts_per_tok, bool(c.norm_topk_prob), True, bias, *groups, float(c.routed_scaling_factor)
    )
    return Router(builder, module, c.n_routed_experts, routing, wide=True)


@dataclass(frozen=True, slots=True)
class MoE:
    router: Router
    experts: Experts
    shared: Mixer | None = None  # An expert that every token goes through.

    def __call__(self, x: Tensor, run: ForwardPass) -> Tensor:
        routed = run.kernels.mix_experts(x, self.experts, *self.router(x, run))
        return routed.add_(self.shared(x, run)) if self.shared else routed


def load_experts(
    builder: Builder,
    module: str,
    count: int,
    width: int,
    activation: Activation = SILU,
    *,
    published: Literal["apart", "stacked", "transposed"] = "apart",
    names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    hidden: int | None = None,
) -> Experts:
    """Any family's may be stacked, as transformers holds them, or apart under `names`, as quantisers write them."""
    weights, hidden = builder.weights, hidden or builder.hidden
    inner = weights.cut(width, builder.shard)
    if weights.has(f"{module}.down_proj") or (published != "apart" and not builder.has_names):

        def stacked(name: str, outputs: int | ShardSlice, inputs: int | ShardSlice) -> Weight:
            return weights.stacked(f"{module}.{name}", count, outputs, inputs, transposed=published == "transposed")

        if not activation.is_gated:
            gate_up = stacked("up_proj", inner, hidden)
        elif inner.length == width:
            gate_up = stacked("gate_up_proj", 2 * width, hidden)
        else:
            halves = (ShardSlice(first + inner.start, first + inner.stop, 2 * width) for first in (0, width))
            gate_up = join_rows([stacked("gate_up_proj", half, hidden) for half in halves])
        return Experts(builder.hold(gate_up), builder.hold(stacked("down_proj", hidden, inner)), activation)

    *inward, down = names if activation.is_gated else names[1:]
    # One expert shows the size of all, and a large model has tens of thousands.
    experts = [f"{module}.{index}" for index in range(1 if builder.is_outline else count)]
    gate_ups = (join_rows([weights.matrix(f"{it}.{name}", inner, hidden) for name in inward]) for it in experts)
    downs = (weights.matrix(f"{it}.{down}", hidden, inner) for it in experts)
    return Experts(builder.hold(stack(gate_ups, count)), builder.hold(stack(downs, count)), activation)
