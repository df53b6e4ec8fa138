"""One MLP. Each rank holds a slice of the inner axis."""

from torch import Tensor

from kvrelay.workers.kernels.specs import SILU, Activation
from kvrelay.workers.models.layers.builder import Builder
from kvrelay.workers.models.layers.forward_pass import ForwardPass


class Mlp:
    def __init__(
        self, builder: Builder, module: str, width: int, activation: Activation = SILU, *, bias: bool = False
    ) -> None:
        inner = builder.weights.cut(width, builder.shard)
        names = ("gate_proj", "up_proj") if activation.is_gated else ("up_proj",)
        self.activation = activation
        self.gate_up = builder.merge(
            *(builder.projection(f"{module}.{it}", inner, builder.hidden, bias) for it in names)
        )
        self.down = builder.output(f"{module}.down_proj", inner, bias)

    def __call__(self, x: Tensor, run: ForwardPass) -> Tensor:
        return self.down(run.kernels.activate(self.gate_up(x), self.activation))
