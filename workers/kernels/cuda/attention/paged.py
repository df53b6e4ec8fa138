"""Paged attention in Triton, over the items that `metadata` lists.

It runs an online softmax in base 2 over tiles of keys. Offsets into the pool are 64-bit, as it outgrows 2**31
elements. `cache_ptr` points at one layer's keys in block 0, and a block's values follow its keys.

A latent is a key of DIM + TAIL elements, whose first DIM are also the value, so it is read once.
"""

import triton
import triton.language as tl

from kvrelay.workers.kernels.cuda.attention.fp8 import from_pool
from kvrelay.workers.kernels.cuda.attention.metadata import ITEM, MERGE
from kvrelay.workers.kernels.cuda.card import wait_for_inputs

_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-1e30)  # Finite, so that a row with no visible key yet gives no NaN.


@triton.jit
def _load_blocks(
    table_ptr: tl.tensor, key_tile: tl.tensor, end: tl.tensor, BLOCK_SIZE: tl.constexpr, TILE_KEYS: tl.constexpr
) -> tl.tensor:
    positions = key_tile * TILE_KEYS + tl.arange(0, TILE_KEYS)
    return tl.load(table_ptr + positions.to(tl.uint32) // BLOCK_SIZE, mask=positions < end, other=0)


@triton.jit
def _first_seen(position: tl.tensor, WINDOW: tl.constexpr, CHUNKED: tl.constexpr) -> tl.tensor:
    return tl.maximum(position - position % WINDOW if CHUNKED else position - WINDOW + 1, 0)


@triton.jit
def _rows(
    first_token: tl.tensor,
    num_tokens: tl.tensor,
    first_row: tl.tensor,
    kv_head: tl.tensor,
    HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> tl.tuple:
    """Each row's token in its sequence, its head, whether it exists, and its place among the batch's heads."""
    rows = first_row + tl.arange(0, TILE_ROWS)
    tokens, heads = rows // GROUP, kv_head * GROUP + rows % GROUP
    return tokens, heads, (tokens < num_tokens)[:, None], ((first_token + tokens).to(tl.int64) * HEADS + heads)[:, None]


@triton.jit
def _load_query(ptrs: tl.tensor, mask: tl.tensor, IS_FP8: tl.constexpr) -> tl.tensor:
    """FP8 widens to float16 in one instruction and to bfloat16 in several, so the query changes its type instead."""
    query = tl.load(ptrs, mask=mask, other=0.0)
    if IS_FP8 and query.dtype == tl.bfloat16:
        query = tl.clamp(query.to(tl.float32), -65504.0, 65504.0).to(tl.float16)
    return query


@triton.jit(do_not_specialize_on_alignment=["block_ids_ptr", "last_seen_ptr"])
def attend_kernel(
    query_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    block_ids_ptr: tl.tensor,
    last_seen_ptr: tl.tensor,
    items_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_DIM: tl.constexpr,
    IS_LATENT: tl.constexpr,
    TAIL: tl.constexpr,
    TILE_TAIL: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    HAS_FP8: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A piece of work is an item and a KV head. The two scales are None unless the pool is FP8.

    `last_seen_ptr` is None unless queries see their whole image. It never falls from one token to the next.
    """
    GROUP: tl.constexpr = HEADS // KV_HEADS
    TO_LOG2: tl.constexpr = (SOFTCAP if SOFTCAP > 0 else SCALE) * _LOG2_E
    IS_WIDE: tl.constexpr = TILE_DIM > 128  # No registers are left to keep offsets in, so they are worked out anew.
    dims, tail = tl.arange(0, TILE_DIM)[None, :], tl.arange(0, TILE_TAIL)[None, :]
    wait_for_inputs(PDL)
    for work in tl.range(tl.program_id(0), tl.load(items_ptr) * KV_HEADS, tl.num_programs(0), disable_licm=IS_WIDE):
        item_ptr, kv_head = items_ptr + (1 + work // KV_HEADS) * ITEM, work % KV_HEADS
        first_token, num_tokens, seq_len = tl.load(item_ptr), tl.load(item_ptr + 1), tl.load(item_ptr + 2)
        table_ptr, first_row = block_ids_ptr + tl.load(item_ptr + 3), tl.load(item_ptr + 4) * TILE_ROWS
        part, parts, first_partial = tl.load(item_ptr + 5), tl.load(item_ptr + 6), tl.load(item_ptr + 7)

        context = seq_len - num_tokens
        first_position = context + first_row // GROUP
        end = tl.minimum(context + (first_row + TILE_ROWS - 1) // GROUP + 1, seq_len)
        if last_seen_ptr is not None:
            end = tl.minimum(tl.load(last_seen_ptr + first_token + (end - 1 - context)) + 1, seq_len)
        lowest = _first_seen(first_position, WINDOW, CHUNKED) if WINDOW > 0 else 0
        lowest_tile = lowest // TILE_KEYS
        key_tiles = tl.cdiv(end, TILE_KEYS) - lowest_tile
        first_tile = lowest_tile + key_tiles * part // parts
        end_tile = lowest_tile + key_tiles * (part + 1) // parts
        next_blocks = _load_blocks(table_ptr, first_tile, end, BLOCK_SIZE, TILE_KEYS)

        tokens, heads, is_real, places = _rows(first_token, num_tokens, first_row, kv_head, HEADS, GROUP, TILE_ROWS)
        inside, query_ptrs = is_real & (dims < DIM), query_ptr + places * (DIM + TAIL)
        query = _load_query(query_ptrs + dims, inside, key_scale is not None)
        if TAIL > 0:
            minus_tail = -_load_query(query_ptrs + DIM + tail, is_real & (tail < TAIL), key_scale is not None)

        out = tl.zeros((TILE_ROWS, TILE_DIM), tl.float32)  # The sum of weighted values.
        top = tl.full((TILE_ROWS,), _LOWEST, tl.float32)  # The largest score.
        total = tl.zeros((TILE_ROWS,), tl.float32)  # The sum of weights.
        if sinks_ptr is not None:
            top = tl.where(part == 0, tl.load(sinks_ptr + heads).to(tl.float32) * _LOG2_E, top)
            total = tl.where(part == 0, 1.0, total)
        head_ptr = cache_ptr + kv_head * HEAD_STRIDE
        for key_tile in range(first_tile, end_tile):
            # The table is read a turn ahead. Read in the same turn, it would take half of the pipeline's stages.
            blocks, next_blocks = next_blocks, _load_blocks(table_ptr, key_tile + 1, end, BLOCK_SIZE, TILE_KEYS)
            positions = key_tile * TILE_KEYS + tl.arange(0, TILE_KEYS)
            in_block = (positions.to(tl.uint32) % BLOCK_SIZE).to(tl.int32) * (DIM + TAIL)
            key_ptrs = head_ptr + (blocks.to(tl.int64) * BLOCK_STRIDE + in_block)[:, None]
            present = (positions < end)[:, None]
            if WINDOW > 0:  # Earlier blocks were given back, and a weight of zero would not cancel a NaN.
                present &= (positions >= lowest)[:, None]
            keys = from_pool(tl.load(key_ptrs + dims, mask=present & (dims < DIM), other=0), query.dtype, HAS_FP8)
            scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
            if TAIL > 0:
                key_tail = tl.load(key_ptrs + DIM + tail, mask=present & (tail < TAIL), other=0)
                key_tail = from_pool(key_tail, query.dtype, HAS_FP8)
                # Triton would fold a sum into one chain of matmuls, and then compute the first in two layouts.
                scores -= tl.dot(minus_tail, tl.trans(key_tail), input_precision="ieee")
            if key_scale is not None:
                scores *= key_scale
            if SOFTCAP > 0:
                scores = 2 * tl.sigmoid(scores * (2 * SCALE / SOFTCAP)) - 1  # tanh
            at_an_edge = (key_tile + 1) * TILE_KEYS > first_position + 1
            if WINDOW > 0:
                at_an_edge |= key_tile * TILE_KEYS < _first_seen(end - 1, WINDOW, CHUNKED)
            if at_an_edge:
                if last_seen_ptr is None:
                    last_seen = context + tokens
                else:
                    last_seen = tl.load(last_seen_ptr + first_token + tl.minimum(tokens, num_tokens - 1))
                visible = last_seen[:, None] >= positions[None, :]
                if WINDOW > 0:
                    visible &= _first_seen(context + tokens, WINDOW, CHUNKED)[:, None] <= positions[None, :]
                scores = tl.where(visible, scores, float("-inf"))
            new_top = tl.maximum(top, tl.max(scores, 1) * TO_LOG2)
            weights = tl.exp2(scores * TO_LOG2 - new_top[:, None])
            decay = tl.exp2(top - new_top)
            total = total * decay + tl.sum(weights, 1)
            top = new_top
            if not IS_LATENT:
                values = tl.load(key_ptrs + dims + BLOCK_SIZE * DIM, mask=present & (dims < DIM), other=0)
            elif key_scale is None:
                values = keys
            else:  # Triton does not pipeline FP8 that two matmuls share. This second load comes from the L2 cache.
                values = tl.load(key_ptrs + dims, mask=present & (dims < DIM), other=0, cache_modifier=".cg")
            values = from_pool(values, query.dtype, HAS_FP8)
            out = tl.dot(weights.to(values.dtype), values, out * decay[:, None], input_precision="ieee")

        total = tl.where(total == 0, 1.0, total)  # A part with no visible key, or a padding row.
        out *= ((1 if value_scale is None else value_scale) / total)[:, None]
        if IS_WIDE:
            first_row = tl.load(item_ptr + 4, volatile=True) * TILE_ROWS
            tokens, heads, is_real, places = _rows(first_token, num_tokens, first_row, kv_head, HEADS, GROUP, TILE_ROWS)
            inside = is_real & (dims < DIM)
        if parts == 1:
            tl.store(out_ptr + places * DIM + dims, out.to(out_ptr.dtype.element_ty), mask=inside)
        else:
            partials = (first_partial + tokens * parts + part) * HEADS + heads
            tl.store(partials_ptr + partials[:, None] * DIM + dims, out, mask=inside)
            tl.store(log_totals_ptr + partials, top + tl.log2(total), mask=tokens < num_tokens)


@triton.jit
def merge_kernel(
    merges_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    out_ptr: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_DIM: tl.constexpr,
    TILE_PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A piece of work is a listed token's head: its parts, in order, weighted by their shares of the softmax."""
    dims = tl.arange(0, TILE_DIM)
    wait_for_inputs(PDL)
    for work in range(tl.program_id(0), tl.load(merges_ptr) * HEADS, tl.num_programs(0)):
        record_ptr, head = merges_ptr + (1 + work // HEADS) * MERGE, work % HEADS
        token, first_partial, parts = tl.load(record_ptr), tl.load(record_ptr + 1), tl.load(record_ptr + 2)
        out = tl.zeros((TILE_DIM,), tl.float32)
        top, total = tl.full((), _LOWEST, tl.float32), tl.zeros((), tl.float32)
        for first in range(0, parts, TILE_PARTS):
            part = first + tl.arange(0, TILE_PARTS)
            rows = (first_partial + part) * HEADS + head
            log_totals = tl.load(log_totals_ptr + rows, mask=part < parts, other=float("-inf"))
            inside = (part < parts)[:, None] & (dims < DIM)[None, :]
            partials = tl.load(partials_ptr + rows[:, None] * DIM + dims[None, :], mask=inside, other=0.0)
            new_top = tl.maximum(top, tl.max(log_totals))
            weights, decay = tl.exp2(log_totals - new_top), tl.exp2(top - new_top)
            out = out * decay + tl.sum(partials * weights[:, None], 0)
            top, total = new_top, total * decay + tl.sum(weights)
        out /= tl.where(total == 0, 1.0, total)
        offsets = (token.to(tl.int64) * HEADS + head) * DIM + dims
        tl.store(out_ptr + offsets, out.to(out_ptr.dtype.element_ty), mask=dims < DIM)
