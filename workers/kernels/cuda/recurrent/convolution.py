"""The causal convolution before a scan. Its state is its last inputs, oldest first."""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.workers.kernels.cuda.card import Card, wait_for_inputs
from kvrelay.workers.kernels.cuda.recurrent.metadata import read_record, recurrent_metadata
from kvrelay.workers.kernels.cuda.recurrent.state import READ, WRITE, Paging, row_offsets
from kvrelay.workers.tensors.batch import Batch

_DECODE_CHANNELS, _CHUNK_CHANNELS = 256, 64


def convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None, pool: Tensor, row: int, batch: Batch, card: Card
) -> Tensor:
    assert x.stride(2) == 1 and weight.is_contiguous() and (bias is None or bias.is_contiguous())
    units, channels, taps = weight.shape
    metadata, out = recurrent_metadata(batch, x.itemsize, card), x.new_empty(x.shape)
    assert taps - 1 <= metadata.chunk, "only a sequence's first chunk may need its state"
    for work, tokens, tile in (
        (metadata.decodes, 1, _DECODE_CHANNELS),
        (metadata.chunks, metadata.chunk, _CHUNK_CHANNELS),
    ):
        if work.most:
            convolve_kernel[work.grid(units * triton.cdiv(channels, tile))](
                x, weight, bias, out, pool, batch.block_ids, work.records, row, Paging.of(pool), *x.stride()[:2],
                units, channels, taps, tokens, tile, num_stages=1, **card.overlap,
            )  # fmt: skip
    return out


@triton.jit
def _input_offsets(
    table_ptr: tl.tensor, side: tl.constexpr, place: tl.tuple, elements: tl.tensor, mask: tl.tensor, POOL: tl.constexpr
) -> tl.tensor:
    """Of elements of the flattened state."""
    unit, first_row = place
    return row_offsets(table_ptr, side, unit, first_row + elements // POOL.width, mask, POOL) + elements % POOL.width


@triton.jit(do_not_specialize=["first_row"], do_not_specialize_on_alignment=["block_ids_ptr"])
def convolve_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    pool_ptr: tl.tensor,
    block_ids_ptr: tl.tensor,
    list_ptr: tl.tensor,
    first_row: tl.tensor,
    POOL: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    UNIT_STRIDE: tl.constexpr,
    UNITS: tl.constexpr,
    CHANNELS: tl.constexpr,
    TAPS: tl.constexpr,
    TILE_TOKENS: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A piece of work is some channels of a chunk. A sequence's first chunk reads the state, so it also writes it."""
    TILES: tl.constexpr = (CHANNELS + TILE - 1) // TILE
    KEPT: tl.constexpr = TAPS - 1
    wait_for_inputs(PDL)
    for work in range(tl.program_id(0), tl.load(list_ptr) * UNITS * TILES, tl.num_programs(0)):
        first_token, num_tokens, first_block, context, start = read_record(list_ptr, work // (UNITS * TILES))
        unit, channels = work // TILES % UNITS, (work % TILES * TILE + tl.arange(0, TILE))[None, :]
        inside, tokens = channels < CHANNELS, (start + tl.arange(0, TILE_TOKENS))[:, None]
        x_ptrs = x_ptr + first_token.to(tl.int64) * TOKEN_STRIDE + unit * UNIT_STRIDE + channels
        weight_ptrs = weight_ptr + (unit * CHANNELS + channels) * TAPS
        wanted = inside & (tokens < num_tokens)

        total = tl.zeros((TILE_TOKENS, TILE), tl.float32)
        if bias_ptr is not None:
            total += tl.load(bias_ptr + unit * CHANNELS + channels, mask=inside, other=0.0).to(tl.float32)
        for back in tl.static_range(TAPS if TILE_TOKENS > 1 else 1):
            x = tl.load(x_ptrs + (tokens - back).to(tl.int64) * TOKEN_STRIDE, mask=wanted & (tokens >= back), other=0.0)
            total += x.to(tl.float32) * tl.load(weight_ptrs + KEPT - back, mask=inside, other=0.0).to(tl.float32)

        if (start == 0) & (num_tokens > 0):
            table_ptr, place, has_state = block_ids_ptr + first_block, (unit, first_row), inside & (context > 0)
            state: tl.tuple = ()
            for entry in tl.static_range(KEPT):
                offsets = _input_offsets(table_ptr, READ, place, entry * CHANNELS + channels, has_state, POOL)
                state += (tl.load(pool_ptr + offsets, mask=has_state, other=0.0),)
                for token in tl.static_range(min(entry + 1, TILE_TOKENS)):
                    weight = tl.load(weight_ptrs + entry - token, mask=inside, other=0.0).to(tl.float32)
                    total += tl.where(tokens == token, state[entry] * weight, 0.0)
            tl.debug_barrier()
            for entry in tl.static_range(KEPT):
                source = num_tokens - KEPT + entry
                kept = tl.load(x_ptrs + source.to(tl.int64) * TOKEN_STRIDE, mask=inside & (source >= 0), other=0.0)
                kept = kept.to(tl.float32)
                for later in tl.static_range(entry + 1, KEPT):
                    kept = tl.where(source + KEPT == later, state[later], kept)
                offsets = _input_offsets(table_ptr, WRITE, place, entry * CHANNELS + channels, inside, POOL)
                tl.store(pool_ptr + offsets, kept, mask=inside)

        out = tl.where(wanted, total * tl.sigmoid(total), 0.0).to(out_ptr.dtype.element_ty)
        out_ptrs = out_ptr + ((first_token + tokens).to(tl.int64) * UNITS + unit) * CHANNELS + channels
        tl.store(out_ptrs, out, mask=inside & (tokens < tl.maximum(num_tokens, 1)))
