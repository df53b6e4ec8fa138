"""The scan for prompts, as matmuls on chunks of tokens.

With S the state before a chunk, and a row of Q, K and V for each of its tokens:

    U   = solve @ (V - key_in * (K @ S))        In Mamba, U = V.
    out = query_in * (Q @ S) + scores @ U
    S   = decay * S + K' @ (key_out * U)

`solve` and `scores` are lower triangular, and the other factors scale rows. They hold the gates and the norms, and none
depends on S, so one kernel works them out for all chunks at once. A second then walks along each prompt with a slice of
S in its registers, so no state between two chunks goes to memory. S adds up in float32, and is rounded only as an
operand. Buffers have a row for each token, so their size does not depend on how a step divides into prompts.

Nothing is hoisted out of the loops over the work (`disable_licm`), as it would take the registers that a turn needs.
"""

import triton
import triton.language as tl

from kvrelay.workers.kernels.cuda.card import wait_for_inputs
from kvrelay.workers.kernels.cuda.recurrent.heads import inverse_length, load_gates, state_offsets, unit_inputs
from kvrelay.workers.kernels.cuda.recurrent.metadata import read_record
from kvrelay.workers.kernels.cuda.recurrent.state import READ, WRITE

FACTORS = tl.constexpr(4)  # query_in, key_in, key_out, decay
_LOWEST_LOG = tl.constexpr(-30.0)  # Such a decay leaves nothing. Lower ones would cost the running sum its precision.


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    return tl.dot(a, b.to(a.dtype), total, input_precision="ieee")


@triton.jit
def _invert(lower: tl.tensor, CHUNK: tl.constexpr) -> tl.tensor:
    """(I + lower)^-1, as if its diagonal were 0. Each turn joins pairs of inverted blocks along the diagonal."""
    rows, columns = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    lower = -lower
    inverse = tl.where(rows == columns, 1.0, tl.where((rows ^ 1) == columns, lower, 0.0)).to(lower.dtype)
    level = 1
    while (1 << level) < CHUNK:
        joining = tl.where(((rows >> level) ^ 1) == (columns >> level), lower, 0.0)
        inverse = _dot(inverse, _dot(joining, inverse), inverse.to(tl.float32)).to(lower.dtype)
        level += 1
    return inverse


