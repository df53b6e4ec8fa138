"""What the decodes' and the prompts' scans share: a head's inputs, its gates and its state.

Both kinds of layer keep a [key, value] matrix S for each head, and for each token do

    S = decay * S + key (x) update        out = query . S

In the delta net, update = beta * (value - key . decay * S), and queries and keys are normalised. In Mamba-2,
update = step * value, C and B are the query and the key, and the pool holds S transposed.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from kvrelay.workers.kernels.cuda.recurrent.state import row_offsets


class ScanShape(NamedTuple):
    """One constant of a kernel. A unit is one of the pool's heads, whose members share a query and a key."""

    is_delta: bool
    heads: int
    members: int
    key_dim: int
    value_dim: int
    tile_key: int
    token_stride: int  # Of the inputs, which are [tokens, units, channels].
    unit_stride: int
    query_at: int  # Among a unit's channels.
    key_at: int
    values_at: int
    decay_stride: int
    beta_stride: int
    min_step: float
    max_step: float


@triton.jit
def unit_inputs(inputs_ptr: tl.tensor, tokens: tl.tensor, head: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """Where a head's queries, keys and values begin."""
    ptr = inputs_ptr + tokens.to(tl.int64) * SHAPE.token_stride + head // SHAPE.members * SHAPE.unit_stride
    return ptr + SHAPE.query_at, ptr + SHAPE.key_at, ptr + SHAPE.values_at + head % SHAPE.members * SHAPE.value_dim


@triton.jit
def load_gates(gates: tl.tuple, tokens: tl.tensor, head: tl.tensor, mask: tl.tensor, SHAPE: tl.constexpr) -> tl.tuple:
    """The logarithm of each token's decay, and its beta or step. Both are 0 outside the mask."""
    decay_ptr, beta_ptr, rate_ptr, bias_ptr = gates
    raw = tl.load(decay_ptr + tokens.to(tl.int64) * SHAPE.decay_stride + head, mask=mask, other=0.0).to(tl.float32)
    raw += tl.load(bias_ptr + head)
    small = tl.exp(-tl.abs(raw))  # 1 + small would round a slow head's step away, so that takes the series.
    step = tl.maximum(raw, 0.0) + tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
    if SHAPE.is_delta:
        beta = tl.load(beta_ptr + tokens.to(tl.int64) * SHAPE.beta_stride + head, mask=mask, other=0.0)
        strength = tl.sigmoid(beta.to(tl.float32))
    else:
        step = tl.minimum(tl.maximum(step, SHAPE.min_step), SHAPE.max_step)
        strength = step
    return tl.where(mask, -tl.load(rate_ptr + head) * step, 0.0), tl.where(mask, strength, 0.0)


@triton.jit
def inverse_length(x: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    wide = x.to(tl.float32)
    return tl.rsqrt(tl.sum(wide * wide, axis) + 1e-6)


@triton.jit
def state_offsets(
    table_ptr: tl.tensor,
    side: tl.constexpr,
    first_row: tl.tensor,
    head: tl.tensor,
    columns: tl.tensor,
    SHAPE: tl.constexpr,
    POOL: tl.constexpr,
) -> tl.tensor:
    """[key, value]: some `columns` of a head's S."""
    unit, member, dims = head // SHAPE.members, head % SHAPE.members, tl.arange(0, SHAPE.tile_key)
    if SHAPE.is_delta:
        rows = row_offsets(table_ptr, side, unit, first_row + member * SHAPE.key_dim + dims, dims < SHAPE.key_dim, POOL)
        offsets = rows[:, None] + columns[None, :]
    else:
        first_row += member * SHAPE.value_dim
        rows = row_offsets(table_ptr, side, unit, first_row + columns, columns < SHAPE.value_dim, POOL)
        offsets = rows[None, :] + dims[:, None]
    return offsets
