"""Triton kernels that norm and rotate a step's keys, and write them to the pool. Each rounds where the reference does.

Their scales are None unless the pool is FP8.
"""

import triton
import triton.language as tl

from kvrelay.workers.kernels.cuda.attention.fp8 import to_pool
from kvrelay.workers.kernels.cuda.card import wait_for_inputs


@triton.jit
def _load_halves(ptr: tl.tensor, mask: tl.tensor, DIM: tl.constexpr, TILE_DIM: tl.constexpr) -> tl.tuple:
    """RoPE pairs each element of a head's first half with its counterpart in the second."""
    dims = tl.arange(0, TILE_DIM // 2)[None, :]
    low = tl.load(ptr + dims, mask=mask & (dims < DIM // 2), other=0.0)
    return low, tl.load(ptr + DIM // 2 + dims, mask=mask & (dims < DIM - DIM // 2), other=0.0)


@triton.jit
def _store_halves(
    ptr: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor, DIM: tl.constexpr, TILE_DIM: tl.constexpr
) -> None:
    dims = tl.arange(0, TILE_DIM // 2)[None, :]
    tl.store(ptr + dims, low, mask=mask & (dims < DIM // 2))
    tl.store(ptr + DIM // 2 + dims, high, mask=mask & (dims < DIM - DIM // 2))


@triton.jit
def _scale(x: tl.tensor, inverse_rms: tl.tensor, weight: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    normed = (x * inverse_rms).to(dtype).to(tl.float32)
    return (normed * weight.to(tl.float32)).to(dtype).to(tl.float32)


@triton.jit(do_not_specialize=["num_tokens"], do_not_specialize_on_alignment=["slots_ptr"])
def rope_store_kernel(
    qkv_ptr: tl.tensor,
    query_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    num_tokens: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    eps: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_DIM: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for a run of heads, be they queries, keys or values, and of one token or several."""
    rows = (tl.program_id(0) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    token, heads = (rows // (HEADS + 2 * KV_HEADS)).to(tl.int64), rows % (HEADS + 2 * KV_HEADS)
    is_head = token < num_tokens
    is_query, is_value = is_head & (heads < HEADS), heads >= HEADS + KV_HEADS
    wait_for_inputs(PDL)
    slot = tl.load(slots_ptr + token, mask=is_head, other=-1)
    raw_low, raw_high = _load_halves(qkv_ptr + rows.to(tl.int64) * DIM, is_head, DIM, TILE_DIM)
    low, high = raw_low.to(tl.float32), raw_high.to(tl.float32)
    if query_norm_ptr is not None:
        inverse_rms = tl.rsqrt(tl.sum(low * low + high * high, 1) / DIM + eps)[:, None]
        query_low, query_high = _load_halves(query_norm_ptr, is_head, DIM, TILE_DIM)
        key_low, key_high = _load_halves(key_norm_ptr, is_head, DIM, TILE_DIM)
        low = _scale(low, inverse_rms, tl.where(is_query, query_low, key_low), raw_low.dtype)
        high = _scale(high, inverse_rms, tl.where(is_query, query_high, key_high), raw_low.dtype)
    if cos_ptr is not None:
        cos_low, cos_high = _load_halves(cos_ptr + token * DIM, is_head, DIM, TILE_DIM)
        sin_low, sin_high = _load_halves(sin_ptr + token * DIM, is_head, DIM, TILE_DIM)
        low, high = low * cos_low + high * sin_low, high * cos_high + low * sin_high

    kv_head = tl.where(is_value, heads - HEADS - KV_HEADS, heads - HEADS)
    row = slot % BLOCK_SIZE + tl.where(is_value, BLOCK_SIZE, 0)
    in_pool = cache_ptr + (slot // BLOCK_SIZE).to(tl.int64) * BLOCK_STRIDE + kv_head * HEAD_STRIDE + row * DIM
    low, high = tl.where(is_value, raw_low, low.to(raw_low.dtype)), tl.where(is_value, raw_high, high.to(raw_low.dtype))
    _store_halves(query_ptr + (token * HEADS + heads) * DIM, low, high, is_query, DIM, TILE_DIM)
    if key_scale is not None:
        scale = tl.where(is_value, value_scale, key_scale)
        low, high = to_pool(low, scale), to_pool(high, scale)
    _store_halves(in_pool, low, high, (heads >= HEADS) & (slot >= 0), DIM, TILE_DIM)


@triton.jit
def _rotate(
    ptr: tl.tensor, mask: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor, DIM: tl.constexpr, TILE_DIM: tl.constexpr
) -> tl.tuple:
    """Loads heads of one token, and returns their rotated halves."""
    low, high = _load_halves(ptr, mask, DIM, TILE_DIM)
    cos_low, cos_high = _load_halves(cos_ptr, mask, DIM, TILE_DIM)
    sin_low, sin_high = _load_halves(sin_ptr, mask, DIM, TILE_DIM)
    return (low * cos_low + high * sin_low).to(low.dtype), (high * cos_high + low * sin_high).to(low.dtype)


@triton.jit(do_not_specialize_on_alignment=["slots_ptr"])
def latent_store_kernel(
    query_ptr: tl.tensor,
    latent_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    scale: tl.tensor,
    eps: tl.constexpr,
    QUERY_STRIDE: tl.constexpr,
    QUERY_HEAD_STRIDE: tl.constexpr,
    LATENT_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    RANK: tl.constexpr,
    TILE_RANK: tl.constexpr,
    DIM: tl.constexpr,
    TILE_DIM: tl.constexpr,
    TILE_HEADS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for a run of a token's query heads. The first also stores its latent: RANK normed, DIM rotated."""
    token, heads = tl.program_id(0).to(tl.int64), (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    cos_ptr, sin_ptr = cos_ptr + token * DIM, sin_ptr + token * DIM
    wait_for_inputs(PDL)
    query_ptrs = query_ptr + token * QUERY_STRIDE + heads * QUERY_HEAD_STRIDE
    low, high = _rotate(query_ptrs, heads < HEADS, cos_ptr, sin_ptr, DIM, TILE_DIM)
    _store_halves(out_ptr + (token * HEADS + heads) * DIM, low, high, heads < HEADS, DIM, TILE_DIM)

    slot = tl.load(slots_ptr + token)
    if (tl.program_id(1) == 0) & (slot >= 0):
        source, columns = latent_ptr + token * LATENT_STRIDE, tl.arange(0, TILE_RANK)
        target = cache_ptr + (slot // BLOCK_SIZE).to(tl.int64) * BLOCK_STRIDE + slot % BLOCK_SIZE * (RANK + DIM)
        raw = tl.load(source + columns, mask=columns < RANK, other=0.0)
        wide, weight = raw.to(tl.float32), tl.load(norm_ptr + columns, mask=columns < RANK, other=0.0)
        normed = _scale(wide, tl.rsqrt(tl.sum(wide * wide) / RANK + eps), weight, raw.dtype).to(raw.dtype)
        tl.store(target + columns, to_pool(normed, scale), mask=columns < RANK)
        key_low, key_high = _rotate(source + RANK, slot >= 0, cos_ptr, sin_ptr, DIM, TILE_DIM)
        _store_halves(target + RANK, to_pool(key_low, scale), to_pool(key_high, scale), slot >= 0, DIM, TILE_DIM)
