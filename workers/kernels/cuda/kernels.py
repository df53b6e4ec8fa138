"""The GPU's fast path: launches the Triton kernels.

No launch reads device memory on the host, and for a batch with no spans the launches depend only on its
sizes, so a CUDA graph can hold them. Whatever varies between steps is a runtime argument: after start-up has
used each kernel once, no request waits for a compile.
"""

from typing import Any

import torch
import triton
from torch import Tensor

from kvrelay.workers.kernels.cuda import attention, fused, libraries, library_choice, sampling
from kvrelay.workers.kernels.cuda.attention_metadata import AttentionMetadata, build_attention_metadata
from kvrelay.workers.kernels.cuda.card import MIN_DOT, Card, tilings
from kvrelay.workers.kernels.cuda.products.kernels import TritonProducts
from kvrelay.workers.kernels.specs import (
    UNSCALED,
    AttentionSpec,
    HeadNorms,
    KVScales,
    Rotation,
)
from kvrelay.workers.tensors.batch import Batch

_ROPE_HEADS = 32
_MERGED_PARTS = 32

_Prepared = tuple[AttentionMetadata, dict[int, libraries.Library]]  # Our share, and the spans that libraries take.


class TritonKernels(TritonProducts):
    def __init__(self, card: Card) -> None:
        super().__init__(card)
        self._choice: library_choice.LibraryChoice | None = None

    @classmethod
    def for_device(cls, device: torch.device) -> "TritonKernels":
        return cls(Card.of(device))

    def tune(self, pool: Tensor, heads: int, spec: AttentionSpec, max_step_tokens: int, max_model_len: int) -> None:
        self._choice = None  # So that `attend` is our own while it is measured.
        self._choice = library_choice.measure(self.attend, pool, heads, spec, max_step_tokens, max_model_len)

    def add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        assert x.is_contiguous() and (residual is None or residual.is_contiguous())
        out = torch.empty_like(x)
        tile = triton.next_power_of_2(x.shape[1])
        warps = min(max(tile // 512, 1), 16)
        fused.add_norm_kernel[(len(x),)](x, residual, weight, out, eps, x.shape[1], tile, num_warps=warps, **self._pdl)
        return out, x if residual is None else residual

    def rotation(self, positions: Tensor, frequencies: Tensor, scale: float) -> Rotation:
        tokens, dim = len(positions), len(frequencies)
        cos, sin = frequencies.new_empty(tokens, 1, dim), frequencies.new_empty(tokens, 1, dim)
        fused.rotation_kernel[(tokens,)](positions, frequencies, cos, sin, scale, dim, triton.next_power_of_2(dim))
        return cos, sin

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
        assert qkv.is_contiguous()
        tokens, all_heads, dim = qkv.shape
        query = qkv.new_empty(tokens, all_heads - 2 * pool.shape[1], dim)
        fused.rope_store_kernel[(triton.cdiv(tokens * all_heads, _ROPE_HEADS),)](
            qkv, query, pool[:, :, layer], batch.slots, tokens, *(rotation or (None, None)),
            *((norms.query, norms.key, norms.eps) if norms else (None, None, 0.0)),
            TILE_HEADS=_ROPE_HEADS, **_geometry(query, pool), **self._pdl,
        )  # fmt: skip
        return query

    def attend(self, query: Tensor, pool: Tensor, layer: int, batch: Batch, spec: AttentionSpec) -> Tensor:
        assert query.is_contiguous()
        tokens, heads, dim = query.shape
        geometry = _geometry(query, pool)
        metadata, chosen = self._prepare(query, pool, batch, spec)
        out, cache = torch.empty_like(query), pool[:, :, layer]
        for index, library in chosen.items():
            assert self._choice
            span, room = batch.spans[index], self._choice.room
            out[span.rows] = libraries.attend_span(library, query, cache, batch.block_ids, span, spec.scale, room)
        for launch in metadata.launches:
            tiling = launch.tiling
            attention.attend_kernel[(launch.programs,)](
                query, out, cache, spec.sinks, batch.block_ids, launch.items, metadata.partials,
                metadata.log_totals, spec.scale, spec.window.size, spec.softcap, TILE_KEYS=tiling.keys,
                TILE_ROWS=tiling.rows, num_warps=tiling.warps, num_stages=tiling.stages, **geometry, **self._pdl,
            )  # fmt: skip
        attention.merge_kernel[(min(tokens * heads, 8 * self.card.multiprocessors),)](
            metadata.merges, metadata.partials, metadata.log_totals, out, heads, dim, geometry["TILE_DIM"],
            _MERGED_PARTS, **self._pdl,
        )  # fmt: skip
        return out

    def sample(self, scores: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
        return sampling.sample(scores, settings, keys)

    def _prepare(self, query: Tensor, pool: Tensor, batch: Batch, spec: AttentionSpec) -> _Prepared:
        heads = query.shape[1]
        if (key := ("attention", heads, spec.scale, spec.window, spec.is_plain)) not in batch.kernel_metadata:
            chosen = self._choice.choose(batch, heads, spec) if self._choice else {}
            tiles = tilings(self.card, triton.next_power_of_2(query.shape[2]), query.itemsize)
            ours = build_attention_metadata(batch, query, pool.shape[1], spec.window.size, self.card, tiles, chosen)
            batch.kernel_metadata[key] = ours, chosen
        metadata: _Prepared = batch.kernel_metadata[key]
        return metadata


def _geometry(query: Tensor, pool: Tensor) -> dict[str, Any]:
    return {
        "BLOCK_STRIDE": pool.stride(0),
        "HEAD_STRIDE": pool.stride(1),
        "BLOCK_SIZE": pool.shape[4],
        "HEADS": query.shape[1],
        "KV_HEADS": pool.shape[1],
        "DIM": pool.shape[5],
        "TILE_DIM": max(MIN_DOT, triton.next_power_of_2(pool.shape[5])),
    }
