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


@triton.jit(do_not_specialize=["num_rows"])
def gated_norm_kernel(
    x_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    num_rows: tl.tensor,
    eps: tl.constexpr,
    GATE_FIRST: tl.constexpr,
    TOKEN_STRIDE: tl.constexpr,
    PART_STRIDE: tl.constexpr,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A row is one part of one token. The strides are the gate's."""
    rows, columns = (tl.program_id(0) * TILE_ROWS + tl.arange(0, TILE_ROWS))[:, None], tl.arange(0, TILE)[None, :]
    inside, offsets = (rows < num_rows) & (columns < WIDTH), rows.to(tl.int64) * WIDTH + columns
    weight = tl.load(weight_ptr + rows % PARTS * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    wait_for_inputs(PDL)
    x = tl.load(x_ptr + offsets, mask=inside, other=0.0)
    gate_ptrs = gate_ptr + (rows // PARTS).to(tl.int64) * TOKEN_STRIDE + rows % PARTS * PART_STRIDE + columns
    gate = tl.load(gate_ptrs, mask=inside, other=0.0).to(tl.float32)
    wide, active = x.to(tl.float32), gate * tl.sigmoid(gate)
    if GATE_FIRST:
        wide *= active
    wide *= tl.rsqrt(tl.sum(wide * wide, 1) / WIDTH + eps)[:, None]
    if GATE_FIRST:
        wide *= weight
    else:
        wide = (wide.to(x.dtype).to(tl.float32) * weight).to(x.dtype).to(tl.float32) * active
    tl.store(out_ptr + offsets, wide.to(x.dtype), mask=inside)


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
