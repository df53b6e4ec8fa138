"""Sets up the one-shot sum, and decides with the other ranks whether to use it. It has never run on a GPU."""

import logging
import os
from collections.abc import Callable

import torch
from torch import Tensor

from kvrelay.workers.collectives.group_store import GroupStore
from kvrelay.workers.collectives.peer_memory import PeerMemory
from kvrelay.workers.kernels.cuda.all_reduce import DTYPES, OneShotSum, inbox_bytes
from kvrelay.workers.tensors.shard import Shard

logger = logging.getLogger(__name__)

_CHECK_POLLS = 2**22  # A few seconds, so that a link that drops writes fails the check and does not hang it.


class _RefusedError(Exception):
    pass


def open_one_shot(
    store: GroupStore, shard: Shard, device: torch.device, memory: PeerMemory, trusted_sum: Callable[[Tensor], Tensor]
) -> OneShotSum | None:
    """Every rank calls this. Either all get a sum that has just matched `trusted_sum`, or none does."""

    def exchange(topic: str, value: bytes) -> list[bytes]:
        store.set(f"one-shot/{topic}/{shard.rank}", value)
        return [store.get(f"one-shot/{topic}/{rank}") for rank in range(shard.size)]

    def agree(stage: str, obstacle: str) -> None:
        """Waits for every rank, and raises on all if any has an obstacle."""
        for rank, theirs in enumerate(exchange(stage, obstacle.encode())):
            if theirs:
                raise _RefusedError(f"on rank {rank}, {theirs.decode()}")

    obstacle = "NCCL_P2P_DISABLE is set" if os.environ.get("NCCL_P2P_DISABLE", "0") != "0" else ""
    try:
        try:
            own, handle = memory.allocate(inbox_bytes(shard.size))
        except OSError as error:
            obstacle = str(error)
        agree("allocated", obstacle)
        handles = exchange("handle", handle)
        try:
            inboxes = [own if rank == shard.rank else memory.open(theirs) for rank, theirs in enumerate(handles)]
        except OSError as error:
            obstacle = str(error)
        agree("opened", obstacle)

        one_shot = OneShotSum(inboxes, shard.rank, device)
        for dtype in DTYPES:
            one_shot(torch.empty(0, dtype=dtype, device=device))  # Compiles, so that no rank is late for the check.
        agree("compiled", "")
        agree("tried", "" if _matches(one_shot, trusted_sum, shard, device) else "its self-check gave a wrong sum")
    except _RefusedError as reason:
        logger.info("Small sums go through NCCL too: %s.", reason)
        return None
    logger.info("Sums of up to %d KiB take one launch over NVLink.", one_shot.most_bytes // 1024)
    return one_shot


def _matches(one_shot: OneShotSum, trusted_sum: Callable[[Tensor], Tensor], shard: Shard, device: torch.device) -> bool:
    """The values are small whole numbers, whose sum is exact in any order. Each half of the inbox is used again."""
    generator = torch.Generator().manual_seed(shard.rank)
    inputs = [
        torch.randint(-4, 5, (count,), generator=generator).to(device, dtype)
        for dtype in DTYPES
        for count in (one_shot.most_bytes // dtype.itemsize, 1001)
    ]
    expected = [trusted_sum(x.clone()) for x in inputs]
    return all(map(torch.equal, [one_shot(x, _CHECK_POLLS) for x in inputs], expected))
