"""An MLP's activation in Triton. It rounds where the reference does."""

import triton
import triton.language as tl

from kvrelay.workers.kernels.cuda.card import wait_for_inputs


@triton.jit
def silu_mul_kernel(
    gate_up_ptr: tl.tensor, out_ptr: tl.tensor, WIDTH: tl.constexpr, TILE: tl.constexpr, PDL: tl.constexpr
) -> None:
    TILES: tl.constexpr = (WIDTH + TILE - 1) // TILE
    row = (tl.program_id(0) // TILES).to(tl.int64)
    columns = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    wait_for_inputs(PDL)
    gate = tl.load(gate_up_ptr + row * 2 * WIDTH + columns, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(gate_up_ptr + row * 2 * WIDTH + WIDTH + columns, mask=inside, other=0.0)
    active = (gate * tl.sigmoid(gate)).to(up.dtype)
    tl.store(out_ptr + row * WIDTH + columns, (active.to(tl.float32) * up.to(tl.float32)).to(up.dtype), mask=inside)
