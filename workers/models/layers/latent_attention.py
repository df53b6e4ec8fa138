"""Multi-head latent attention. The pool holds one short vector a token, which is whole on every rank.

Keys and values are never made. The matrix that would make the keys is applied to the queries, and the one that would
make the values is applied to the weighted sum of latents.
"""

import math

import torch
from torch import Tensor

from kvrelay.workers.kernels.specs import AttentionSpec
from kvrelay.workers.models.layers.block import PoolMixer
from kvrelay.workers.models.layers.builder import Builder, Norm
from kvrelay.workers.models.layers.forward_pass import ForwardPass
from kvrelay.workers.models.layers.rope import Rope
from kvrelay.workers.tensors.kv_cache import AttentionState

_EPS = 1e-6  # transformers gives both inner norms this, whatever `rms_norm_eps` is.


class LatentAttention(PoolMixer):
    def __init__(self, builder: Builder, module: str, rope: Rope) -> None:
        c, hidden, weights = builder.config, builder.hidden, builder.weights
        heads = builder.shard.slice_of(c.num_attention_heads)
        self._rope, self._heads = rope, heads.length
        self._rank, self._unrotated = rank, unrotated = c.kv_lora_rank, c.qk_nope_head_dim
        self._width, query_dim = rank + c.qk_rope_head_dim, unrotated + c.qk_rope_head_dim

        name, inputs = ("q_b_proj", c.q_lora_rank) if c.q_lora_rank else ("q_proj", hidden)
        queries = builder.projection(f"{module}.{name}", heads.times(query_dim), inputs)
        queries = queries.take(rope.rows(heads.length, before=unrotated))
        self._widen_query = None
        if c.q_lora_rank:
            self._widen_query = (
                Norm(builder.norm(f"{module}.q_a_layernorm", inputs).weight, _EPS),
                builder.merge(queries),
            )
            queries = builder.projection(f"{module}.q_a_proj", inputs, hidden, c.attention_bias)
        latent = builder.projection(f"{module}.kv_a_proj_with_mqa", self._width, hidden, c.attention_bias)
        self._in = builder.merge(queries, latent.take(rope.rows(1, before=rank)))
        self._norm = builder.norm(f"{module}.kv_a_layernorm", rank).weight

        both = weights.get(f"{module}.kv_b_proj.weight", heads.times(unrotated + c.v_head_dim), rank)
        builder.hold(both)
        self._to_keys, self._to_values = both.view(heads.length, -1, rank).tensor_split([unrotated], 1)
        self._out = builder.output(f"{module}.o_proj", heads.times(c.v_head_dim), c.attention_bias)
        scale, scaling = query_dim**-0.5, c.rope_parameters
        if scaling["rope_type"] != "default" and (strength := scaling.get("mscale_all_dim")):
            scale *= (1 + 0.1 * strength * math.log(max(scaling["factor"], 1))) ** 2  # YaRN's, on the whole head.
        self._spec = AttentionSpec(scale, kv_scales=weights.kv_scales(module))
        self.state = builder.add_state(AttentionState(1, self._width, is_latent=True))

    def store(self, x: Tensor, run: ForwardPass) -> tuple[Tensor, Tensor]:
        """Returns the queries' two parts, each [tokens, heads, its size]: the one with no position, and the rotated."""
        query, latent = self._in(x).tensor_split([-self._width], 1)
        if self._widen_query:
            norm, widen = self._widen_query
            query = widen(norm(query, run))
        unrotated, rotary = query.view(len(x), self._heads, -1).tensor_split([self._unrotated], 2)
        place, rotation = run.pool.of_layer(self.state, run.batch), run.rotation(self._rope)
        rotated = run.kernels.latent_store(rotary, latent, *place, rotation, self._norm, _EPS, self._spec.kv_scales)
        return unrotated, rotated

    def __call__(self, x: Tensor, run: ForwardPass) -> Tensor:
        unrotated, rotated = self.store(x, run)
        query = torch.cat([torch.bmm(unrotated.transpose(0, 1), self._to_keys).transpose(0, 1), rotated], 2)
        mixed = run.kernels.attend_latent(query, *run.pool.of_layer(self.state, run.batch), self._spec, self._rank)
        values = torch.bmm(run.keep(mixed).transpose(0, 1), self._to_values.mT)
        return self._out(values.transpose(0, 1).flatten(1))
