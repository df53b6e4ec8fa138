"""Triton kernels for the steps between the matrix products. Each rounds where the reference does."""

import triton
import triton.language as tl


@triton.jit
def add_norm_kernel(
    x_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """One program a row. The sum replaces the residual."""
    columns = tl.arange(0, TILE)
    inside = columns < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + columns
    total = tl.load(x_ptr + offsets, mask=inside, other=0.0)
    if residual_ptr is not None:
        residual = tl.load(residual_ptr + offsets, mask=inside, other=0.0)
        total = (total.to(tl.float32) + residual.to(tl.float32)).to(total.dtype)
        tl.store(residual_ptr + offsets, total, mask=inside)
    wide = total.to(tl.float32)
    normed = (wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps)).to(total.dtype)
    weight = tl.load(weight_ptr + columns, mask=inside, other=0.0)
    tl.store(out_ptr + offsets, (normed.to(tl.float32) * weight.to(tl.float32)).to(total.dtype), mask=inside)


@triton.jit
def silu_mul_kernel(gate_up_ptr: tl.tensor, out_ptr: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    gate = tl.load(gate_up_ptr + row * 2 * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up_ptr + row * 2 * WIDTH + WIDTH + columns, mask=inside, other=0.0)
    active = (gate * tl.sigmoid(gate)).to(up.dtype)
    tl.store(out_ptr + row * WIDTH + columns, (active.to(tl.float32) * up.to(tl.float32)).to(up.dtype), mask=inside)


@triton.jit
def _norm_heads(
    x: tl.tensor,
    inverse_rms: tl.tensor,
    is_query: tl.tensor,
    query_norm_ptr: tl.tensor,
    key_norm_ptr: tl.tensor,
    dims: tl.tensor,
    in_dim: tl.tensor,
) -> tl.tensor:
    query_weight = tl.load(query_norm_ptr + dims, mask=in_dim, other=0.0)
    key_weight = tl.load(key_norm_ptr + dims, mask=in_dim, other=0.0)
    weight = tl.where(is_query, query_weight, key_weight)
    normed = (x * inverse_rms).to(weight.dtype).to(tl.float32)
    return (normed * weight.to(tl.float32)).to(weight.dtype).to(tl.float32)


@triton.jit
def rope_store_kernel(
    qkv_ptr: tl.tensor,
    query_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    slots_ptr: tl.tensor,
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
) -> None:
    """One program for a token and a tile of its heads, be they queries, keys or values."""
    token = tl.program_id(0).to(tl.int64)
    heads = (tl.program_id(1) * TILE_HEADS + tl.arange(0, TILE_HEADS))[:, None]
    dims = tl.arange(0, TILE_DIM)[None, :]
    partners = tl.where(dims < DIM // 2, dims + DIM // 2, dims - DIM // 2)
    in_dim = dims < DIM
    inside = (heads < HEADS + 2 * KV_HEADS) & in_dim
    is_query = heads < HEADS
    is_value = heads >= HEADS + KV_HEADS

    rows = qkv_ptr + (token * (HEADS + 2 * KV_HEADS) + heads) * DIM
    raw = tl.load(rows + dims, mask=inside, other=0.0)
    x = raw.to(tl.float32)
    partner = tl.load(rows + partners, mask=inside, other=0.0).to(tl.float32)
    if query_norm_ptr is not None:
        inverse_rms = tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]
        x = _norm_heads(x, inverse_rms, is_query, query_norm_ptr, key_norm_ptr, dims, in_dim)
        partner = _norm_heads(partner, inverse_rms, is_query, query_norm_ptr, key_norm_ptr, partners, in_dim)
    if cos_ptr is not None:
        cos = tl.load(cos_ptr + token * DIM + dims, mask=in_dim, other=0.0)
        sin = tl.load(sin_ptr + token * DIM + dims, mask=in_dim, other=0.0)
        x = x * cos + partner * sin
    out = tl.where(is_value, raw, x.to(raw.dtype))

    tl.store(query_ptr + (token * HEADS + heads) * DIM + dims, out, mask=inside & is_query)
    slot = tl.load(slots_ptr + token).to(tl.int64)
    kv_head = tl.where(is_value, heads - HEADS - KV_HEADS, heads - HEADS)
    row = slot % BLOCK_SIZE + tl.where(is_value, BLOCK_SIZE, 0)
    offsets = slot // BLOCK_SIZE * BLOCK_STRIDE + kv_head * HEAD_STRIDE + row * DIM + dims
    tl.store(cache_ptr + offsets, out, mask=inside & (heads >= HEADS) & (slot >= 0))
