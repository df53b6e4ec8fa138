"""The KV pool's memory: one allocation of shape [block, kv_head, layer, k/v, token, dim].

Block-major, so that a block is one transfer descriptor, and so is one range of its heads.
"""

import math
import mmap
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

LAYOUT = "block,kv_head,layer,kv,token,dim"


@dataclass(frozen=True, slots=True)
class KVShape:
    num_layers: int
    num_kv_heads: int
    head_dim: int

    def of_block(self, block_size: int) -> tuple[int, ...]:
        return self.num_kv_heads, self.num_layers, 2, block_size, self.head_dim

    def block_bytes(self, block_size: int, dtype: torch.dtype) -> int:
        return math.prod(self.of_block(block_size)) * dtype.itemsize


def allocate_pool(shape: KVShape, num_blocks: int, block_size: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Kernels never read a slot that its sequence has not written, so the contents do not matter."""
    if device.type == "cuda":
        return torch.empty(num_blocks, *shape.of_block(block_size), dtype=dtype, device=device)
    # A mapping takes memory only as its blocks are used.
    memory = mmap.mmap(-1, num_blocks * shape.block_bytes(block_size, dtype), flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Only Linux has them. They spare attention page faults and TLB misses.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype).view(num_blocks, *shape.of_block(block_size))
