"""Gemma 4: Gemma 3's layout with wider heads in the full layers, and normed values.

The small models' last layers use earlier layers' KV, and each layer has embeddings of its own. The MoE has experts
beside its MLP. The large ones' full layers make keys and values with one matrix.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.workers.kernels.reference import rotate
from kvrelay.workers.kernels.specs import Activation, Routing
from kvrelay.workers.models.layers.attention import Attention, AttentionTraits, sliding_window
from kvrelay.workers.models.layers.block import Block, PoolMixer, Residual, Stack
from kvrelay.workers.models.layers.builder import Builder, Norm, Projection
from kvrelay.workers.models.layers.embeddings import Embeddings
from kvrelay.workers.models.layers.forward_pass import ForwardPass
from kvrelay.workers.models.layers.mlp import Mlp
from kvrelay.workers.models.layers.moe import Router, load_experts
from kvrelay.workers.models.layers.rope import Rope

_GELU = Activation("gelu")


def build(builder: Builder) -> Stack:
    c, norm = builder.config, builder.norm
    base = AttentionTraits(None, qkv_bias=c.attention_bias, out_bias=c.attention_bias, head_norms=True, scale=1.0)
    latest: dict[str, Attention] = {}  # By layer type, among the layers with KV of their own.
    blocks: list[Block] = [_LayerInputs(builder)] if c.hidden_size_per_layer_input else []
    for index, layer in builder.layers():
        kind, sizes, module = c.layer_types[index], c.per_layer_config[index], f"{layer}.self_attn"
        attention: PoolMixer
        if shares_kv := index >= c.num_hidden_layers - c.num_kv_shared_layers:
            attention = _SharingAttention(builder, module, latest[kind])
        else:
            device = builder.weights.device
            rope = latest[kind].rope if kind in latest else Rope(sizes, sizes.head_dim, device, layer_type=kind)
            traits = replace(base, rope=rope, window=sliding_window(c, index), sizes=sizes)
            attention = latest[kind] = _Attention(builder, module, traits)
        blocks.append(Residual(norm(f"{layer}.input_layernorm"), attention, norm(f"{layer}.post_attention_layernorm")))

        width = c.intermediate_size * (2 if shares_kv and c.use_double_wide_mlp else 1)
        before, after = norm(f"{layer}.pre_feedforward_layernorm"), norm(f"{layer}.post_feedforward_layernorm")
        mlp = Residual(before, Mlp(builder, f"{layer}.mlp", width, _GELU), after)
        blocks.append(_WithExperts(builder, layer, mlp, after) if c.enable_moe_block else mlp)
        blocks.append(_LayerEnd(builder, layer, index))
    last = norm(f"{builder.prefix}.norm")
    return Stack(blocks, last, embedding_scale=c.hidden_size**0.5, logit_softcap=c.final_logit_softcapping)


class _Attention(Attention):
    def __init__(self, builder: Builder, module: str, traits: AttentionTraits) -> None:
        self._has_one_matrix = builder.config.attention_k_eq_v and not traits.window.size
        super().__init__(builder, module, traits)
        if builder.config.use_bidirectional_attention == "vision" and traits.window.size:
            self.spec = replace(self.spec, sees_whole_images=True)
        self._value_norm = Norm(builder.ones(self.dim), builder.eps)

    def load_kv(self, builder: Builder, module: str) -> list[Projection]:
        if self._has_one_matrix:
            return [self.load_rotated(builder, f"{module}.k_proj", self.kv_heads)]
        return super().load_kv(builder, module)

    def project(self, x: Tensor, run: ForwardPass) -> Tensor:
        qkv, count = super().project(x, run), self.kv_heads.length
        values = self._value_norm(qkv[:, -count:], run)
        if self._has_one_matrix:
            return torch.cat([qkv, values], 1)
        qkv[:, -count:] = values
        return qkv


class _SharingAttention(PoolMixer):
    """It has only queries, and reads the KV of `source`."""

    def __init__(self, builder: Builder, module: str, source: Attention) -> None:
        self._source, self.state = source, source.state
        self._queries = builder.merge(source.load_rotated(builder, f"{module}.q_proj", source.heads))
        self._norm = builder.norm(f"{module}.q_norm", source.dim)
        self._out = builder.output(f"{module}.o_proj", source.heads.times(source.dim), source.traits.out_bias)
        builder.spare += [f"{module}.{name}" for name in ("k_proj", "v_proj", "k_norm", "v_norm")]

    def store(self, x: Tensor, run: ForwardPass) -> None:
        """It has no state of its own."""

    def __call__(self, x: Tensor, run: ForwardPass) -> Tensor:
        source = self._source
        assert source.rope
        query = self._norm(self._queries(x).view(len(x), -1, source.dim), run)
        return self._out(source.attend(rotate(query, *run.rotation(source.rope)).to(x.dtype), run))


class _WithExperts:
    """The MLP and the experts each have norms of their own, and `after` then norms their sum."""

    def __init__(self, builder: Builder, layer: str, mlp: Residual, after: Norm) -> None:
        c, get = builder.config, builder.weights.get
        self._mlp, self._after = replace(mlp, post_norm=builder.norm(f"{layer}.post_feedforward_layernorm_1")), after
        scale = get(f"{layer}.router.scale", builder.hidden, dtype=torch.float32)
        self._router_norm = Norm(scale * builder.hidden**-0.5, builder.eps)
        self._router = Router(builder, f"{layer}.router.proj", c.num_experts, Routing(c.top_k_experts, True))
        self._expert_scales = get(f"{layer}.router.per_expert_scale", c.num_experts, dtype=torch.float32)
        sizes = c.num_experts, c.moe_intermediate_size
        self._experts = load_experts(builder, f"{layer}.experts", *sizes, _GELU, published="stacked")
        self._norms = [builder.norm(f"{layer}.{when}_feedforward_layernorm_2") for when in ("pre", "post")]

    def __call__(self, x: Tensor, residual: Tensor | None, run: ForwardPass) -> tuple[Tensor, Tensor]:
        (dense, residual), (before, after) = self._mlp(x, residual, run), self._norms
        chosen, shares = self._router(self._router_norm(residual, run), run)
        shares = shares * self._expert_scales[chosen]
        routed = run.sum(run.kernels.mix_experts(before(residual, run), self._experts, chosen, shares))
        return self._after.add(after(routed, run), dense, run)[0], residual


class _LayerInputs:
    """Makes every layer's own input, from a second table and from the embeddings."""

    def __init__(self, builder: Builder) -> None:
        c, prefix = builder.config, builder.prefix
        self._width = width = c.hidden_size_per_layer_input
        self._image_id: int = c.pad_token_id or 0  # An image's tokens take this one's row of the second table.
        # Every token needs a row. A shorter table is refused for its shape.
        ids = builder.shard.slice_of(max(c.vocab_size, c.vocab_size_per_layer_input))
        table = builder.table(f"{prefix}.embed_tokens_per_layer", ids, total := c.num_hidden_layers * width)
        self._table = Embeddings.of(builder, table, ids, width**0.5)
        self._projection = builder.linear(f"{prefix}.per_layer_model_projection", total, builder.hidden)
        self._norm = builder.norm(f"{prefix}.per_layer_projection_norm", width)

    def __call__(self, x: Tensor, residual: Tensor | None, run: ForwardPass) -> tuple[Tensor, Tensor | None]:
        projected = self._norm(self._projection(x).mul_(x.shape[1] ** -0.5).view(len(x), -1, self._width), run)
        ids, images = run.batch.token_ids, run.batch.images
        own = self._table.look_up(ids.index_fill(0, images.rows, self._image_id) if images else ids, run)
        run.layer_inputs = projected.add_(own.view_as(projected)).mul_(2**-0.5)
        return x, residual


class _LayerEnd:
    """Adds the layer's own input if it has one, and scales the whole stream. Every rank computes all of it."""

    def __init__(self, builder: Builder, layer: str, index: int) -> None:
        self._index = index
        self._scale = builder.weights.get(f"{layer}.layer_scalar", 1)
        if width := builder.config.hidden_size_per_layer_input:
            self._gate = builder.linear(f"{layer}.per_layer_input_gate", width, builder.hidden)
            self._projection = builder.linear(f"{layer}.per_layer_projection", builder.hidden, width)
            self._norm = builder.norm(f"{layer}.post_per_layer_input_norm")

    def __call__(self, x: Tensor, residual: Tensor | None, run: ForwardPass) -> tuple[Tensor, None]:
        assert residual is not None
        x = residual.add_(x)
        if run.layer_inputs is not None:
            gated = functional.gelu(self._gate(x), approximate="tanh").mul_(run.keep(run.layer_inputs[:, self._index]))
            x = x.add_(self._norm(self._projection(gated), run))
        return x.mul_(self._scale), None
