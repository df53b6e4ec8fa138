"""The CPU's fast path: few operator calls a layer, with every index worked out once a step.

The pool is treated as a table of [dim] rows. An index for layer 0 serves any layer, once the table
is shifted by that layer's offset.
"""

from dataclasses import dataclass
from functools import cache
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.workers.engine.cache.groups import Window
from kvrelay.workers.kernels import reference
from kvrelay.workers.kernels.cpu import lora, recurrence
from kvrelay.workers.kernels.reference import FP8, Kernels
from kvrelay.workers.kernels.specs import (
    SILU,
    UNSCALED,
    Activation,
    AdapterRows,
    AttentionSpec,
    HeadNorms,
    KVScales,
    LoraWeights,
    Rotation,
    Scan,
)
from kvrelay.workers.tensors.batch import Batch, Span

_MAX_GROUP_BYTES = 4 * 2**20  # Of gathered keys, which should still be in the cache when they are read.
_MAX_GROUP_PADDING = 512  # Tokens. Past this, a second group's operator calls cost less than the padding.
_MAX_SCORED_ROWS = 64  # Of a prompt at a time, where all of their scores are held.


@dataclass(slots=True)
class _DecodeGroup:
    """One-row sequences of similar length, padded to the longest by repeating their own last token."""

    rows: Tensor  # [sequences]
    key_rows: Tensor  # [sequences * kv_heads * length]
    value_rows: Tensor  # [sequences * heads * length] if the values are summed where they lie, and else as the keys'.
    value_starts: Tensor  # [sequences * heads]
    padding: Tensor  # [sequences * kv_heads, 1, length]: 0, or -inf past the end
    keys: Tensor  # Room for the gathered keys.


class CpuKernels(Kernels):
    def add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        if x.dtype != torch.float32:
            return super().add_norm(x, residual, weight, eps)
        total = x if residual is None else residual.add_(x)
        length = torch.linalg.vector_norm(total, dim=-1, keepdim=True)
        scale = torch.addcmul(_scalar(eps), length, length, value=1 / x.shape[1]).rsqrt_()
        return (total * scale).mul_(weight), total

    def add_lora(self, out: Tensor, x: Tensor, weights: LoraWeights, rows: AdapterRows) -> Tensor:
        return lora.add_lora(out, x, weights, rows)

    def activate(self, gate_up: Tensor, activation: Activation) -> Tensor:
        if activation != SILU:
            return super().activate(gate_up, activation)
        gate, up = gate_up.chunk(2, dim=-1)
        return functional.silu(gate).mul_(up)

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
        _, kv_heads, _, _, block_size, dim = pool.shape
        heads = qkv.shape[1] - 2 * kv_heads
        if norms:
            qkv[:, :heads] = reference.rms_norm(qkv[:, :heads], norms.query, norms.eps)
            qkv[:, heads:-kv_heads] = reference.rms_norm(qkv[:, heads:-kv_heads], norms.key, norms.eps)
        if rotation:
            rotated = qkv[:, :-kv_heads]
            rotated.copy_(reference.rotate(rotated, *rotation))
        if "store" not in batch.kernel_metadata:
            slots = batch.slots.long()
            key_rows = _key_rows(pool, slots // block_size, slots % block_size).T
            batch.kernel_metadata["store"] = torch.cat([key_rows, key_rows + block_size], 1).flatten()
        stored = qkv[:, heads:]
        if pool.dtype == FP8:
            halves = zip(stored.chunk(2, 1), scales, strict=True)
            stored = torch.cat([reference.to_pool(half, FP8, scale).view(torch.uint8) for half, scale in halves], 1)
        _table(pool, layer).index_copy_(0, batch.kernel_metadata["store"], stored.reshape(-1, dim))
        return qkv[:, :heads]

    def attend(self, query: Tensor, pool: Tensor, layer: int, batch: Batch, spec: AttentionSpec) -> Tensor:
        return self._attend(query, pool, layer, batch, spec, query.shape[2])

    def attend_latent(
        self, query: Tensor, pool: Tensor, layer: int, batch: Batch, spec: AttentionSpec, value_dim: int
    ) -> Tensor:
        return self._attend(query, pool, layer, batch, spec, value_dim)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, pool: Tensor, row: int, batch: Batch) -> Tensor:
        return recurrence.convolve(x, weight, bias, pool, row, batch)

    def delta_scan(
        self, qkv: Tensor, decay: Tensor, beta: Tensor, scan: Scan, pool: Tensor, row: int, batch: Batch
    ) -> Tensor:
        return recurrence.delta_scan(qkv, decay, beta, scan, pool, row, batch)

    def mamba_scan(self, xbc: Tensor, step: Tensor, scan: Scan, pool: Tensor, row: int, batch: Batch) -> Tensor:
        return recurrence.mamba_scan(xbc, step, scan, pool, row, batch)

    def _attend(
        self, query: Tensor, pool: Tensor, layer: int, batch: Batch, spec: AttentionSpec, value_dim: int
    ) -> Tensor:
        table = _table(pool, layer)
        if (decodes := ("decode", spec.window, query.shape[1])) not in batch.kernel_metadata:
            batch.kernel_metadata[decodes] = _group_decodes(pool, batch, spec.window, query.shape[1])
        groups: list[_DecodeGroup] = batch.kernel_metadata[decodes]
        if len(groups) == 1 and batch.num_decodes == len(query):
            return _attend_group(query, pool, table, groups[0], spec, value_dim)
        out = query.new_empty(*query.shape[:2], value_dim)
        for group in groups:
            out[group.rows] = _attend_group(query[group.rows], pool, table, group, spec, value_dim)
        for span in batch.spans[batch.num_decodes :]:
            if spec.softcap or spec.sinks is not None:  # torch's fused attention has neither.
                for piece in _pieces(span):
                    out[piece.rows] = reference.attend_span(query, pool, layer, batch, piece, spec)
                continue
            if (prefill := (span, spec.window, spec.sees_whole_images)) not in batch.kernel_metadata:
                batch.kernel_metadata[prefill] = _prepare_prefill(pool, batch, span, spec, query.dtype)
            rows, mask = batch.kernel_metadata[prefill]
            parts = table.index_select(0, rows).view(pool.shape[3], 1, pool.shape[1], -1, pool.shape[5])
            # The fused attention needs values as long as the keys, so a latent's whole length is summed.
            kv = [_values(part, scale, query.dtype) for part, scale in zip(parts, spec.kv_scales, strict=False)]
            out[span.rows] = functional.scaled_dot_product_attention(
                query[None, span.rows].transpose(1, 2), kv[0], kv[-1], mask,
                is_causal=mask is None, scale=spec.scale, enable_gqa=True,
            )[0, :, :, :value_dim].transpose(0, 1)  # fmt: skip
        return out


