"""Sums across a worker's ranks: NCCL on GPUs, gloo on the CPU.

The back ends are built directly. `init_process_group` keeps one group for the whole process, and has gloo
listen wherever the machine's name resolves to.
"""

import os
from typing import Any

import psutil
import torch
from torch import Tensor, distributed
from torch.nn import functional

from kvrelay.workers.group.errors import GroupBrokenError
from kvrelay.workers.group.store import PATIENCE, GroupStore
from kvrelay.workers.models.shard import Shard


class Collectives:
    """Every rank must make the same calls in the same order. On a GPU none waits, so a CUDA graph can hold them."""

    def __init__(self, store: GroupStore, shard: Shard, device: torch.device, host: str) -> None:
        self._shard = shard
        self._store = store  # The back end does not keep a Python store alive.
        self._backend = (_nccl if device.type == "cuda" else _gloo)(store, shard, host)
        self.sum(torch.zeros(1, device=device))  # NCCL connects at its first use.

    def sum(self, x: Tensor) -> Tensor:
        """In place. Every rank gets the same bits."""
        _finish(self._backend.allreduce([x]))
        return x

    def join_columns(self, x: Tensor, total: int) -> Tensor:
        """[rows, this rank's cut of `total`] to [rows, total].

        It is a sum with zeros, which is exact. NCCL's all-gather can swap the parts when the ranks are not in the
        GPUs' order, and Ray promises no order: https://github.com/NVIDIA/nccl/issues/1906
        """
        cut = self._shard.cut(total)
        return self.sum(functional.pad(x, (cut.start, total - cut.stop)))


def _finish(work: Any) -> None:
    try:
        work.wait()
    except RuntimeError as error:
        raise GroupBrokenError(f"A collective failed: {error}") from error


def _gloo(store: GroupStore, shard: Shard, host: str) -> Any:
    backend: Any = distributed.ProcessGroupGloo
    options = backend._Options()
    options._devices, options._timeout, options._threads = [backend.create_device(hostname=host)], PATIENCE, 1
    return backend(store, shard.rank, shard.size, options)


def _nccl(store: GroupStore, shard: Shard, host: str) -> Any:
    for interface, addresses in psutil.net_if_addrs().items():
        if any(address.address == host for address in addresses):
            os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # Its diagnostics listen on a fixed port.
    os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")  # For that, a thread of torch's would poll the store.
    backend: Any = distributed.ProcessGroupNCCL
    options = backend.Options()
    options._timeout = PATIENCE
    return backend(store, shard.rank, shard.size, options)
