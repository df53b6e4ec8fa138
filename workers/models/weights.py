"""Where the native decoder's tensors come from."""

import re
import zlib
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.errors import UnsupportedModelError
from kvrelay.workers.models.linear import Linear
from kvrelay.workers.models.tensor_report import describe_missing
from kvrelay.workers.tensors.shard import ShardSlice

_UNQUANTISED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

Axis = int | ShardSlice  # A length, all of which is wanted, or a part of one.


class Weights(Protocol):
    device: torch.device
    dtype: torch.dtype

    def has(self, name: str) -> bool: ...

    def get(self, name: str, *axes: Axis) -> Tensor: ...


class StoredWeights:
    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype
        self._checkpoint = checkpoint
        self._read: set[str] = set()
        # As in transformers, the files decide and not the index, and a later file overrides an earlier one.
        self._files = {name: file for file in checkpoint.weight_files() for name in self._open(file).keys()}  # noqa: SIM118
        self._stored_names: dict[str, str] = {}  # By their common form.
        for name in self._files:
            if (other := self._stored_names.setdefault(_common_form(name), name)) != name:
                raise UnsupportedModelError(checkpoint.name, f"its weights hold one tensor as both {other} and {name}")

    @property
    def unread(self) -> set[str]:
        return self._files.keys() - self._read

    def has(self, name: str) -> bool:
        return _common_form(name) in self._stored_names

    def get(self, name: str, *axes: Axis) -> Tensor:
        model = self._checkpoint.name
        if not self.has(name):
            raise UnsupportedModelError(model, describe_missing(name, self._files))
        self._read.add(name := self._stored_names[_common_form(name)])
        # A view of the mapped file, of which only the cut is touched. Each tensor maps the file anew, because
        # every page that was touched counts as this process's memory for as long as its mapping lasts.
        tensor: Tensor = self._open(self._files[name]).get_tensor(name)
        if tensor.dtype not in _UNQUANTISED:
            raise UnsupportedModelError(model, f"{name} is quantised ({tensor.dtype})")
        if tensor.shape != (shape := _whole_shape(axes)):
            raise UnsupportedModelError(
                model, f"{name} has the shape {tuple(tensor.shape)}, and config.json implies {shape}"
            )
        # A copy, because a view of the file could be paged out, or change under us.
        return _cut(tensor, axes).to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def _open(self, file: str) -> Any:
        try:
            return safe_open(self._checkpoint.path / file, framework="pt")
        except (OSError, SafetensorError) as error:
            raise UnsupportedModelError(self._checkpoint.name, f"{file} cannot be read ({error})") from error


class RandomWeights:
    """Seeded by each tensor's name, and drawn whole, so that workers of every size make the same model."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype

    def has(self, name: str) -> bool:
        return False

    def get(self, name: str, *axes: Axis) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(_whole_shape(axes), dtype=self.dtype, device=self.device)
        tensor.normal_(1.0 if name.endswith("norm.weight") else 0.0, 0.02, generator=generator)
        part = _cut(tensor, axes)
        return tensor if part.shape == tensor.shape else part.clone(memory_format=torch.contiguous_format)


def load_linear(weights: Weights, module: str, inputs: Axis, bias: bool, **outputs: Axis) -> Linear:
    """Merges the named projections of `module` into one product."""
    weight = torch.cat([weights.get(f"{module}.{name}.weight", axis, inputs) for name, axis in outputs.items()])
    biases = [weights.get(f"{module}.{name}.bias", axis) for name, axis in outputs.items() if bias]
    return Linear(weight, torch.cat(biases) if biases else None)


def _common_form(name: str) -> str:
    """The same for the names that transformers takes as one: with `model.` left out or added, and Mixtral's two."""
    return re.sub(r"^(model\.)+", "", name).replace(".block_sparse_moe.", ".mlp.")


def _whole_shape(axes: tuple[Axis, ...]) -> tuple[int, ...]:
    return tuple(axis.total if isinstance(axis, ShardSlice) else axis for axis in axes)


def _cut(tensor: Tensor, axes: tuple[Axis, ...]) -> Tensor:
    return tensor[tuple(slice(axis.start, axis.stop) if isinstance(axis, ShardSlice) else slice(None) for axis in axes)]
