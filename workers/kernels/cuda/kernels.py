"""The GPU's fast path: launches the Triton kernels.

No launch reads device memory on the host, and a decode launch depends only on the batch's size, so
a CUDA graph can hold it. Whatever varies between steps is a runtime argument: after start-up has
used each kernel once, no request waits for a compile.
"""

from typing import Any

import torch
import triton
from torch import Tensor

from kvrelay.workers.batch import Batch
from kvrelay.workers.kernels.cuda import attention, fused, moe, sampling
from kvrelay.workers.kernels.reference import AttentionSpec, Experts, HeadNorms, Kernels

_MAX_SPLITS = 32
_MIN_DOT = 16  # The shortest side that `tl.dot` takes.


class TritonKernels(Kernels):
    def __init__(self, num_multiprocessors: int) -> None:
        self._target_programs = 4 * num_multiprocessors  # Enough loads in flight to fill the memory bus.

    def add_norm(self, x: Tensor, residual: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        assert x.is_contiguous() and (residual is None or residual.is_contiguous())
        out = torch.empty_like(x)
        tile = triton.next_power_of_2(x.shape[1])
        fused.add_norm_kernel[(len(x),)](
            x, residual, weight, out, eps, x.shape[1], tile, num_warps=min(max(tile // 512, 1), 16)
        )
        return out, x if residual is None else residual

    def silu_mul(self, gate_up: Tensor) -> Tensor:
        assert gate_up.is_contiguous()
        rows, width = len(gate_up), gate_up.shape[1] // 2
        out = gate_up.new_empty(rows, width)
        fused.silu_mul_kernel[rows, triton.cdiv(width, 1024)](gate_up, out, width, 1024)
        return out

    def mix_experts(self, x: Tensor, experts: Experts, chosen: Tensor, shares: Tensor) -> Tensor:
        return moe.mix_experts(x, experts, chosen, shares)

    def route(self, logits: Tensor, per_token: int, normalised: bool) -> tuple[Tensor, Tensor]:
        return moe.route(logits, per_token, normalised)

    def rope_store(
        self,
        qkv: Tensor,
        pool: Tensor,
        layer: int,
        batch: Batch,
        rotation: tuple[Tensor, Tensor] | None = None,
        norms: HeadNorms | None = None,
    ) -> Tensor:
        assert qkv.is_contiguous()
        tokens, all_heads, dim = qkv.shape
        query = qkv.new_empty(tokens, all_heads - 2 * pool.shape[1], dim)
        fused.rope_store_kernel[tokens, triton.cdiv(all_heads, 8)](
            qkv, query, pool[:, :, layer], batch.slots, *(rotation or (None, None)),
            *((norms.query, norms.key, norms.eps) if norms else (None, None, 0.0)),
            TILE_HEADS=8, **_geometry(query, pool),
        )  # fmt: skip
        return query

    def attend(self, query: Tensor, pool: Tensor, layer: int, batch: Batch, spec: AttentionSpec) -> Tensor:
        assert query.is_contiguous()
        heads, dim = query.shape[1:]
        kv_heads = pool.shape[1]
        out = torch.empty_like(query)
        inputs = pool[:, :, layer], spec.sinks, batch.seq_lens, batch.block_starts, batch.block_ids
        constants = _geometry(query, pool) | {
            "SCALE": spec.scale,
            "WINDOW": spec.window,
            "SOFTCAP": spec.softcap,
        }
        # Wider rows get smaller tiles, to fit the 99 KB of shared memory that the smallest GPUs have.
        shrink = max(1, constants["TILE_DIM"] * query.itemsize // 256)
        constants |= {"TILE_KEYS": max(_MIN_DOT, 64 // shrink), "num_stages": 2}

        if prefills := batch.spans[batch.num_decodes :]:
            tile_rows = max(_MIN_DOT, (64 if query.dtype == torch.float32 else 128) // shrink)
            num_tiles = triton.cdiv(max(span.num_rows for span in prefills), tile_rows)
            attention.prefill_kernel[heads, num_tiles, len(prefills)](
                query, out, *inputs, batch.row_starts, batch.num_decodes,
                TILE_ROWS=tile_rows, num_warps=8 if tile_rows == 128 else 4, **constants,
            )  # fmt: skip
        if sequences := batch.num_decodes:
            splits = min(_MAX_SPLITS, triton.cdiv(self._target_programs, sequences * kv_heads))
            parts, log_totals = out, None
            if splits > 1:
                parts = query.new_empty((sequences, heads, splits, dim), dtype=torch.float32)
                log_totals = parts.new_empty(sequences, heads, splits)
            attention.decode_kernel[sequences, kv_heads, splits](
                query, parts, *inputs, log_totals,
                TILE_ROWS=max(_MIN_DOT, triton.next_power_of_2(heads // kv_heads)), **constants,
            )  # fmt: skip
            if splits > 1:
                attention.merge_kernel[(sequences * heads,)](
                    parts, log_totals, out, splits, dim, constants["TILE_DIM"], _MAX_SPLITS
                )
        return out

    def sample(self, scores: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
        return sampling.sample(scores, settings, keys)


def _geometry(query: Tensor, pool: Tensor) -> dict[str, Any]:
    return {
        "BLOCK_STRIDE": pool.stride(0),
        "HEAD_STRIDE": pool.stride(1),
        "BLOCK_SIZE": pool.shape[4],
        "HEADS": query.shape[1],
        "KV_HEADS": pool.shape[1],
        "DIM": pool.shape[5],
        "TILE_DIM": max(_MIN_DOT, triton.next_power_of_2(pool.shape[5])),
    }
