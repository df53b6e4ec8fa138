"""The GPU's fast path: launches the Triton kernels.

No launch reads device memory on the host, and for a batch with no spans the launches depend only on its
sizes, so a CUDA graph can hold them. Whatever varies between steps is a runtime argument: after start-up has
used each kernel once, no request waits for a compile.
"""

from typing import Any

import torch
import triton
from torch import Tensor

from kvrelay.workers.kernels.cuda import fused, sampling
from kvrelay.workers.kernels.cuda.attention import libraries, library_choice, paged, store
from kvrelay.workers.kernels.cuda.attention.metadata import AttentionMetadata, build_attention_metadata
from kvrelay.workers.kernels.cuda.attention.tilings import tilings
from kvrelay.workers.kernels.cuda.card import Card, dot_side
from kvrelay.workers.kernels.cuda.products.kernels import TritonProducts
from kvrelay.workers.kernels.cuda.recurrent import convolution
from kvrelay.workers.kernels.cuda.recurrent.scan import run_scan
from kvrelay.workers.kernels.reference import FP8
from kvrelay.workers.kernels.specs import UNSCALED, AttentionSpec, HeadNorms, KVScales, Rotation, Scan
from kvrelay.workers.tensors.batch import Batch

_ROPE_HEADS = 32
_MERGED_PARTS = 32
_GATED_VALUES = 1024  # For each program, unless a row has more.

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

    def gated_norm(self, x: Tensor, gate: Tensor, weight: Tensor, eps: float, *, gate_first: bool) -> Tensor:
        assert x.is_contiguous() and gate.stride(2) == 1
        tokens, parts, width = x.shape
        out, tile = torch.empty_like(x), triton.next_power_of_2(width)
        rows = max(1, _GATED_VALUES // tile)
        fused.gated_norm_kernel[(triton.cdiv(tokens * parts, rows),)](
            x, gate, weight.contiguous(), out, tokens * parts, eps, gate_first, *gate.stride()[:2], parts, width, tile,
            rows, num_warps=min(max(tile // 512, 4), 16), **self._pdl,
        )  # fmt: skip
        return out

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
        geometry, (cache, pool_scales) = _geometry(query, pool), _cache(pool, layer, scales)
        tile_heads = _rows_of_tile(_ROPE_HEADS, geometry["TILE_DIM"])
        store.rope_store_kernel[(triton.cdiv(tokens * all_heads, tile_heads),)](
            qkv, query, cache, batch.slots, tokens, *(rotation or (None, None)),
            *((norms.query, norms.key) if norms else (None, None)), *pool_scales, norms.eps if norms else 0.0,
            TILE_HEADS=tile_heads, **geometry, **self._pdl,
        )  # fmt: skip
        return query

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
        assert query.stride(2) == latent.stride(1) == 1
        (tokens, heads, dim), (cache, (scale, _)) = query.shape, _cache(pool, layer, scales)
        out = query.new_empty(tokens, heads, dim)
        store.latent_store_kernel[tokens, triton.cdiv(heads, _ROPE_HEADS)](
            query, latent, out, cache, batch.slots, *rotation, norm, scale, eps, *query.stride()[:2], latent.stride(0),
            pool.stride(0), pool.shape[4], heads, len(norm), dot_side(len(norm)), dim, dot_side(dim), _ROPE_HEADS,
            **self._pdl,
        )  # fmt: skip
        return out

    def attend(self, query: Tensor, pool: Tensor, layer: int, batch: Batch, spec: AttentionSpec) -> Tensor:
        return self._attend(query, torch.empty_like(query), pool, layer, batch, spec, spec.kv_scales)

    def attend_latent(
        self, query: Tensor, pool: Tensor, layer: int, batch: Batch, spec: AttentionSpec, value_dim: int
    ) -> Tensor:
        out, scale = query.new_empty(*query.shape[:2], value_dim), spec.kv_scales.key
        return self._attend(query.contiguous(), out, pool, layer, batch, spec, KVScales(scale, scale))

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, pool: Tensor, row: int, batch: Batch) -> Tensor:
        return convolution.convolve(x, weight, bias, pool, row, batch, self.card)

    def delta_scan(
        self, qkv: Tensor, decay: Tensor, beta: Tensor, scan: Scan, pool: Tensor, row: int, batch: Batch
    ) -> Tensor:
        return run_scan(qkv, decay, beta, scan, pool, row, batch, self.card)

    def mamba_scan(self, xbc: Tensor, step: Tensor, scan: Scan, pool: Tensor, row: int, batch: Batch) -> Tensor:
        return run_scan(xbc, step, None, scan, pool, row, batch, self.card)

    def sample(self, scores: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
        return sampling.sample(scores, settings, keys)

    def _attend(
        self, query: Tensor, out: Tensor, pool: Tensor, layer: int, batch: Batch, spec: AttentionSpec, scales: KVScales
    ) -> Tensor:
        assert query.is_contiguous()
        tokens, heads, dim = out.shape
        geometry, tail = _geometry(out, pool), query.shape[2] - dim
        last_seen = batch.last_seen if spec.sees_whole_images else None
        metadata, chosen = self._prepare(out, pool, batch, spec)
        cache, pool_scales = _cache(pool, layer, scales)
        for index, library in chosen.items():
            assert self._choice
            span, room = batch.spans[index], self._choice.room
            out[span.rows] = libraries.attend_span(library, query, cache, batch.block_ids, span, spec.scale, room)
        for launch in metadata.launches:
            tiling = launch.tiling
            paged.attend_kernel[(launch.programs,)](
                query, out, cache, spec.sinks, batch.block_ids, last_seen, launch.items, metadata.partials,
                metadata.log_totals, *pool_scales, spec.scale, *spec.window, spec.softcap,
                IS_LATENT=pool.shape[3] == 1, TAIL=tail, TILE_TAIL=dot_side(tail), TILE_KEYS=tiling.keys,
                TILE_ROWS=tiling.rows, HAS_FP8=self.card.capability >= (8, 9), num_warps=tiling.warps,
                num_stages=tiling.stages, **geometry, **self._pdl,
            )  # fmt: skip
        paged.merge_kernel[(min(tokens * heads, 8 * self.card.multiprocessors),)](
            metadata.merges, metadata.partials, metadata.log_totals, out, heads, dim, geometry["TILE_DIM"],
            _rows_of_tile(_MERGED_PARTS, geometry["TILE_DIM"]), **self._pdl,
        )  # fmt: skip
        return out

    def _prepare(self, out: Tensor, pool: Tensor, batch: Batch, spec: AttentionSpec) -> _Prepared:
        """Each group has a batch of its own, so the key leaves out the pool's shape."""
        _, heads, dim = out.shape
        if (key := ("attention", heads, spec.scale, spec.window, spec.is_plain)) not in batch.kernel_metadata:
            chosen = self._choice.choose(batch, pool, heads, spec) if self._choice else {}
            latent_heads = heads if pool.shape[3] == 1 else 0
            tiles = tilings(
                self.card, dot_side(dim), out.itemsize,
                is_fp8=pool.dtype == FP8, latent_heads=latent_heads, verifies=batch.verifies,
            )  # fmt: skip
            ours = build_attention_metadata(batch, out, pool.shape[1], spec.window.size, self.card, tiles, chosen)
            batch.kernel_metadata[key] = ours, chosen
        metadata: _Prepared = batch.kernel_metadata[key]
        return metadata


def _cache(pool: Tensor, layer: int, scales: KVScales) -> tuple[Tensor, tuple[float | None, float | None]]:
    """A layer of the pool and its scales, as the kernels take them."""
    if pool.dtype == FP8:
        return pool[:, :, layer].view(torch.int8), (float(scales.key), float(scales.value))
    return pool[:, :, layer], (None, None)


def _rows_of_tile(rows: int, tile_dim: int) -> int:
    """So many for heads of up to 128, and fewer for wider ones, to fit the same registers."""
    return max(1, rows * 128 // max(tile_dim, 128))


def _geometry(heads: Tensor, pool: Tensor) -> dict[str, Any]:
    return {
        "BLOCK_STRIDE": pool.stride(0),
        "HEAD_STRIDE": pool.stride(1),
        "BLOCK_SIZE": pool.shape[4],
        "HEADS": heads.shape[1],
        "KV_HEADS": pool.shape[1],
        "DIM": heads.shape[2],
        "TILE_DIM": dot_side(heads.shape[2]),
    }
