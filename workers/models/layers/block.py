"""A model is a list of blocks, each of which adds something to the residual stream."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from kvrelay.workers.models.layers.builder import Builder, Norm
from kvrelay.workers.models.layers.forward_pass import ForwardPass

# From normed rows to this rank's part of what is added to them.
Mixer = Callable[[Tensor, ForwardPass], Tensor]
# The stream is the sum of the two tensors, which the next norm adds up in the same kernel. Every rank has both whole.
Block = Callable[[Tensor, Tensor | None, ForwardPass], tuple[Tensor, Tensor | None]]


class PoolMixer(ABC):
    """A mixer that looks at earlier tokens."""

    state: int  # Its index among the model's `layer_states`.

    @abstractmethod
    def __call__(self, x: Tensor, run: ForwardPass) -> Tensor:
        """Returns only the rows that `run` keeps."""

    @abstractmethod
    def store(self, x: Tensor, run: ForwardPass) -> object:
        """Does only as much as it takes to write the tokens' state to the pool."""


@dataclass(frozen=True, slots=True)
class Residual:
    norm: Norm
    mixer: Mixer
    post_norm: Norm | None = None

    def __call__(self, x: Tensor, residual: Tensor | None, run: ForwardPass) -> tuple[Tensor, Tensor]:
        x, residual = self.norm.add(x, residual, run)
        x = run.sum(self.mixer(x, run))
        if run.kept_rows is not None and isinstance(self.mixer, PoolMixer):
            residual = run.keep(residual)
        return self.post_norm(x, run) if self.post_norm else x, residual


@dataclass(frozen=True, slots=True)
class Stack:
    """What a family builds: all that lies between the embeddings and the head."""

    blocks: list[Block]
    norm: Norm
    embeddings: str = "embed_tokens"
    embedding_scale: float = 1.0
    logit_softcap: float | None = None


def standard_layer(builder: Builder, layer: str, first: Mixer, mlp: Mixer, *, plus_one: bool = False) -> list[Block]:
    return [
        Residual(builder.norm(f"{layer}.input_layernorm", plus_one=plus_one), first),
        Residual(builder.norm(f"{layer}.post_attention_layernorm", plus_one=plus_one), mlp),
    ]


def standard_stack(builder: Builder, blocks: list[Block], *, plus_one: bool = False) -> Stack:
    return Stack(blocks, builder.norm(f"{builder.prefix}.norm", plus_one=plus_one))
