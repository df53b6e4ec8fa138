"""Paged attention in Triton: variable-length prefill, and split-KV decode.

Both run an online softmax in base 2 over tiles of keys. A running state is (sum of weighted values,
largest score, sum of weights). Offsets into the pool are 64-bit, as it outgrows 2**31 elements.
`cache_ptr` points at one layer's keys in block 0, and a block's values follow its keys.
"""

import triton
import triton.language as tl

_LOG2_E = tl.constexpr(1.4426950408889634)
_LOWEST = tl.constexpr(-1e30)  # Finite, so that a row with no visible key yet gives no NaN.


@triton.jit
def _attend_range(
    out: tl.tensor,
    top: tl.tensor,
    total: tl.tensor,
    query: tl.tensor,
    query_positions: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    head_ptr: tl.tensor,
    table_ptr: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    TILE_DIM: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    MASKED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Folds keys `start` to `end` into the state. Unless MASKED, they are whole tiles that every row sees."""
    dims = tl.arange(0, TILE_DIM)[None, :]
    for tile_start in range(start, end, TILE_KEYS):
        positions = tile_start + tl.arange(0, TILE_KEYS)
        present = positions < end
        blocks = tl.load(table_ptr + positions // BLOCK_SIZE, mask=present, other=0).to(tl.int64)
        key_ptrs = head_ptr + (blocks * BLOCK_STRIDE + positions % BLOCK_SIZE * DIM)[:, None] + dims
        inside = present[:, None] & (dims < DIM)
        keys = tl.load(key_ptrs, mask=inside, other=0.0)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee")
        if SOFTCAP > 0:
            scores = (2 * tl.sigmoid(scores * (2 * SCALE / SOFTCAP)) - 1) * (SOFTCAP * _LOG2_E)  # tanh
        else:
            scores *= SCALE * _LOG2_E
        if MASKED:
            distance = query_positions[:, None] - positions[None, :]
            visible = present[None, :] & (distance >= 0)
            if WINDOW > 0:
                visible = visible & (distance < WINDOW)
            scores = tl.where(visible, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        decay = tl.exp2(top - new_top)
        values = tl.load(key_ptrs + BLOCK_SIZE * DIM, mask=inside, other=0.0)
        out = tl.dot(weights.to(values.dtype), values, out * decay[:, None], input_precision="ieee")
        total = total * decay + tl.sum(weights, 1)
        top = new_top
    return out, top, total


@triton.jit(do_not_specialize=["first_sequence"])
def prefill_kernel(
    query_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    block_starts_ptr: tl.tensor,
    block_ids_ptr: tl.tensor,
    row_starts_ptr: tl.tensor,
    first_sequence: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_DIM: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    """One program for a head, a tile of queries and a sequence. The tiles with the most keys start first."""
    head = tl.program_id(0)
    first = (tl.num_programs(1) - 1 - tl.program_id(1)) * TILE_ROWS
    sequence = first_sequence + tl.program_id(2)
    first_row = tl.load(row_starts_ptr + sequence)
    num_rows = tl.load(row_starts_ptr + sequence + 1) - first_row
    if first >= num_rows:
        return
    seq_len = tl.load(seq_lens_ptr + sequence)
    rows = first + tl.arange(0, TILE_ROWS)
    dims = tl.arange(0, TILE_DIM)[None, :]
    offsets = ((first_row + rows).to(tl.int64) * HEADS + head)[:, None] * DIM + dims
    inside = (rows < num_rows)[:, None] & (dims < DIM)
    query = tl.load(query_ptr + offsets, mask=inside, other=0.0)

    out = tl.zeros((TILE_ROWS, TILE_DIM), tl.float32)
    top = tl.full((TILE_ROWS,), _LOWEST, tl.float32)
    total = tl.zeros((TILE_ROWS,), tl.float32)
    if sinks_ptr is not None:
        top = tl.maximum(top, tl.load(sinks_ptr + head).to(tl.float32) * _LOG2_E)
        total += 1
    head_ptr = cache_ptr + head // (HEADS // KV_HEADS) * HEAD_STRIDE
    table_ptr = block_ids_ptr + tl.load(block_starts_ptr + sequence)
    context = seq_len - num_rows
    if WINDOW > 0:
        start = tl.maximum(context + first - WINDOW + 1, 0)
    else:
        start = (context + first) // TILE_KEYS * TILE_KEYS
        out, top, total = _attend_range(
            out, top, total, query, context + rows, 0, start, head_ptr, table_ptr,
            SCALE, WINDOW, SOFTCAP, BLOCK_STRIDE, BLOCK_SIZE, DIM, TILE_DIM, TILE_KEYS, False,
        )  # fmt: skip
    end = tl.minimum(context + first + TILE_ROWS, seq_len)
    out, top, total = _attend_range(
        out, top, total, query, context + rows, start, end, head_ptr, table_ptr,
        SCALE, WINDOW, SOFTCAP, BLOCK_STRIDE, BLOCK_SIZE, DIM, TILE_DIM, TILE_KEYS, True,
    )  # fmt: skip
    out /= tl.where(total == 0, 1.0, total)[:, None]
    tl.store(out_ptr + offsets, out.to(query.dtype), mask=inside)


@triton.jit
def decode_kernel(
    query_ptr: tl.tensor,
    out_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    seq_lens_ptr: tl.tensor,
    block_starts_ptr: tl.tensor,
    block_ids_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    SCALE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    TILE_DIM: tl.constexpr,
    TILE_KEYS: tl.constexpr,
    TILE_ROWS: tl.constexpr,
) -> None:
    """One program for a sequence, a KV head and a split of its keys. Its rows are that head's query heads.

    `out_ptr` is [sequences, heads, splits, dim]. With several splits, `merge_kernel` joins them.
    """
    sequence, kv_head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    num_splits = tl.num_programs(2)
    seq_len = tl.load(seq_lens_ptr + sequence)
    first_key = tl.maximum(seq_len - WINDOW, 0) if WINDOW > 0 else 0
    share = tl.cdiv(seq_len - first_key, num_splits * TILE_KEYS) * TILE_KEYS
    start = first_key + split * share

    in_group = tl.arange(0, TILE_ROWS) < HEADS // KV_HEADS
    heads = kv_head * (HEADS // KV_HEADS) + tl.arange(0, TILE_ROWS)
    rows = sequence.to(tl.int64) * HEADS + heads
    dims = tl.arange(0, TILE_DIM)[None, :]
    inside = in_group[:, None] & (dims < DIM)
    query = tl.load(query_ptr + rows[:, None] * DIM + dims, mask=inside, other=0.0)

    out = tl.zeros((TILE_ROWS, TILE_DIM), tl.float32)
    top = tl.full((TILE_ROWS,), _LOWEST, tl.float32)
    total = tl.zeros((TILE_ROWS,), tl.float32)
    if sinks_ptr is not None:
        sinks = tl.load(sinks_ptr + heads, mask=in_group, other=0.0).to(tl.float32) * _LOG2_E
        top = tl.where(split == 0, sinks, top)
        total = tl.where(split == 0, 1.0, total)
    out, top, total = _attend_range(
        out, top, total, query, tl.zeros((TILE_ROWS,), tl.int32) + (seq_len - 1),
        start, tl.minimum(start + share, seq_len),
        cache_ptr + kv_head * HEAD_STRIDE, block_ids_ptr + tl.load(block_starts_ptr + sequence),
        SCALE, 0, SOFTCAP, BLOCK_STRIDE, BLOCK_SIZE, DIM, TILE_DIM, TILE_KEYS, True,
    )  # fmt: skip
    total = tl.where(total == 0, 1.0, total)  # A split with no keys, or a padding row.
    parts = rows * num_splits + split
    out /= total[:, None]
    tl.store(out_ptr + parts[:, None] * DIM + dims, out.to(out_ptr.dtype.element_ty), mask=inside)
    if log_totals_ptr is not None:
        tl.store(log_totals_ptr + parts, top + tl.log2(total), mask=in_group)


@triton.jit(do_not_specialize=["num_splits"])
def merge_kernel(
    parts_ptr: tl.tensor,
    log_totals_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_splits: tl.tensor,
    DIM: tl.constexpr,
    TILE_DIM: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """One program for a sequence's head: the splits' results, weighted by their shares of the softmax."""
    row = tl.program_id(0).to(tl.int64)
    splits = tl.arange(0, MAX_SPLITS)
    dims = tl.arange(0, TILE_DIM)
    used = splits < num_splits
    log_totals = tl.load(log_totals_ptr + row * num_splits + splits, mask=used, other=float("-inf"))
    weights = tl.exp2(log_totals - tl.max(log_totals))
    offsets = (row * num_splits + splits)[:, None] * DIM + dims[None, :]
    parts = tl.load(parts_ptr + offsets, mask=used[:, None] & (dims < DIM)[None, :], other=0.0)
    out = tl.sum(parts * weights[:, None], 0) / tl.sum(weights)
    tl.store(out_ptr + row * DIM + dims, out.to(out_ptr.dtype.element_ty), mask=dims < DIM)
