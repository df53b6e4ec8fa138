"""A rank's slots of host memory, and the copies between those and its pool. The CUDA path has not run on a GPU."""

import logging
import weakref
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

from kvrelay.core.errors import StartupError
from kvrelay.core.process.ram import free_ram, gib, total_ram
from kvrelay.workers.tensors.memory import map_pages

logger = logging.getLogger(__name__)

# The default tiers of a node's GPUs together. The first limit usually decides, so a restarted worker gets the same.
_TOTAL_SHARE, _FREE_SHARE = 0.4, 0.7
_MOST_POOLS = 4  # A larger tier finds few more hits, and takes longer to pin.
_PIECE_BYTES = 2**28
_RANGE_BYTES = 2**32  # Pinned by one call. From version 580, NVIDIA's driver refuses a range of 512 GiB.
# No copy crosses a multiple of this in the host's memory. So none spans two ranges, which CUDA may refuse, and a step's
# own small copies, which share the card's copy engines, never queue behind one long one.
_COPY_BYTES = 2**23
_PORTABLE = 1  # cudaHostRegisterPortable


def default_bytes(pool_bytes: int, ram_share: float) -> int:
    """For a rank on a GPU, which has `ram_share` of its node's GPUs."""
    return int(min(_MOST_POOLS * pool_bytes, ram_share * min(_TOTAL_SHARE * total_ram(), _FREE_SHARE * free_ram())))


class HostMemory:
    def __init__(self, pool: Tensor, num_slots: int) -> None:
        """`pool` is [block, byte]."""
        self.slots = _allocate(num_slots * pool.shape[1]).view(num_slots, -1)
        self._pool = pool
        self._streams: list[torch.cuda.Stream] = []  # One for each direction, beside the model's.
        if pool.is_cuda:
            self._streams = [torch.cuda.Stream(pool.device), torch.cuda.Stream(pool.device)]
            # On a thread of its own, since CUDA would report a failure again at this thread's next launch.
            with ThreadPoolExecutor(1, "pin") as thread:
                thread.submit(self._pin).result()

    def views(self, slots: Sequence[int]) -> list[memoryview]:
        return [self.slots[slot].numpy().data for slot in slots]

    def to_host(self, blocks: Sequence[int], slots: Sequence[int]) -> None:
        """This and `to_device` return when the bytes have arrived. Each may run on a thread of its own."""
        self._copy(blocks, slots, to_device=False)

    def to_device(self, slots: Sequence[int], blocks: Sequence[int]) -> None:
        self._copy(blocks, slots, to_device=True)

    def _copy(self, blocks: Sequence[int], slots: Sequence[int], *, to_device: bool) -> None:
        pool, host, pieces = self._pool.view(-1), self.slots.view(-1), _pieces(blocks, slots, self._pool.shape[1])
        target, source = (pool, host) if to_device else (host, pool)
        pairs = pieces if to_device else ((in_host, in_pool) for in_pool, in_host in pieces)
        if not self._streams:  # torch would start a second team of threads, which takes the cores from the steps.
            source_bytes, target_bytes = source.numpy(), target.numpy()
            for into, out_of in pairs:
                target_bytes[into] = source_bytes[out_of]
            return
        # Plain copies go to the card's copy engines. A gathering kernel would take its cores from the steps.
        with torch.cuda.stream(self._streams[to_device]), torch.inference_mode():  # The pool was made in that mode.
            for into, out_of in pairs:
                target[into].copy_(source[out_of], non_blocking=True)
            (ended := torch.cuda.Event(blocking=True)).record()
        ended.synchronize()

    def _pin(self) -> None:
        """torch's own pinned memory comes in powers of two, which could take twice the tier's size."""
        runtime, first, size = torch.cuda.cudart(), self.slots.data_ptr(), self.slots.nbytes

        def unpin(address: int, _kept_mapped: Tensor) -> None:
            runtime.cudaHostUnregister(address)

        with torch.cuda.device(self._pool.device):
            for start in range(0, size, _RANGE_BYTES):
                if error := int(runtime.cudaHostRegister(first + start, min(_RANGE_BYTES, size - start), _PORTABLE)):
                    logger.warning(
                        "%s of the host tier's %s could not be pinned (CUDA error %d), so its copies are slower.",
                        *(gib(size - start), gib(size), error),
                    )
                    return
                weakref.finalize(self, unpin, first + start, self.slots).atexit = False


def _allocate(size: int) -> Tensor:
    """Takes the memory a piece at a time, so that workers which start together see each other's."""
    memory = map_pages(size, torch.uint8) if size <= (free := free_ram()) else None
    for start in range(0, size, _PIECE_BYTES):
        if memory is None or size - start > (free := free_ram()):
            raise StartupError(
                f"Too little memory for the host tier: a rank's takes {gib(size)}, and {gib(start + free)} is left. "
                "Lower --kv-host-gb or --kv-host-blocks."
            )
        memory[start : start + _PIECE_BYTES].zero_()
    assert memory is not None
    return memory


def _pieces(blocks: Sequence[int], slots: Sequence[int], block_bytes: int) -> Iterator[tuple[slice, slice]]:
    """The bytes of each plain copy, in the pool and in the host's memory."""
    for block, slot, count in _runs(blocks, slots):
        start, last, shift = slot * block_bytes, (slot + count) * block_bytes, (block - slot) * block_bytes
        while start < last:
            end = min(last, start - start % _COPY_BYTES + _COPY_BYTES)
            yield slice(start + shift, end + shift), slice(start, end)
            start = end


def _runs(rows: Sequence[int], places: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """The pairs, with neighbours on both sides joined: each run's first row, its first place, and its length."""
    start = 0
    for at in range(1, len(rows) + 1):
        if at == len(rows) or (rows[at], places[at]) != (rows[at - 1] + 1, places[at - 1] + 1):
            yield rows[start], places[start], at - start
            start = at
