"""GPU memory that the other ranks on this node can write, through the driver's IPC calls.

torch's symmetric memory and its IPC tensors name a card by its index, and every rank sees its own card as index 0.
This module has never run on a GPU.
"""

import ctypes

import torch

_NATIVE_ATOMICS = 3  # CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED, which NVLink has and PCIe lacks.
_LAZY_PEER_ACCESS = 1  # CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS


class _Handle(ctypes.Structure):
    _fields_ = (("opaque", ctypes.c_ubyte * 64),)


class PeerMemory:
    """Raises `OSError` where the cards or the driver do not allow it. The memory lasts as long as the process."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def allocate(self, size: int) -> tuple[int, bytes]:
        """The address of that many zero bytes, and what a peer needs to `open` them."""
        address, handle = ctypes.c_uint64(), _Handle()
        torch.cuda.synchronize(self._device)  # This also makes torch's context the thread's.
        _call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(size))
        _call("cuMemsetD8_v2", address, ctypes.c_ubyte(0), ctypes.c_size_t(size))
        _call("cuCtxSynchronize")
        _call("cuIpcGetMemHandle", ctypes.byref(handle), address)
        return address.value, bytes(handle) + _card(self._device.index)

    def open(self, shared: bytes) -> int:
        handle, card = _Handle.from_buffer_copy(shared), shared[ctypes.sizeof(_Handle) :]
        cards = [_card(index) for index in range(torch.cuda.device_count())]
        if card not in cards:
            raise OSError("a rank's GPU is on another node, or hidden from this process")
        if (peer := cards.index(card)) != self._device.index:
            linked = ctypes.c_int()
            _call("cuDeviceGetP2PAttribute", ctypes.byref(linked), _NATIVE_ATOMICS, self._device.index, peer)
            if not linked.value:
                raise OSError("the GPUs are not all joined by NVLink")
        address = ctypes.c_uint64()
        _call("cuIpcOpenMemHandle_v2", ctypes.byref(address), handle, _LAZY_PEER_ACCESS)
        return address.value


def _card(index: int) -> bytes:
    return str(torch.cuda.get_device_properties(index).uuid).encode()


def _call(name: str, *arguments: object) -> None:
    if status := getattr(ctypes.CDLL("libcuda.so.1"), name)(*arguments):
        raise OSError(f"{name} failed with CUDA error {status}")
