"""Each operation in its plainest form. The fast paths subclass this, and are checked against it.

`pool`, `layer` and `batch` are what `KVPool.of_layer` gives. A pool may have gaps between its blocks.
"""

from collections.abc import Callable
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.workers.engine.cache.groups import Window
from kvrelay.workers.engine.step import NO_ADAPTER
from kvrelay.workers.kernels import recurrence, sampling
from kvrelay.workers.kernels.specs import (
    UNSCALED,
    Activation,
    AdapterRows,
    AttentionSpec,
    DenseLayer,
    Experts,
    HeadNorms,
    KVScales,
    Layers,
    LoraWeights,
    OwnMatmul,
    Rotation,
    Routing,
    Scan,
)
from kvrelay.workers.tensors.batch import NO_SLOT, Batch, Span
from kvrelay.workers.tensors.packed import Weight, unpack

FP8 = torch.float8_e4m3fn


class Kernels:
    def own_matmul(self, weight: Weight, bias: Tensor | None) -> OwnMatmul | None:
        """`functional.linear` with the weight in this path's own layout. None leaves it to torch."""
        return None

    def own_layers(self, layers: list[DenseLayer], eps: float) -> Layers | None:
        """A model's first layers in one call, given this path's own matmuls. None leaves them to the model.

        They must be the first layers of the pool's first group.
        """
        return None

    def tune(self, pool: Tensor, heads: int, spec: AttentionSpec, max_step_tokens: int, max_model_len: int) -> None:
        """Measures the ways that this path has to run such attention, for pools laid out like `pool`."""

    def add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Returns RMSNorm(x + residual) and x + residual. It may overwrite `residual`. `weight` may be float32."""
        total = x if residual is None else x + residual
        return rms_norm(total, weight, eps), total

    def gated_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, *, gate_first: bool) -> Tensor:
        """RMSNorm over the last axis of [tokens, parts, width], and a product with SiLU(gate) before it or after.

        `weight` is [parts, width], and `gate` may be a slice of wider rows.
        """
        active = functional.silu(gate.float())
        if gate_first:
            return rms_norm(x.float() * active, weight.float(), eps).to(x.dtype)
        return (rms_norm(x, weight, eps) * active).to(x.dtype)

    def add_lora(self, out: Tensor, x: Tensor, weights: LoraWeights, rows: AdapterRows) -> Tensor:
        """Adds each row's adapter's product with `x` to `out`, in place, and returns that."""
        for slot in set(rows.slots.tolist()) - {NO_ADAPTER}:
            (own,) = torch.where(rows.slots == slot)
            for a, (first, end) in zip(weights.a[slot], pairwise(weights.edges), strict=True):
                added = x[own].float() @ a.float().T @ weights.b[slot, :, first:end].float()
                out[own, first:end] = (out[own, first:end] + added).to(out.dtype)
        return out

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        return activate(gate_up, activation)

    def route(self, logits: Tensor, routing: Routing) -> tuple[Tensor, Tensor]:
        """Each row's experts and their shares, as `mix_experts` takes them."""
        chosen = choice_scores(logits, routing).topk(routing.per_token).indices
        shares = logits.float().sigmoid() if routing.sigmoid else logits.softmax(-1, dtype=torch.float32)
        shares = shares.gather(1, chosen)
        if routing.normalised:
            shares = shares / (shares.sum(-1, keepdim=True) + 1e-20)
        return chosen, shares * routing.scale

    def mix_experts(self, x: Tensor, experts: Experts, chosen: Tensor, shares: Tensor) -> Tensor:
        """Runs each row through its `chosen` experts, and adds up the results weighted by `shares`.

        Both are [rows, experts a row], int64 and float32.
        """

        def multiply(inputs: Tensor, weight: Weight, bias: Tensor | None, expert: int) -> Tensor:
            return functional.linear(inputs, unpack(weight[expert], x.dtype), None if bias is None else bias[expert])

        results = x.new_empty(*chosen.shape, x.shape[1])
        for expert in chosen.unique().tolist():
            rows, places = torch.where(chosen == expert)
            active = activate(multiply(x[rows], experts.gate_up, experts.gate_up_bias, expert), experts.activation)
            results[rows, places] = multiply(active, experts.down, experts.down_bias, expert)
        return (results * shares[..., None]).to(x.dtype).sum(1)

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Rotation:
        """The scaled cos and sin of each position times each frequency, as `rope_store` takes them."""
        angles = positions[:, None, None] * frequencies
        return angles.cos() * scale, angles.sin() * scale

    def rope_store(
        self,
        qkv: Tensor,
        pool: Tensor,
        layer: int,
        batch: Batch,
        rotation: Rotation | None,
        norms: HeadNorms | None,
        scales: KVScales = UNSCALED,
    ) -> Tensor:
        """Norms and rotates queries and keys, writes keys and values to the pool, and returns the queries.

        `qkv` is [tokens, heads + 2 * kv_heads, dim], and may be overwritten.
        """
        kv_heads = pool.shape[1]
        query, key, value = torch.split(qkv, [qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        if norms:
            query, key = rms_norm(query, norms.query, norms.eps), rms_norm(key, norms.key, norms.eps)
        if rotation:
            query, key = rotate(query, *rotation).to(qkv.dtype), rotate(key, *rotation).to(qkv.dtype)
        _store(key, pool[:, :, layer, 0], batch, scales.key)
        _store(value, pool[:, :, layer, 1], batch, scales.value)
        return query

    def attend(self, query: Tensor, pool: Tensor, layer: int, batch: Batch, spec: AttentionSpec) -> Tensor:
        """Causal attention of `query`, [tokens, heads, dim], over each sequence's KV. A padding token gets zeros."""
        return by_span(batch, torch.zeros_like(query), lambda span: attend_span(query, pool, layer, batch, span, spec))

    def latent_store(
        self,
        query: Tensor,
        latent: Tensor,
        pool: Tensor,
        layer: int,
        batch: Batch,
        rotation: Rotation,
        norm: Tensor,
        eps: float,
        scales: KVScales = UNSCALED,
    ) -> Tensor:
        """Norms each latent's first `len(norm)` values, rotates the rest, and writes it to the pool.

        Returns `query`, [tokens, heads, the rest], rotated. It and `latent` may be slices of wider rows.
        """
        compressed, key = latent[:, None].tensor_split([len(norm)], -1)
        stored = torch.cat([rms_norm(compressed, norm, eps), rotate(key, *rotation).to(latent.dtype)], -1)
        _store(stored, pool[:, :, layer, 0], batch, scales.key)
        return rotate(query, *rotation).to(query.dtype)

    def attend_latent(
        self, query: Tensor, pool: Tensor, layer: int, batch: Batch, spec: AttentionSpec, value_dim: int
    ) -> Tensor:
        """Like `attend`, with a plain `spec`. A latent is the key of every head, and its start is the value."""
        out = query.new_zeros(*query.shape[:2], value_dim)
        return by_span(batch, out, lambda span: attend_span(query, pool, layer, batch, span, spec)[..., :value_dim])

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, pool: Tensor, row: int, batch: Batch) -> Tensor:
        """SiLU of a causal convolution of each channel, whose state begins at `row`. A padding token gets zeros.

        `x` is [tokens, the pool's heads, channels], and may be a slice of wider rows. `weight` is [heads, channels,
        taps] with the current token's tap last, and `bias` is [heads, channels].
        """
        out = x.new_zeros(x.shape)
        return by_span(batch, out, lambda span: recurrence.convolve(x, weight, bias, pool, row, batch, span))

    def delta_scan(
        self, qkv: Tensor, decay: Tensor, beta: Tensor, scan: Scan, pool: Tensor, row: int, batch: Batch
    ) -> Tensor:
        """The gated delta rule, whose state begins at `row`. Returns [tokens, heads, value_dim].

        `qkv` is [tokens, key heads, a query + a key + its heads' values]. `decay` and `beta` are [tokens, heads] as
        they were projected, and may be slices of wider rows.
        """
        out = qkv.new_zeros(*decay.shape, scan.value_dim)
        return by_span(batch, out, lambda span: recurrence.delta_scan(qkv, decay, beta, scan, pool, row, batch, span))

    def mamba_scan(self, xbc: Tensor, step: Tensor, scan: Scan, pool: Tensor, row: int, batch: Batch) -> Tensor:
        """Likewise for Mamba-2. `xbc` is [tokens, groups, its heads' x + B + C], and `step` is [tokens, heads]."""
        out = xbc.new_zeros(*step.shape, scan.value_dim)
        return by_span(batch, out, lambda span: recurrence.mamba_scan(xbc, step, scan, pool, row, batch, span))

    def sample(self, scores: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
        """A token id for each row. See `sampling.sample`."""
        return sampling.sample(scores, settings, keys)


def real_spans(batch: Batch) -> list[Span]:
    """Those that are not padding. A CUDA graph's batch has no spans, so this reads them back from the device."""
    columns = batch.row_starts[:-1], batch.row_starts.diff(), batch.seq_lens, batch.block_starts
    spans = batch.spans or map(Span, *(column.tolist() for column in columns))
    return [span for span in spans if span.num_rows and span.seq_len]


def by_span(batch: Batch, out: Tensor, compute: Callable[[Span], Tensor]) -> Tensor:
    for span in real_spans(batch):
        out[span.rows] = compute(span)
    return out


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return ((wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


def activate(gate_up: Tensor, activation: Activation) -> Tensor:
    if not activation.is_gated:
        return gate_up.relu().square()
    gate, up = gate_up.chunk(2, dim=-1)
    if activation.kind == "clamped":
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
        return torch.mul(up + 1, gate * torch.sigmoid(gate * activation.alpha))
    return (functional.silu(gate) if activation.kind == "silu" else functional.gelu(gate, approximate="tanh")) * up


def choice_scores(logits: Tensor, routing: Routing) -> Tensor:
    """The experts with the highest of these are chosen."""
    if routing.bias is None and routing.groups == 1:
        return logits  # Two logits that differ may round to one probability.
    scores = logits.float().sigmoid() + (0 if routing.bias is None else routing.bias)
    if routing.kept_groups == routing.groups:
        return scores
    grouped = scores.view(len(scores), routing.groups, -1)
    dropped = grouped.topk(2).values.sum(-1).topk(routing.groups - routing.kept_groups, largest=False).indices
    return grouped.scatter(1, dropped[..., None].expand(-1, -1, grouped.shape[2]), -torch.inf).flatten(1)


def to_pool(x: Tensor, dtype: torch.dtype, scale: float) -> Tensor:
    if dtype != FP8:
        return x
    return (x.float() / scale).clamp(torch.finfo(FP8).min, torch.finfo(FP8).max).to(FP8)


def from_pool(x: Tensor, scale: float) -> Tensor:
    return x.float() * scale if x.dtype == FP8 else x.float()


def _store(x: Tensor, cache: Tensor, batch: Batch, scale: float) -> None:
    """`cache` is [block, kv_head, token, dim]."""
    real = batch.slots != NO_SLOT
    slots = batch.slots[real]
    cache[slots // cache.shape[2], :, slots % cache.shape[2]] = to_pool(x[real], cache.dtype, scale)


def last_seen_of(batch: Batch, span: Span, spec: AttentionSpec) -> Tensor | None:
    """[rows]: the last position that each of the span's queries sees. None if that is its own in every case."""
    return batch.last_seen[span.rows] if spec.sees_whole_images and batch.last_seen is not None else None


def visible(span: Span, positions: Tensor, window: Window, last_seen: Tensor | None = None) -> Tensor:
    """[rows, positions]: which keys each of the span's queries may see."""
    queries = torch.arange(span.seq_len - span.num_rows, span.seq_len).to(positions)[:, None]
    reach = queries % window.size + 1 if window.is_chunked else window.size or span.seq_len
    return (positions <= (queries if last_seen is None else last_seen[:, None])) & (queries - positions < reach)


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1]


def attend_span(query: Tensor, pool: Tensor, layer: int, batch: Batch, span: Span, spec: AttentionSpec) -> Tensor:
    block_size, kv_heads = pool.shape[4], pool.shape[1]
    last_seen = last_seen_of(batch, span, spec)
    end = span.seq_len if last_seen is None else int(last_seen.max()) + 1  # A piece of a chunk may end inside an image.
    positions = torch.arange(spec.window.first_seen(span.seq_len - span.num_rows), end, device=pool.device)
    kv = pool[batch.block_ids[span.first_block + positions // block_size], :, layer, :, positions % block_size]
    keys = from_pool(kv[:, :, 0], spec.kv_scales.key)
    values = keys if pool.shape[3] == 1 else from_pool(kv[:, :, 1], spec.kv_scales.value)
    grouped = query[span.rows].float().unflatten(1, (kv_heads, -1))
    scores = torch.einsum("qhgd,khd->hgqk", grouped, keys) * spec.scale
    if spec.softcap:
        scores = torch.tanh(scores / spec.softcap) * spec.softcap
    scores = scores.masked_fill(~visible(span, positions, spec.window, last_seen), -torch.inf)
    weights = softmax_with_sinks(scores, None if spec.sinks is None else spec.sinks.view(kv_heads, -1, 1, 1))
    return torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2).to(query.dtype)
