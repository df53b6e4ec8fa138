"""The scan for sequences of one token, which reads and writes each state once, in float32."""

import triton
import triton.language as tl

from kvrelay.workers.kernels.cuda.card import wait_for_inputs
from kvrelay.workers.kernels.cuda.recurrent.heads import inverse_length, load_gates, state_offsets, unit_inputs
from kvrelay.workers.kernels.cuda.recurrent.metadata import read_record
from kvrelay.workers.kernels.cuda.recurrent.state import READ, WRITE


@triton.jit(do_not_specialize=["first_row"], do_not_specialize_on_alignment=["block_ids_ptr", "decay_ptr", "beta_ptr"])
def decode_scan_kernel(
    inputs_ptr: tl.tensor,
    decay_ptr: tl.tensor,
    beta_ptr: tl.tensor,
    rate_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    skip_ptr: tl.tensor,
    out_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    block_ids_ptr: tl.tensor,
    list_ptr: tl.tensor,
    first_row: tl.tensor,
    SHAPE: tl.constexpr,
    POOL: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A piece of work is some value columns of one head of a sequence."""
    TILES: tl.constexpr = (SHAPE.value_dim + TILE - 1) // TILE
    dims = tl.arange(0, SHAPE.tile_key)
    wait_for_inputs(PDL)
    for work in range(tl.program_id(0), tl.load(list_ptr) * SHAPE.heads * TILES, tl.num_programs(0)):
        token, num_tokens, first_block, context, _ = read_record(list_ptr, work // (SHAPE.heads * TILES))
        head, columns = work // TILES % SHAPE.heads, work % TILES * TILE + tl.arange(0, TILE)
        in_key, in_value = dims < SHAPE.key_dim, columns < SHAPE.value_dim
        out = tl.zeros((TILE,), tl.float32)
        if num_tokens > 0:
            table_ptr, inside = block_ids_ptr + first_block, in_key[:, None] & in_value[None, :]
            source = state_offsets(table_ptr, READ, first_row, head, columns, SHAPE, POOL)
            target = state_offsets(table_ptr, WRITE, first_row, head, columns, SHAPE, POOL)
            state = tl.load(pool_ptr + source, mask=inside & (context > 0), other=0.0)
            query_ptr, key_ptr, value_ptr = unit_inputs(inputs_ptr, token, head, SHAPE)
            query = tl.load(query_ptr + dims, mask=in_key, other=0.0).to(tl.float32)
            key = tl.load(key_ptr + dims, mask=in_key, other=0.0).to(tl.float32)
            value = tl.load(value_ptr + columns, mask=in_value, other=0.0).to(tl.float32)
            gates = decay_ptr, beta_ptr, rate_ptr, bias_ptr
            log_decay, strength = load_gates(gates, token, head, num_tokens > 0, SHAPE)

            state *= tl.exp(log_decay)
            if SHAPE.is_delta:
                query *= inverse_length(query, 0) * SHAPE.key_dim**-0.5
                key *= inverse_length(key, 0)
                value -= tl.sum(state * key[:, None], 0)
            else:
                out = value * tl.load(skip_ptr + head)
            state += key[:, None] * (strength * value)[None, :]
            tl.debug_barrier()
            tl.store(pool_ptr + target, state, mask=inside)
            out += tl.sum(state * query[:, None], 0)
        out_ptrs = out_ptr + (token.to(tl.int64) * SHAPE.heads + head) * SHAPE.value_dim + columns
        tl.store(out_ptrs, out.to(out_ptr.dtype.element_ty), mask=in_value)