@triton.jit(do_not_specialize=["all_tokens"], do_not_specialize_on_alignment=["decay_ptr", "beta_ptr"])
def prepare_chunks_kernel(
    inputs_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    rate_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    solve_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    list_ptr: tl.tensor,
    all_tokens: tl.tensor,
    SHAPE: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A piece of work is one head of a chunk. The buffers are [heads, all_tokens, CHUNK or FACTORS]."""
    dtype: tl.constexpr = inputs_ptr.dtype.element_ty
    lanes, dims = tl.arange(0, CHUNK), tl.arange(0, SHAPE.tile_key)[None, :]
    wait_for_inputs(PDL)
    for work in tl.range(tl.program_id(0), tl.load(list_ptr) * SHAPE.heads, tl.num_programs(0), disable_licm=True):
        first_token, num_tokens, _, _, start = read_record(list_ptr, work // SHAPE.heads)
        head, tokens, real = work % SHAPE.heads, first_token + start + lanes, start + lanes < num_tokens
        query_ptrs, key_ptrs, _value_ptrs = unit_inputs(inputs_ptr, tokens[:, None], head, SHAPE)
        inside = real[:, None] & (dims < SHAPE.key_dim)
        queries, keys = tl.load(query_ptrs + dims, inside, 0.0), tl.load(key_ptrs + dims, inside, 0.0)
        log_decays, strengths = load_gates((decay_ptr, beta_ptr, rate_ptr, bias_ptr), tokens, head, real, SHAPE)
        logs = tl.cumsum(tl.maximum(log_decays, _LOWEST_LOG))
        last = tl.sum(tl.where(lanes == CHUNK - 1, logs, 0.0))
        if SHAPE.is_delta:
            query_scales, key_scales = inverse_length(queries, 1) * SHAPE.key_dim**-0.5, inverse_length(keys, 1)
        else:
            query_scales, key_scales = tl.full((CHUNK,), 1.0, tl.float32), strengths

        places = tl.cast(head, tl.int64) * all_tokens + tokens
        factors = query_scales * tl.exp(logs), key_scales * tl.exp(logs), key_scales * tl.exp(last - logs), tl.exp(last)
        for index in tl.static_range(FACTORS):
            tl.store(factors_ptr + places * FACTORS + index, factors[index], mask=real)
        # What is left at a row's token of what a column's token added.
        left = tl.exp(tl.where(lanes[:, None] >= lanes[None, :], logs[:, None] - logs[None, :], float("-inf")))
        left *= key_scales[None, :]
        offsets = places[:, None] * CHUNK + lanes[None, :]
        scores = _dot(queries, tl.trans(keys)) * left * query_scales[:, None]
        tl.store(scores_ptr + offsets, scores.to(dtype), mask=real[:, None])
        if SHAPE.is_delta:
            lower = _dot(keys, tl.trans(keys)) * left * (strengths * key_scales)[:, None]
            # Neither it nor its inverse has an element above 1, so float16's range will do, and it is the more exact.
            inverse = _invert(lower.to(tl.float32 if dtype == tl.float32 else tl.float16), CHUNK)
            tl.store(solve_ptr + offsets, (inverse * strengths[None, :]).to(dtype), mask=real[:, None])


@triton.jit(do_not_specialize=["first_row", "all_tokens"], do_not_specialize_on_alignment=["block_ids_ptr"])
def chunked_scan_kernel(
    inputs_ptr: tl.tensor,
    solve_ptr: tl.tensor,
    scores_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    out_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    block_ids_ptr: tl.tensor,
    list_ptr: tl.tensor,
    first_row: tl.tensor,
    all_tokens: tl.tensor,
    SHAPE: tl.constexpr,
    POOL: tl.constexpr,
    CHUNK: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A piece of work is some value columns of one head of a prompt."""
    TILES: tl.constexpr = (SHAPE.value_dim + TILE - 1) // TILE
    lanes, dims = tl.arange(0, CHUNK), tl.arange(0, SHAPE.tile_key)
    wait_for_inputs(PDL)
    pieces = tl.load(list_ptr) * SHAPE.heads * TILES
    for work in tl.range(tl.program_id(0), pieces, tl.num_programs(0), disable_licm=True):
        first_token, num_tokens, first_block, context, _ = read_record(list_ptr, work // (SHAPE.heads * TILES))
        head, columns = work // TILES % SHAPE.heads, work % TILES * TILE + tl.arange(0, TILE)
        in_key, in_value = dims < SHAPE.key_dim, (columns < SHAPE.value_dim)[None, :]
        source = state_offsets(block_ids_ptr + first_block, READ, first_row, head, columns, SHAPE, POOL)
        state = tl.load(pool_ptr + source, mask=in_key[:, None] & in_value & (context > 0), other=0.0)

        for start in range(0, num_tokens, CHUNK):
            # A tile's address is a scalar that moves and offsets that do not, which takes the fewest registers.
            token, rows, real = (
                (first_token + start).to(tl.int64),
                lanes[:, None],
                (start + lanes < num_tokens)[:, None],
            )
            query_ptr, key_ptr, value_ptr = unit_inputs(inputs_ptr, token, head, SHAPE)
            in_inputs, in_matrix = rows * SHAPE.token_stride, rows * CHUNK + lanes[None, :]
            queries = tl.load(query_ptr + (in_inputs + dims[None, :]), mask=real & in_key[None, :], other=0.0)
            keys = tl.load(key_ptr + (in_inputs + dims[None, :]), mask=real & in_key[None, :], other=0.0)
            updates = tl.load(value_ptr + (in_inputs + columns[None, :]), mask=real & in_value, other=0.0)
            place = tl.cast(head, tl.int64) * all_tokens + token
            factor_ptr = factors_ptr + place * FACTORS

            out = _dot(queries, state) * tl.load(factor_ptr + rows * FACTORS, mask=real, other=0.0)
            if SHAPE.is_delta:
                known = _dot(keys, state) * tl.load(factor_ptr + rows * FACTORS + 1, mask=real, other=0.0)
                updates = _dot(tl.load(solve_ptr + place * CHUNK + in_matrix, mask=real, other=0.0), updates - known)
            else:
                out += updates * tl.load(skip_ptr + head)
            out = _dot(tl.load(scores_ptr + place * CHUNK + in_matrix, mask=real, other=0.0), updates, out)
            in_out = rows * (SHAPE.heads * SHAPE.value_dim) + columns[None, :]
            chunk_out_ptr = out_ptr + (token * SHAPE.heads + head) * SHAPE.value_dim
            tl.store(chunk_out_ptr + in_out, out.to(keys.dtype), mask=real & in_value)
            added = updates * tl.load(factor_ptr + rows * FACTORS + 2, mask=real, other=0.0)
            state = _dot(tl.trans(keys), added, state * tl.load(factor_ptr + 3))

        tl.debug_barrier()
        target = state_offsets(block_ids_ptr + first_block, WRITE, first_row, head, columns, SHAPE, POOL)
        tl.store(pool_ptr + target, state, mask=in_key[:, None] & in_value)
