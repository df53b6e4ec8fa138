"""How much memory a worker may take, and how it allocates and frees host memory."""

import ctypes
import mmap
from contextlib import suppress

import torch
from torch import Tensor

from kvrelay.core.process.ram import free_ram

_CPU_POOL_SHARE = 0.4  # Of the free RAM, for all the pools together. A laptop runs other programs.
# For each worker's CUDA graphs, its transport's buffers, and kernels that are loaded later.
_GPU_RESERVE_BYTES = 2**30


def free_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_ram()


def pool_bytes(device: torch.device, sharers: int, gpu_utilization: float, promised: int = 0, *, explicit: bool) -> int:
    """One worker's share, measured when all `sharers` have their weights and none has its pool.

    A size that the user gave (`explicit`) may take all that is free. A CPU's pools are taken page by page, so
    `promised` bytes of what looks free belong to the workers that run already.
    """
    free = free_bytes(device)
    if device.type == "cpu":
        return int(max(0, free - promised) * (1 if explicit else _CPU_POOL_SHARE)) // sharers
    kept_free = 0 if explicit else int(torch.cuda.mem_get_info(device)[1] * (1 - gpu_utilization))
    return max(0, (free - kept_free) // sharers - _GPU_RESERVE_BYTES)


def map_pages(size: int, dtype: torch.dtype) -> Tensor:
    """`size` bytes of zeros, which take memory only as they are written."""
    pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Only Linux has huge pages. They spare page faults and TLB misses.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=dtype)


def give_back_freed() -> None:
    """Returns freed memory to the system. glibc would keep a freed weight, but cannot reuse it for an aligned one."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
