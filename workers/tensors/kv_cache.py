"""The KV pool's memory: one allocation of shape [block, kv_head, layer, k/v, token, dim].

Block-major, so that a block is one transfer descriptor, and so is one range of its heads.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from kvrelay.workers.tensors.memory import map_pages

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
    return map_pages(num_blocks * shape.block_bytes(block_size, dtype), dtype).view(-1, *shape.of_block(block_size))
