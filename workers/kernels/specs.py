"""The records by which a model tells the kernels what to compute."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from torch import Tensor

from kvrelay.workers.engine.cache.groups import FULL, Window
from kvrelay.workers.tensors.batch import Batch
from kvrelay.workers.tensors.packed import Weight

Matmul = Callable[[Tensor], Tensor]  # [rows, inputs] to [rows, outputs]
Rotation = tuple[Tensor, Tensor]  # RoPE's cos and sin, each float32 [tokens, 1, dim]. Sin's first half is negated.
# From the embeddings, the pool, the batch and the rotation, to the last MLP's output and the residual.
Layers = Callable[[Tensor, Tensor, Batch, Rotation], tuple[Tensor, Tensor]]


class OwnMatmul(Protocol):
    """A weight in a fast path's own layout."""

    def __call__(self, x: Tensor) -> Tensor: ...

    def rows(self, indices: Tensor, like: Tensor) -> Tensor:
        """Those rows of the weight, in the dtype of `like`. With it, tied embeddings need no copy of their own."""


class KVScales(NamedTuple):
    """An FP8 pool holds each key and value divided by these, and clamped to its range. Other pools ignore them."""

    key: float = 1.0  # Also a latent's.
    value: float = 1.0


UNSCALED = KVScales()


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    scale: float
    window: Window = FULL
    softcap: float = 0.0
    sinks: Tensor | None = None  # [heads]: a logit that takes part in the softmax and has no value.
    kv_scales: KVScales = UNSCALED
    sees_whole_images: bool = False  # A query also sees the keys after its own, up to its `Batch.last_seen`.

    @property
    def is_plain(self) -> bool:
        return not self.window.size and not self.softcap and self.sinks is None


@dataclass(frozen=True, slots=True)
class HeadNorms:
    """RMSNorm weights for each query and key head, applied before RoPE. They may be float32 in a 16-bit model."""

    query: Tensor
    key: Tensor
    eps: float


@dataclass(frozen=True, slots=True)
class Activation:
    """What lies between an MLP's two matmuls.

    silu, gelu    f(gate) * up. This GELU is the tanh form.
    clamped       (up + 1) * gate * sigmoid(alpha * gate), with gate at most `limit` and up within +-`limit`.
    relu2         relu(up) ** 2, with no gate.
    """

    kind: Literal["silu", "gelu", "clamped", "relu2"] = "silu"
    alpha: float = 0.0
    limit: float = 0.0

    @property
    def is_gated(self) -> bool:
        return self.kind != "relu2"


SILU = Activation()


@dataclass(frozen=True, slots=True)
class Routing:
    """How a row's experts are chosen, and weighted."""

    per_token: int
    normalised: bool  # The chosen experts' shares are scaled to add up to 1.
    sigmoid: bool = False  # A share is the logit's sigmoid, and not its softmax. The rest apply only then.
    bias: Tensor | None = None  # float32 [experts]: added to the shares for the choice alone.
    groups: int = 1  # Of neighbouring experts. A group scores the sum of its best two,
    kept_groups: int = 1  # and only so many groups' experts can be chosen.
    scale: float = 1.0  # Of the final shares.


@dataclass(frozen=True, slots=True)
class Experts:
    gate_up: Weight  # [experts, 2 * inner, hidden], the gate above. With no gate, [experts, inner, hidden].
    down: Weight  # [experts, hidden, inner]
    activation: Activation = SILU
    gate_up_bias: Tensor | None = None  # Each is [experts, outputs].
    down_bias: Tensor | None = None


@dataclass(frozen=True, slots=True, eq=False)
class LoraWeights:
    """Every slot's adapter for one linear layer. The tensors are contiguous, and a load overwrites a slot in place.

    A merged layer has a part for each of its projections. Part p adds `x @ a[slot, p].T @ b[slot]` to its own columns.
    """

    a: Tensor  # [slots, parts, most rank, inputs], of the model's dtype. Zero beyond a part's own rank.
    b: Tensor  # [slots, most rank, outputs], scaled. Likewise.
    ranks: Tensor  # int32 [slots]: the highest among the parts. 0: the slot's adapter leaves this layer alone.
    edges: tuple[int, ...]  # Part p has the columns from edges[p] up to edges[p + 1].


@dataclass(slots=True)
class AdapterRows:
    """Which adapter each row of a product has. One serves all the layers of a pass that have the same rows."""

    slots: Tensor  # int32 [rows], as `Batch.adapter_slots`.
    kernel_metadata: dict[Any, Any] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class DenseLayer:
    """A layer of attention and one MLP with SiLU, each after an RMSNorm."""

    attention_norm: Tensor
    head_norms: HeadNorms | None
    rope: bool
    attention: AttentionSpec
    mlp_norm: Tensor
    matmuls: list[Matmul]  # qkv, out, gate_up, down
    loras: list[LoraWeights] = field(default_factory=list)  # One for each of those, in a worker that has slots.


@dataclass(frozen=True, slots=True)
class Scan:
    """A gated delta net or Mamba-2. Each head's state decays by exp(-rate * softplus(its input + bias)) a token.

    The pool's heads are the delta net's key heads, or Mamba's groups. Each has several of the heads here.
    """

    rate: Tensor  # float32 [heads], which is exp(A_log).
    bias: Tensor  # float32 [heads]
    key_dim: int  # In Mamba, the state size: the length of B and of C.
    value_dim: int  # In Mamba, the head size.
    skip: Tensor | None = None  # Mamba's D, float32 [heads].
    step_limits: tuple[float, float] = (0.0, float("inf"))  # Mamba clamps the softplus to these.
