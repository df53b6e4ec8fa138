"""The memory of the fake card's machine. A host tier there has addresses, and takes no page of this machine's."""

import mmap
import tempfile
import weakref

import torch
from torch import Tensor

# The Helm chart's default pod for eight GPUs, and what each rank's process is taken to hold beside its tier.
CARDS_IN_A_NODE, LIMIT_BYTES, PROCESS_BYTES = 8, 192 * 2**30, 8 * 2**30
_ALREADY_REGISTERED, _NOT_REGISTERED = 712, 713  # CUDA's error codes.


class Host:
    """It also stands in for `torch.cuda.cudart()`."""

    def __init__(self) -> None:
        self.taken_bytes = 0
        self.pinned: dict[int, int] = {}  # Each registered range's first address, and its end.
        self._hollow: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def total_ram(self) -> int:
        return LIMIT_BYTES

    def free_ram(self) -> int:
        return LIMIT_BYTES - CARDS_IN_A_NODE * PROCESS_BYTES - self.taken_bytes

    def map_pages(self, size: int, dtype: torch.dtype) -> Tensor:
        """Of a sparse file, since Linux refuses an anonymous mapping that is larger than its memory."""
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            pages = torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype)
        self._hollow.add(pages.untyped_storage())
        return pages

    def is_hollow(self, tensor: Tensor) -> bool:
        """It is from `map_pages`, so writes to it are to be left out."""
        return tensor.untyped_storage() in self._hollow

    def is_registered(self, tensor: Tensor) -> bool:
        """All of it, and within one range."""
        return any(first <= tensor.data_ptr() <= end - tensor.nbytes for first, end in self.pinned.items())

    def cudaHostRegister(self, address: int, size: int, flags: int) -> int:
        if any(address < end and first < address + size for first, end in self.pinned.items()):
            return _ALREADY_REGISTERED
        self.pinned[address] = address + size
        return 0

    def cudaHostUnregister(self, address: int) -> int:
        return 0 if self.pinned.pop(address, None) else _NOT_REGISTERED
