"""Triton kernels for the operations between the matmuls. Each rounds where the reference does."""

import triton
import triton.language as tl

from kvrelay.workers.kernels.cuda.card import wait_for_inputs


@triton.jit
def add_norm_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program a row. The sum replaces the residual."""
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    weight = tl.load(weight_ptr + columns, mask=inside, other=0.0)
    wait_for_inputs(PDL)
    total = tl.load(x_ptr + offsets, mask=inside, other=0.0)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + offsets, mask=inside, other=0.0)
        total = (total.to(tl.float32) + residual.to(tl.float32)).to(total.dtype)
        tl.store(residual_ptr + offsets, total, mask=inside)
    wide = total.to(tl.float32)
    normed = (wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)).to(total.dtype)
    tl.store(out_ptr + offsets, (normed.to(tl.float32) * weight.to(tl.float32)).to(total.dtype), mask=inside)


@triton.jit(do_not_specialize_on_alignment=["positions_ptr"])
def rotation_kernel(
    positions_ptr: tl.tensor,
    frequencies_ptr: tl.tensor,
    cos_ptr: tl.tensor,
    sin_ptr: tl.tensor,
    SCALE: tl.constexpr,
    DIM: tl.constexpr,
    TILE_DIM: tl.constexpr,
) -> None:
    token, dims = tl.program_id(0), tl.arange(0, TILE_DIM)
    angles = tl.load(positions_ptr + token).to(tl.float32) * tl.load(frequencies_ptr + dims, mask=dims < DIM, other=0.0)
    tl.store(cos_ptr + token * DIM + dims, tl.cos(angles) * SCALE, mask=dims < DIM)
    tl.store(sin_ptr + token * DIM + dims, tl.sin(angles) * SCALE, mask=dims < DIM)


@triton.jit
def _load_halves(ptr: tl.tensor, mask: tl.tensor, DIM: tl.constexpr, TILE_DIM: tl.constexpr) -> tl.tuple:
    """RoPE pairs each element of a head's first half with its counterpart in the second."""
    dims = tl.arange(0, TILE_DIM // 2)[None, :]
    low = tl.load(ptr + dims, mask=mask & (dims < DIM // 2), other=0.0)
    return low, tl.load(ptr + DIM // 2 + dims, mask=mask & (dims < DIM - DIM // 2), other=0.0)


@triton.jit
def _scale(x: tl.tensor, inverse_rms: tl.tensor, weight: tl.tensor) -> tl.tensor:
    normed = (x * inverse_rms).to(weight.dtype).to(tl.float32)
    return (normed * weight.to(tl.float32)).to(weight.dtype).to(tl.float32)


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
        low = _scale(low, inverse_rms, tl.where(is_query, query_low, key_low))
        high = _scale(high, inverse_rms, tl.where(is_query, query_high, key_high))
    if cos_ptr is not None:
        cos_low, cos_high = _load_halves(cos_ptr + token * DIM, is_head, DIM, TILE_DIM)
        sin_low, sin_high = _load_halves(sin_ptr + token * DIM, is_head, DIM, TILE_DIM)
        low, high = low * cos_low + high * sin_low, high * cos_high + low * sin_high

    kv_head = tl.where(is_value, heads - HEADS - KV_HEADS, heads - HEADS)
    row = slot % BLOCK_SIZE + tl.where(is_value, BLOCK_SIZE, 0)
    in_pool = cache_ptr + (slot // BLOCK_SIZE).to(tl.int64) * BLOCK_STRIDE + kv_head * HEAD_STRIDE + row * DIM
    in_query = query_ptr + (token * HEADS + heads) * DIM
    stored = (heads >= HEADS) & (slot >= 0)
    dims = tl.arange(0, TILE_DIM // 2)[None, :]
    low, high = tl.where(is_value, raw_low, low.to(raw_low.dtype)), tl.where(is_value, raw_high, high.to(raw_low.dtype))
    tl.store(in_query + dims, low, mask=is_query & (dims < DIM // 2))
    tl.store(in_query + DIM // 2 + dims, high, mask=is_query & (dims < DIM - DIM // 2))
    tl.store(in_pool + dims, low, mask=stored & (dims < DIM // 2))
    tl.store(in_pool + DIM // 2 + dims, high, mask=stored & (dims < DIM - DIM // 2))