@cache
def _scalar(value: float) -> Tensor:
    return torch.tensor(value)  # An operator would otherwise wrap the number anew at each call.


def _table(pool: Tensor, layer: int) -> Tensor:
    """Of an FP8 pool, it has the bytes, as few of torch's operators take FP8."""
    _, _, _, parts, block_size, dim = pool.shape
    rows = ((len(pool) - 1) * pool.stride(0) + pool[0].numel()) // dim
    table = pool.as_strided((rows, dim), (dim, 1))[layer * parts * block_size :]
    return table.view(torch.uint8) if pool.dtype == FP8 else table


def _values(rows: Tensor, scale: float, dtype: torch.dtype) -> Tensor:
    """What some rows of the table mean."""
    if rows.dtype == torch.uint8:
        # An e4m3 byte's bits, moved to their places in a float16, give a 256th of its value. torch's own conversion
        # takes one number at a time. Only NaN comes out otherwise, as 480, and its query is NaN as well.
        halves = rows.view(torch.int8).short().bitwise_left_shift_(7).bitwise_and_(~0x4000).view(torch.float16)
        rows = halves.float().mul_(256 * scale)
    return rows.to(dtype)


def _pieces(span: Span) -> list[Span]:
    ends = [*range(_MAX_SCORED_ROWS, span.num_rows, _MAX_SCORED_ROWS), span.num_rows]
    cached = span.seq_len - span.num_rows
    return [
        Span(span.first_row + start, end - start, cached + end, span.first_block) for start, end in pairwise([0, *ends])
    ]


