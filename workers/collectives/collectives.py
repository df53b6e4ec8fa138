"""Sums and gathers across a worker's ranks: gloo on the CPU, and on GPUs NCCL or, for small sums, one kernel.

The back ends are built directly. `init_process_group` keeps one group for the whole process, and has gloo
listen wherever the machine's name resolves to.
"""

import os
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, distributed
from torch.nn import functional

from kvrelay.core.ports import interface_of
from kvrelay.workers.collectives.group_errors import GroupBrokenError
from kvrelay.workers.collectives.group_store import PATIENCE, GroupStore
from kvrelay.workers.collectives.peer_memory import PeerMemory
from kvrelay.workers.tensors.shard import Shard
from kvrelay.workers.tensors.torch_internals import gloo_backend, nccl_backend

if TYPE_CHECKING:
    from kvrelay.workers.kernels.cuda.all_reduce import OneShotSum


class Collectives:
    """Every rank must make the same calls in the same order. On a GPU none waits, so a CUDA graph can hold them."""

    def __init__(self, store: GroupStore, shard: Shard, device: torch.device, host: str) -> None:
        self._shard = shard
        self._device = device
        self._store = store  # The back end does not keep a Python store alive.
        self._backend = _open_backend(store, shard, device, host)
        self._one_shot: OneShotSum | None = None
        # NCCL connects at the first use of each collective, which must not happen inside a CUDA graph.
        self.join_columns(self.sum(torch.zeros(1, 1, device=device)), shard.size)
        if device.type == "cuda" and shard.size > 1:
            from kvrelay.workers.collectives.one_shot import open_one_shot  # Triton exists only for Linux.

            self._one_shot = open_one_shot(store, shard, device, PeerMemory(device), self.sum)

    def sum(self, x: Tensor) -> Tensor:
        """In place. Every rank gets the same bits."""
        if self._one_shot and self._one_shot.takes(x):
            return self._one_shot(x)
        _finish(self._backend.allreduce([x]))
        return x

    def count_absent(self) -> Tensor:
        """How many ranks did not finish the step. It is a step's last collective, so 0 means that all KV is written.

        It is needed because an NCCL collective that was aborted ends with no error.
        """
        size = self._shard.size
        return self.sum(torch.full((1,), -1 if self._shard.rank else size - 1, dtype=torch.int32, device=self._device))

    def join_columns(self, x: Tensor, total: int) -> Tensor:
        """[rows, this rank's slice of `total`] to [rows, total] on the driver rank, and to [rows, 0] on the others.

        NCCL's gather is a send from each rank, so the parts keep their places. Its all-gather can swap them when the
        ranks are not in the GPUs' order, and Ray promises no order: https://github.com/NVIDIA/nccl/issues/1906
        """
        size, widest = self._shard.size, -(-total // self._shard.size)
        x = x.contiguous() if x.shape[1] == widest else functional.pad(x, (0, widest - x.shape[1]))
        options = distributed.GatherOptions()
        options.rootRank = 0
        if self._shard.rank:
            _finish(self._backend.gather([], [x], options))
            return x.new_empty(len(x), 0)
        parts = list(x.new_empty(size, *x.shape))
        _finish(self._backend.gather([parts], [x], options))
        return torch.cat([part[:, : Shard(rank, size).slice_of(total).length] for rank, part in enumerate(parts)], 1)


def _finish(work: Any) -> None:
    try:
        work.wait()
    except RuntimeError as error:
        raise GroupBrokenError(f"A collective failed: {error}") from error


def _open_backend(store: GroupStore, shard: Shard, device: torch.device, host: str) -> Any:
    if device.type != "cuda":
        return gloo_backend(store, shard.rank, shard.size, PATIENCE, host)
    if interface := interface_of(host):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
    os.environ.setdefault("NCCL_RAS_ENABLE", "0")  # Its diagnostics listen on a fixed port.
    os.environ.setdefault("TORCH_NCCL_DUMP_ON_TIMEOUT", "0")  # For that, a thread of torch's would poll the store.
    return nccl_backend(store, shard.rank, shard.size, PATIENCE)
