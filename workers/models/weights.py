"""Where the native decoder's tensors come from."""

import zlib
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay.core.checkpoint import Checkpoint
from kvrelay.core.errors import UnsupportedModelError

_UNQUANTISED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class Weights(Protocol):
    device: torch.device

    def has(self, name: str) -> bool: ...

    def get(self, name: str, *shape: int) -> Tensor: ...


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self._dtype = dtype
        self._model = checkpoint.name
        self._files: dict[str, Any] = {}
        for file in checkpoint.weight_files():
            try:
                handle = safe_open(checkpoint.path / file, framework="pt")
            except (OSError, SafetensorError) as error:
                raise UnsupportedModelError(self._model, f"{file} cannot be read ({error})") from error
            self._files |= dict.fromkeys(handle.keys(), handle)

    def has(self, name: str) -> bool:
        return name in self._files

    def get(self, name: str, *shape: int) -> Tensor:
        if not self.has(name):
            raise UnsupportedModelError(self._model, f"its weights lack {name}")
        tensor: Tensor = self._files[name].get_tensor(name)
        if tensor.dtype not in _UNQUANTISED:
            raise UnsupportedModelError(self._model, f"{name} is quantised ({tensor.dtype})")
        if tensor.shape != shape:
            raise UnsupportedModelError(
                self._model, f"{name} has the shape {tuple(tensor.shape)}, and config.json implies {shape}"
            )
        # A copy, because a view of the file could be paged out, or change under us.
        return tensor.to(self.device, self._dtype, copy=True)


class RandomWeights:
    """Seeded by each tensor's name, so that every worker makes the same ones."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self._dtype = dtype

    def has(self, name: str) -> bool:
        return False

    def get(self, name: str, *shape: int) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(shape, dtype=self._dtype, device=self.device)
        return tensor.normal_(1.0 if name.endswith("norm.weight") else 0.0, 0.02, generator=generator)
