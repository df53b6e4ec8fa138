"""Each operation in its plainest form. The fast paths subclass this, and are checked against it."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.workers.kernels import sampling
from kvrelay.workers.tensors.batch import NO_SLOT, Batch, Span

Matmul = Callable[[Tensor], Tensor]  # [rows, inputs] to [rows, outputs]
Rotation = tuple[Tensor, Tensor]  # RoPE's cos and sin, each float32 [tokens, 1, dim]. Sin's first half is negated.
# From the embeddings, the pool, the batch and the rotation, to the last MLP's output and the residual.
Layers = Callable[[Tensor, Tensor, Batch, Rotation], tuple[Tensor, Tensor]]


@dataclass(frozen=True, slots=True)
class AttentionSpec:
    scale: float
    window: int = 0  # A token sees itself and the `window - 1` before it. 0: all before it.
    softcap: float = 0.0
    sinks: Tensor | None = None  # [heads]: a logit that takes part in the softmax and has no value.

    @property
    def is_plain(self) -> bool:
        return not self.window and not self.softcap and self.sinks is None


@dataclass(frozen=True, slots=True)
class HeadNorms:
    """RMSNorm weights for each query and key head, applied before RoPE."""

    query: Tensor
    key: Tensor
    eps: float


@dataclass(frozen=True, slots=True)
class Experts:
    gate_up: Tensor  # [experts, 2 * inner, hidden]
    down: Tensor  # [experts, hidden, inner]


@dataclass(frozen=True, slots=True)
class DenseLayer:
    """A layer with one gated MLP, which `NativeDecoder.forward` says how to run."""

    attention_norm: Tensor
    head_norms: HeadNorms | None
    rope: bool
    attention: AttentionSpec
    mlp_norm: Tensor
    matmuls: list[Matmul]  # qkv, out, gate_up, down


class Kernels:
    def own_matmul(self, weight: Tensor, bias: Tensor | None) -> Matmul | None:
        """`functional.linear` on a copy of the weight in this path's own layout. None leaves matmuls to torch."""
        return None

    def own_layers(self, layers: list[DenseLayer], eps: float) -> Layers | None:
        """A model's first layers in one call, given this path's own matmuls. None leaves them to the model."""
        return None

    def tune(self, pool: Tensor, heads: int, spec: AttentionSpec, max_step_tokens: int, max_model_len: int) -> None:
        """Measures the ways that this path has to run such attention, for pools laid out like `pool`."""

    def add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        """Returns RMSNorm(x + residual) and x + residual. It may overwrite `residual`."""
        total = x if residual is None else x + residual
        return rms_norm(total, weight, eps), total

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def route(self, logits: Tensor, per_token: int, normalised: bool) -> tuple[Tensor, Tensor]:
        """Each row's likeliest experts and their shares, as `mix_experts` takes them."""
        chosen = logits.topk(per_token).indices  # Two logits that differ may round to one probability.
        shares = logits.softmax(-1, dtype=torch.float32).gather(1, chosen)
        return chosen, shares / shares.sum(-1, keepdim=True) if normalised else shares

    def mix_experts(self, x: Tensor, experts: Experts, chosen: Tensor, shares: Tensor) -> Tensor:
        """Runs each row through its `chosen` experts, and adds up the results weighted by `shares`.

        Both are [rows, experts a row], int64 and float32.
        """
        results = x.new_empty(*chosen.shape, x.shape[1])
        for expert in chosen.unique().tolist():
            rows, places = torch.where(chosen == expert)
            gate, up = functional.linear(x[rows], experts.gate_up[expert]).chunk(2, dim=-1)
            results[rows, places] = functional.linear(functional.silu(gate) * up, experts.down[expert])
        return (results * shares[..., None]).to(x.dtype).sum(1)

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Rotation:
        """The scaled cos and sin of each position times each frequency, as `rope_store` takes them."""
        angles = positions[:, None, None] * frequencies
        return angles.cos() * scale, angles.sin() * scale

    def rope_store(
        self, qkv: Tensor, pool: Tensor, layer: int, batch: Batch, rotation: Rotation | None, norms: HeadNorms | None
    ) -> Tensor:
        """Norms and rotates queries and keys, writes keys and values to the pool, and returns the queries.

        `qkv` is [tokens, heads + 2 * kv_heads, dim], and may be overwritten.
        """
        kv_heads, block_size = pool.shape[1], pool.shape[4]
        query, key, value = torch.split(qkv, [qkv.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        if norms:
            query, key = rms_norm(query, norms.query, norms.eps), rms_norm(key, norms.key, norms.eps)
        if rotation:
            query, key = rotate(query, *rotation).to(qkv.dtype), rotate(key, *rotation).to(qkv.dtype)
        real = batch.slots != NO_SLOT
        slots = batch.slots[real]
        pool[slots // block_size, :, layer, 0, slots % block_size] = key[real]
        pool[slots // block_size, :, layer, 1, slots % block_size] = value[real]
        return query

    def attend(self, query: Tensor, pool: Tensor, layer: int, batch: Batch, spec: AttentionSpec) -> Tensor:
        """Causal attention of `query`, [tokens, heads, dim], over each sequence's KV. A padding token gets zeros."""
        out = torch.zeros_like(query)
        for span in batch.spans or _read_spans(batch):
            if span.num_rows and span.seq_len:
                out[span.rows] = attend_span(query, pool, layer, batch, span, spec)
        return out

    def sample(self, scores: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
        """A token id for each row. See `sampling.sample`."""
        return sampling.sample(scores, settings, keys)


def _read_spans(batch: Batch) -> list[Span]:
    """A CUDA graph's batch has no spans, so this reads them back from the device."""
    columns = batch.row_starts[:-1], batch.row_starts.diff(), batch.seq_lens, batch.block_starts
    return list(map(Span, *(column.tolist() for column in columns)))


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    wide = x.float()
    return (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)).to(x.dtype) * weight


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos, x.roll(x.shape[-1] // 2, -1), sin)


def visible(span: Span, positions: Tensor, window: int) -> Tensor:
    """[rows, positions]: which keys each of the span's queries may see."""
    distance = torch.arange(span.seq_len - span.num_rows, span.seq_len).to(positions)[:, None] - positions
    return (distance >= 0) & (distance < (window or span.seq_len))


def softmax_with_sinks(scores: Tensor, sinks: Tensor | None) -> Tensor:
    if sinks is None:
        return scores.softmax(-1)
    column = sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, column], -1).softmax(-1)[..., :-1]


def attend_span(query: Tensor, pool: Tensor, layer: int, batch: Batch, span: Span, spec: AttentionSpec) -> Tensor:
    block_size, group = pool.shape[4], query.shape[1] // pool.shape[1]
    positions = torch.arange(span.seq_len, device=pool.device)
    blocks = batch.block_ids[span.first_block + positions // block_size]
    kv = pool[blocks, :, layer, :, positions % block_size].float().repeat_interleave(group, dim=1)
    scores = torch.einsum("qhd,khd->hqk", query[span.rows].float(), kv[:, :, 0]) * spec.scale
    if spec.softcap:
        scores = torch.tanh(scores / spec.softcap) * spec.softcap
    scores = scores.masked_fill(~visible(span, positions, spec.window), -torch.inf)
    weights = softmax_with_sinks(scores, None if spec.sinks is None else spec.sinks[:, None, None])
    return torch.einsum("hqk,khd->qhd", weights, kv[:, :, 1]).to(query.dtype)