def _key_rows(pool: Tensor, blocks: Tensor, offsets: Tensor) -> Tensor:
    """[..., tokens] to [..., kv_heads, tokens]. A value's row is `block_size` after its key's."""
    _, kv_heads, layers, parts, block_size, dim = pool.shape
    heads = torch.arange(kv_heads)[:, None] * (layers * parts * block_size)
    return heads + (blocks.long() * (pool.stride(0) // dim) + offsets)[..., None, :]


def _prepare_prefill(
    pool: Tensor, batch: Batch, span: Span, spec: AttentionSpec, dtype: torch.dtype
) -> tuple[Tensor, Tensor | None]:
    block_size, window, last_seen = pool.shape[4], spec.window, reference.last_seen_of(batch, span, spec)
    first = window.first_seen(span.seq_len - span.num_rows)
    positions = torch.arange(first, span.seq_len)
    keys = _key_rows(pool, batch.block_ids[span.first_block + positions // block_size], positions % block_size)
    rows = torch.cat([keys, keys + block_size][: pool.shape[3]]).flatten()
    if last_seen is None and span.num_rows == span.seq_len <= (window.size or span.seq_len):
        return rows, None
    return rows, torch.where(reference.visible(span, positions, window, last_seen), 0.0, -torch.inf).to(dtype)


def _group_decodes(pool: Tensor, batch: Batch, window: Window, heads: int) -> list[_DecodeGroup]:
    def length(span: Span) -> int:
        return span.seq_len - window.first_seen(span.seq_len - 1)

    max_tokens = _MAX_GROUP_BYTES // (pool.shape[1] * pool.shape[5] * (4 if pool.dtype == FP8 else pool.itemsize))
    groups: list[list[Span]] = []
    longest = padding = 0
    for span in sorted(batch.spans[: batch.num_decodes], key=length, reverse=True):
        padding += longest - length(span)
        if not groups or padding > _MAX_GROUP_PADDING or (len(groups[-1]) + 1) * longest > max_tokens:
            groups.append([])
            longest, padding = length(span), 0
        groups[-1].append(span)
    return [_prepare_group(pool, batch, sorted(spans), window, length(spans[0]), heads) for spans in groups]


def _prepare_group(
    pool: Tensor, batch: Batch, spans: list[Span], window: Window, length: int, heads: int
) -> _DecodeGroup:
    _, kv_heads, _, _, block_size, dim = pool.shape
    rows, _, seq_lens, first_blocks = torch.tensor(spans).T[:, :, None]
    unclamped = torch.tensor([[window.first_seen(span.seq_len - 1)] for span in spans]) + torch.arange(length)
    positions = torch.minimum(unclamped, seq_lens - 1)
    keys = _key_rows(pool, batch.block_ids[first_blocks + positions // block_size], positions % block_size)
    padding = torch.where(unclamped < seq_lens, 0.0, -torch.inf).repeat_interleave(kv_heads, 0)[:, None]
    values = (keys + block_size).repeat_interleave(heads // kv_heads if _sums_in_place(pool) else 1, 1).flatten()
    starts = torch.arange(0, len(values), length)
    room = _table(pool, 0).new_empty(keys.numel(), dim)
    return _DecodeGroup(rows.flatten(), keys.flatten(), values, starts, padding, room)


def _sums_in_place(pool: Tensor) -> bool:
    """A latent's values are gathered with its keys, and FP8 values must be converted."""
    return pool.shape[3] == 2 and pool.dtype != FP8


def _attend_group(
    query: Tensor, pool: Tensor, table: Tensor, group: _DecodeGroup, spec: AttentionSpec, value_dim: int
) -> Tensor:
    sequences, heads, dim = query.shape
    length = group.padding.shape[2]

    def gather(rows: Tensor, scale: float) -> Tensor:
        return _values(torch.index_select(table, 0, rows, out=group.keys), scale, torch.float32).view(-1, length, dim)

    keys = gather(group.key_rows, spec.kv_scales.key).mT
    grouped = query.reshape(len(keys), -1, dim).float()
    if spec.softcap:
        scores = torch.tanh(grouped @ keys * (spec.scale / spec.softcap)) * spec.softcap + group.padding
    else:
        scores = torch.baddbmm(group.padding, grouped, keys, alpha=spec.scale)
    sinks = None if spec.sinks is None else spec.sinks[:, None]
    weights = reference.softmax_with_sinks(scores.view(sequences, heads, length), sinks)
    if not _sums_in_place(pool):
        values = keys.mT[..., :value_dim] if pool.shape[3] == 1 else gather(group.value_rows, spec.kv_scales.value)
        return (weights.view(len(keys), -1, length) @ values).view(sequences, heads, -1).to(query.dtype)
    # A weighted embedding bag sums the values where they lie, which saves gathering them.
    flat = weights.flatten().to(table.dtype)
    return torch.embedding_bag(table, group.value_rows, group.value_starts, per_sample_weights=flat)[0].view_as(query)
