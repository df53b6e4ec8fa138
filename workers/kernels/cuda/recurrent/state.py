"""Where a state's elements lie in the pool."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

READ, WRITE = tl.constexpr(0), tl.constexpr(1)


class Paging(NamedTuple):
    """A recurrent group's pool, as one constant of a kernel."""

    block_stride: int
    rows: int  # Of each head in a block.
    width: int

    @classmethod
    def of(cls, pool: Tensor) -> "Paging":
        assert pool[0].is_contiguous()
        return cls(pool.stride(0), *pool.shape[2:])


@triton.jit
def row_offsets(
    table_ptr: tl.tensor, side: tl.constexpr, unit: tl.tensor, rows: tl.tensor, mask: tl.tensor, POOL: tl.constexpr
) -> tl.tensor:
    """Of some rows of one of the pool's heads, in the state that a sequence reads or in the one that it writes."""
    blocks = tl.load(table_ptr + 2 * (rows // POOL.rows) + side, mask=mask, other=0)
    return blocks.to(tl.int64) * POOL.block_stride + (unit * POOL.rows + rows % POOL.rows) * POOL.width
