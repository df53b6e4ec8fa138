"""An MoE of plain weights for a step of one token, as two launches of matrix-vector multiplies (GEMV).

Such a step only streams weights. Narrow programs spread them over every multiprocessor, the pairs need no grouping,
and the second launch also adds up a token's experts.
"""

import triton
import triton.language as tl
from torch import Tensor

from kvrelay.workers.kernels.cuda.card import Card, wait_for_inputs
from kvrelay.workers.kernels.cuda.products.activation import activate
from kvrelay.workers.kernels.specs import Experts

# The weight rows that a program takes, the values that it reads for each in one turn, and its warps. Not yet timed.
_UP = 2, 1024, 4
_DOWN = 2, 2048, 4


def mix_experts(x: Tensor, experts: Experts, chosen: Tensor, shares: Tensor, card: Card) -> Tensor:
    (_, hidden, inner), (rows, per_token) = experts.down.shape, chosen.shape
    active, out = x.new_empty(rows * per_token, inner), x.new_empty(rows, hidden)
    columns, depth, warps = _UP
    expert_up_kernel[rows * per_token, triton.cdiv(inner, columns)](
        x, experts.gate_up, experts.gate_up_bias, chosen, active, experts.activation, per_token, hidden, inner, columns,
        depth, num_warps=warps, **card.overlap,
    )  # fmt: skip
    columns, depth, warps = _DOWN
    places = triton.next_power_of_2(per_token)
    expert_down_kernel[rows, triton.cdiv(hidden, columns)](
        active, experts.down, experts.down_bias, chosen, shares, out, per_token, inner, hidden, places, columns,
        depth // places, num_warps=warps, **card.overlap,
    )  # fmt: skip
    return out


@triton.jit
def expert_up_kernel(
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    out_ptr: tl.tensor,
    ACTIVATION: tl.constexpr,
    PER_TOKEN: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for a pair and a few of its activations."""
    wait_for_inputs(PDL)
    pair = tl.program_id(0)
    columns = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    UP: tl.constexpr = WIDTH if ACTIVATION.is_gated else 0
    gate_rows = tl.load(chosen_ptr + pair) * (UP + WIDTH) + tl.minimum(columns, WIDTH - 1)
    gate_ptrs = weight_ptr + gate_rows[:, None] * DEPTH
    gate = tl.zeros((TILE_COLUMNS, TILE_DEPTH), tl.float32)
    up = tl.zeros((TILE_COLUMNS, TILE_DEPTH), tl.float32)
    for start in range(0, DEPTH, TILE_DEPTH):
        depths = start + tl.arange(0, TILE_DEPTH)[None, :]
        x = tl.load(x_ptr + pair // PER_TOKEN * DEPTH + depths, mask=depths < DEPTH, other=0.0).to(tl.float32)
        gate += x * tl.load(gate_ptrs + depths, mask=depths < DEPTH, other=0.0).to(tl.float32)
        up += x * tl.load(gate_ptrs + UP * DEPTH + depths, mask=depths < DEPTH, other=0.0).to(tl.float32)
    gate_sums, up_sums = tl.sum(gate, 1), tl.sum(up, 1)
    if bias_ptr is not None:
        gate_sums += tl.load(bias_ptr + gate_rows).to(tl.float32)
        up_sums += tl.load(bias_ptr + gate_rows + UP).to(tl.float32)
    out = activate(gate_sums, up_sums, ACTIVATION, out_ptr.dtype.element_ty)
    tl.store(out_ptr + pair * WIDTH + columns, out, mask=columns < WIDTH)


@triton.jit
def expert_down_kernel(
    active_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    chosen_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    out_ptr: tl.tensor,
    PER_TOKEN: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    TILE_PAIRS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
    TILE_DEPTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One program for a token and a few of its outputs, through all of its experts at once."""
    wait_for_inputs(PDL)
    row, places = tl.program_id(0), tl.arange(0, TILE_PAIRS)
    pairs, real = row * PER_TOKEN + places, places < PER_TOKEN
    columns = tl.program_id(1) * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)
    experts = tl.load(chosen_ptr + pairs, mask=real, other=0)
    weight_rows = experts[None, :] * WIDTH + tl.minimum(columns, WIDTH - 1)[:, None]
    weight_ptrs = weight_ptr + weight_rows[:, :, None] * DEPTH
    total = tl.zeros((TILE_COLUMNS, TILE_PAIRS, TILE_DEPTH), tl.float32)
    for start in range(0, DEPTH, TILE_DEPTH):
        depths = start + tl.arange(0, TILE_DEPTH)[None, None, :]
        inside = real[None, :, None] & (depths < DEPTH)
        active = tl.load(active_ptr + pairs[None, :, None] * DEPTH + depths, mask=inside, other=0.0)
        total += active.to(tl.float32) * tl.load(weight_ptrs + depths, mask=inside, other=0.0).to(tl.float32)
    narrow = out_ptr.dtype.element_ty
    shares = tl.load(shares_ptr + pairs, mask=real, other=0.0)
    sums = tl.sum(total, 2)
    if bias_ptr is not None:
        sums += tl.load(bias_ptr + weight_rows, mask=real[None, :], other=0.0).to(tl.float32)
    results = (sums.to(narrow).to(tl.float32) * shares[None, :]).to(narrow).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + columns, tl.sum(results, 1).to(narrow), mask=columns < WIDTH)
