"""Reads one rank's weights for the layers, and records what the layers need of the kernels and of the pool."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvrelay.workers.models.adapters.bank import AdapterBank
from kvrelay.workers.models.adapters.origin import Origin
from kvrelay.workers.models.layers.forward_pass import ForwardPass
from kvrelay.workers.models.linear import Linear
from kvrelay.workers.models.weights import Axis, Weights
from kvrelay.workers.tensors.kv_cache import LayerState
from kvrelay.workers.tensors.packed import Weight, take_rows
from kvrelay.workers.tensors.shard import Shard

_PREFIXES = ("model", "model.language_model", "language_model.model", "model.text_model", "backbone")
_ALWAYS_THERE = ("norm.weight", "norm_f.weight", "layers.0.input_layernorm.weight", "layers.0.norm.weight")


@dataclass(frozen=True, slots=True)
class Norm:
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor, run: ForwardPass) -> Tensor:
        """Over the last axis."""
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        return run.kernels.add_norm(rows, None, self.weight, self.eps)[0].view(x.shape)

    def add(self, x: Tensor, residual: Tensor | None, run: ForwardPass) -> tuple[Tensor, Tensor]:
        """The norm of the sum, and the sum."""
        return run.kernels.add_norm(x, residual, self.weight, self.eps)


class Projection(NamedTuple):
    weight: Weight
    bias: Tensor | None
    origin: Origin | None = None  # None: it takes no adapter.

    def take(self, rows: Tensor) -> "Projection":
        if torch.equal(rows, torch.arange(self.weight.shape[0])):
            return self
        bias = None if self.bias is None else self.bias[rows]
        return Projection(take_rows(self.weight, rows), bias, self.origin and self.origin.take(rows))


class Builder:
    def __init__(
        self, config: Any, weights: Weights, shard: Shard, published_prefix: str, adapters: AdapterBank | None = None
    ) -> None:
        self.config = config  # transformers' config of the text model.
        self.weights = weights
        self.shard = shard
        self.adapters = adapters
        self.hidden: int = config.hidden_size
        self.eps: float = config.rms_norm_eps if hasattr(config, "rms_norm_eps") else config.layer_norm_epsilon
        stored = [it for it in _PREFIXES if any(weights.has(f"{it}.{name}") for name in _ALWAYS_THERE)]
        self.has_names = bool(stored)  # Dummy weights have none, and take those of the published checkpoints.
        self.prefix = stored[0] if stored else published_prefix
        self.linears: list[Linear] = []
        self.states: list[LayerState] = []
        self.held_bytes = 0
        self.is_outline = weights.device.type == "meta"  # Only `held_bytes` is wanted.
        self.spare: list[str] = []  # Modules that a checkpoint may hold, though the model has no use for them.

    def layers(self) -> list[tuple[int, str]]:
        """Each layer's index and module."""
        # transformers' save_pretrained renames Kimi K2.5's text layers along with its vision tower's.
        name = "blocks" if self.weights.has(f"{self.prefix}.blocks.0.input_layernorm.weight") else "layers"
        return [(index, f"{self.prefix}.{name}.{index}") for index in range(self.config.num_hidden_layers)]

    def add_state(self, state: LayerState) -> int:
        """Returns what `KVPool.of_layer` takes."""
        self.states.append(state)
        return len(self.states) - 1

    def hold(self, weight: Weight) -> Weight:
        """Counts a matrix that the model keeps."""
        self.held_bytes += weight.nbytes
        return weight

    def norm(self, module: str, width: Axis | None = None, *, plus_one: bool = False) -> Norm:
        """`plus_one`: the weight is stored less 1. Their sum needs more digits than 16 bits have."""
        weight = self.weights.get(f"{module}.weight", width or self.hidden, dtype=torch.float32 if plus_one else None)
        return Norm(weight + 1 if plus_one else weight, self.eps)

    def ones(self, width: int) -> Tensor:
        """For a norm that has no weight."""
        return torch.ones(width, dtype=self.weights.dtype, device=self.weights.device)

    def projection(self, module: str, outputs: Axis, inputs: Axis, bias: bool = False) -> Projection:
        weight = self.weights.matrix(module, outputs, inputs)
        origin = self.origin(module, outputs, inputs)
        return Projection(weight, self.weights.get(f"{module}.bias", outputs) if bias else None, origin)

    def plain_linear(self, module: str, outputs: int, inputs: int) -> Linear:
        """One that stays unquantised, whatever the format."""
        weight = self.weights.get(f"{module}.weight", outputs, inputs)
        return self.merge(Projection(weight, None, self.origin(module, outputs, inputs)))

    def origin(self, module: str, outputs: Axis, inputs: Axis) -> Origin | None:
        is_adapted = self.adapters and not module.endswith("lm_head")
        return Origin.of(module, outputs, inputs) if is_adapted else None

    def merge(self, *parts: Projection) -> Linear:
        """One matmul, with the parts' outputs side by side."""
        weights, bias = [self.hold(part.weight) for part in parts], None
        origins = [part.origin for part in parts if part.origin]
        self.held_bytes += self.adapters.bytes_for(origins) if self.adapters and origins else 0
        if self.is_outline:  # Joining tensors that have no data would import torch's compiler, which takes a while.
            return Linear(weights[0])
        if any(part.bias is not None for part in parts):
            biases = [self.ones(weight.shape[0]).zero_() if own is None else own for weight, own, _ in parts]
            bias = torch.cat(biases)
        self.linears.append(linear := Linear.merged(weights, bias))
        assert len(origins) in (0, len(parts))
        return self.adapters.adapt(linear, origins) if self.adapters and origins else linear

    def linear(self, module: str, outputs: Axis, inputs: Axis, bias: bool = False) -> Linear:
        return self.merge(self.projection(module, outputs, inputs, bias))

    def table(self, module: str, ids: Axis, width: int, *, is_head: bool = False) -> Linear:
        """For `Linear.rows`."""
        table = Linear(self.hold(self.weights.matrix(module, ids, width)), is_embedding=True)
        self.linears += [table] if is_head else []
        return table

    def output(self, module: str, inputs: Axis, bias: bool = False) -> Linear:
        """Back to the hidden size. The ranks' results are added up, so only one of them adds the bias."""
        return self.linear(module, self.hidden, inputs, bias and self.shard.rank == 0)
