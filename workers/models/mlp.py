"""A native layer's second half: one gated MLP, or an MoE. Each rank holds a slice of the inner axis."""

import torch
from torch import Tensor

from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.specs import SILU, Experts, Routing
from kvrelay.workers.models.linear import Linear
from kvrelay.workers.models.native_spec import MoE
from kvrelay.workers.models.weights import Weights, load_linear
from kvrelay.workers.tensors.shard import Shard, ShardSlice


class DenseMlp:
    def __init__(self, weights: Weights, layer: str, hidden: int, width: int, bias: bool, shard: Shard) -> None:
        inner, module = shard.slice_of(width), f"{layer}.mlp"
        self._gate_up = load_linear(weights, module, hidden, bias, gate_proj=inner, up_proj=inner)
        self._down = load_linear(weights, module, inner, bias and shard.rank == 0, down_proj=hidden)
        self.linears = [self._gate_up, self._down]

    def forward(self, x: Tensor, kernels: Kernels) -> Tensor:
        return self._down(kernels.activate(self._gate_up(x), SILU))


class MoEMlp:
    """Every rank has a slice of every expert, so the ranks have equal work wherever the tokens are routed."""

    def __init__(self, weights: Weights, layer: str, hidden: int, moe: MoE, shard: Shard) -> None:
        # transformers can also save a model as it holds it: under `mlp`, with the experts stacked.
        stacked = weights.has(f"{layer}.mlp.experts.gate_up_proj")
        module = f"{layer}.{'mlp' if weights.has(f'{layer}.mlp.gate.weight') else moe.module}"
        load = _load_stacked if stacked else _load_each
        self._routing = Routing(moe.per_token, moe.normalised)
        self._router = Linear(weights.get(f"{module}.gate.weight", moe.count, hidden))
        self._experts = load(weights, f"{module}.experts", hidden, shard.slice_of(moe.width), moe)
        self.linears = [self._router]

    def forward(self, x: Tensor, kernels: Kernels) -> Tensor:
        chosen, shares = kernels.route(self._router(x), self._routing)
        return kernels.mix_experts(x, self._experts, chosen, shares)


def _load_each(weights: Weights, module: str, hidden: int, inner: ShardSlice, moe: MoE) -> Experts:
    gate_up = torch.empty(moe.count, 2, inner.length, hidden, dtype=weights.dtype, device=weights.device)
    down = gate_up.new_empty(moe.count, hidden, inner.length)
    for expert in range(moe.count):
        gate_name, up_name, down_name = (f"{module}.{expert}.{name}.weight" for name in moe.names)
        gate_up[expert, 0] = weights.get(gate_name, inner, hidden)
        gate_up[expert, 1] = weights.get(up_name, inner, hidden)
        down[expert] = weights.get(down_name, hidden, inner)
    return Experts(gate_up.flatten(1, 2), down)


def _load_stacked(weights: Weights, module: str, hidden: int, inner: ShardSlice, moe: MoE) -> Experts:
    halves = (ShardSlice(first + inner.start, first + inner.stop, 2 * inner.total) for first in (0, inner.total))
    gate_up = torch.cat([weights.get(f"{module}.gate_up_proj", moe.count, half, hidden) for half in halves], dim=1)
    return Experts(gate_up, weights.get(f"{module}.down_proj", moe.count, hidden, inner))
