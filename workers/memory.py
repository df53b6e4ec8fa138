"""How much memory a worker may take."""

import ctypes
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_CPU_POOL_SHARE = 0.4  # Of the free RAM, for all the pools together. A laptop runs other programs.
# For each worker's CUDA graphs, its transport's buffers, and kernels that are loaded later.
_GPU_RESERVE_BYTES = 2**30


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # No container limit: no such files, or the word "max".
        group = Path("/sys/fs/cgroup")
        stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(free, int((group / "memory.max").read_text()) - int(stats["anon"]))
    return free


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


def give_back_freed() -> None:
    """glibc keeps a freed weight, and yet cannot fit an aligned one of the same size in its place."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"
