"""An MLP's activation in Triton."""

import triton
import triton.language as tl

from kvrelay.workers.kernels.cuda.card import wait_for_inputs


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, ACTIVATION: tl.constexpr, narrow: tl.constexpr) -> tl.tensor:
    """An `Activation`, rounded to `narrow` before and after, as the reference is. With no gate, `gate` is not read.

    Its comparisons keep a NaN, which `tl.minimum` would drop.
    """
    gate, up = gate.to(narrow).to(tl.float32), up.to(narrow).to(tl.float32)
    if ACTIVATION.kind == "silu":
        active = gate * tl.sigmoid(gate)
    elif ACTIVATION.kind == "gelu":  # (1 + tanh(y)) / 2 is sigmoid(2 y).
        active = gate * tl.sigmoid(1.5957691216057308 * (gate + 0.044715 * gate * gate * gate))
    elif ACTIVATION.kind == "clamped":
        LIMIT: tl.constexpr = ACTIVATION.limit
        gate = tl.where(gate > LIMIT, LIMIT, gate)
        up = tl.where(up > LIMIT, LIMIT, tl.where(up < -LIMIT, -LIMIT, up)) + 1
        active = gate * tl.sigmoid(gate * ACTIVATION.alpha)
    else:
        tl.static_assert(ACTIVATION.kind == "relu2")
        up = tl.where(up < 0, 0.0, up)
        active = up
    return (active.to(narrow).to(tl.float32) * up).to(narrow)


@triton.jit
def activation_kernel(
    gate_up_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    TILES: tl.constexpr = (WIDTH + TILE - 1) // TILE
    UP: tl.constexpr = WIDTH if ACTIVATION.is_gated else 0
    row = (tl.program_id(0) // TILES).to(tl.int64)
    columns = tl.program_id(0) % TILES * TILE + tl.arange(0, TILE)
    inside = columns < WIDTH
    wait_for_inputs(PDL)
    gate = tl.load(gate_up_ptr + row * (UP + WIDTH) + columns, mask=inside, other=0.0)
    up = tl.load(gate_up_ptr + row * (UP + WIDTH) + UP + columns, mask=inside, other=0.0)
    tl.store(out_ptr + row * WIDTH + columns, activate(gate, up, ACTIVATION, up.dtype), mask=inside)
