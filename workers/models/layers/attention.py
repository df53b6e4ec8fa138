"""Attention with keys and values. Each rank computes its own query heads, and the KV heads that they use."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kvrelay.workers.engine.cache.groups import FULL, Window
from kvrelay.workers.kernels.specs import AttentionSpec, HeadNorms
from kvrelay.workers.models.layers.block import PoolMixer
from kvrelay.workers.models.layers.builder import Builder, Projection
from kvrelay.workers.models.layers.forward_pass import ForwardPass
from kvrelay.workers.models.layers.rope import Rope
from kvrelay.workers.tensors.kv_cache import AttentionState
from kvrelay.workers.tensors.shard import ShardSlice


@dataclass(frozen=True, slots=True)
class AttentionTraits:
    rope: Rope | None
    window: Window = FULL
    qkv_bias: bool = False
    out_bias: bool = False
    head_norms: bool = False
    plus_one: bool = False  # Of the head norms' weights.
    sinks: bool = False
    scale: float | None = None  # None: 1 / sqrt(the head's size)
    sizes: Any = None  # A config with this layer's own `head_dim` and `num_key_value_heads`.


class Attention(PoolMixer):
    """A family that differs in more than its traits overrides one of the steps."""

    def __init__(self, builder: Builder, module: str, traits: AttentionTraits) -> None:
        sizes, weights = traits.sizes or builder.config, builder.weights
        self.traits, self.rope, self.dim = traits, traits.rope, head_dim(sizes)
        self.heads = builder.shard.slice_of(builder.config.num_attention_heads)
        self.kv_heads = builder.shard.kv_heads(sizes.num_key_value_heads)
        self.qkv = builder.merge(*self.load_projections(builder, module))
        self.head_norms = self.load_head_norms(builder, module)
        self.out = builder.output(f"{module}.o_proj", self.heads.times(self.dim), traits.out_bias)
        sinks = weights.get(f"{module}.sinks", self.heads) if traits.sinks else None
        scale = traits.scale or self.dim**-0.5
        self.spec = AttentionSpec(scale, traits.window, sinks=sinks, kv_scales=weights.kv_scales(module))
        self.state = builder.add_state(AttentionState(self.kv_heads.total, self.dim, traits.window))

    def load_projections(self, builder: Builder, module: str) -> list[Projection]:
        return [self.load_rotated(builder, f"{module}.q_proj", self.heads), *self.load_kv(builder, module)]

    def load_kv(self, builder: Builder, module: str) -> list[Projection]:
        keys = self.load_rotated(builder, f"{module}.k_proj", self.kv_heads)
        rows = self.kv_heads.times(self.dim)
        return [keys, builder.projection(f"{module}.v_proj", rows, builder.hidden, self.traits.qkv_bias)]

    def load_rotated(self, builder: Builder, module: str, heads: ShardSlice) -> Projection:
        stored = builder.projection(module, heads.times(self.dim), builder.hidden, self.traits.qkv_bias)
        return stored.take(self.rope.rows(heads.length)) if self.rope else stored

    def load_head_norms(self, builder: Builder, module: str) -> HeadNorms | None:
        if not self.traits.head_norms:
            return None
        query, key = (builder.norm(f"{module}.{it}_norm", self.dim, plus_one=self.traits.plus_one) for it in "qk")
        order = self.rope.order if self.rope else slice(None)
        return HeadNorms(query.weight[order], key.weight[order], builder.eps)

    def project(self, x: Tensor, run: ForwardPass) -> Tensor:
        """[tokens, heads + 2 * kv_heads, dim]"""
        return self.qkv(x).view(x.shape[0], -1, self.dim)

    def store(self, x: Tensor, run: ForwardPass) -> Tensor:
        """Returns the queries."""
        rotation, place = run.rotation(self.rope) if self.rope else None, run.pool.of_layer(self.state, run.batch)
        return run.kernels.rope_store(self.project(x, run), *place, rotation, self.head_norms, self.spec.kv_scales)

    def attend(self, query: Tensor, run: ForwardPass) -> Tensor:
        return run.keep(run.kernels.attend(query, *run.pool.of_layer(self.state, run.batch), self.spec).flatten(1))

    def __call__(self, x: Tensor, run: ForwardPass) -> Tensor:
        return self.out(self.attend(self.store(x, run), run))


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def sliding_window(config: Any, layer: int) -> Window:
    """For a family that lists its `layer_types`."""
    return Window(config.sliding_window or 0) if config.layer_types[layer] == "sliding_attention" else FULL
