"""Reads a checkpoint's weights for the native decoder, and reports tensors that are missing or unused."""

import logging
import re
import zlib
from collections.abc import Iterable
from typing import Any, Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.errors import UnsupportedModelError
from kvrelay.workers.kernels.specs import UNSCALED, KVScales
from kvrelay.workers.models.linear import Linear
from kvrelay.workers.tensors.packed import Weight
from kvrelay.workers.tensors.shard import Shard, ShardSlice

logger = logging.getLogger(__name__)

_REBUILT = ("rotary_emb.inv_freq", ".masked_bias")  # Buffers that older versions of transformers saved.
_UNQUANTISED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

Axis = int | ShardSlice  # A length, all of which is wanted, or a part of one.


class Weights(Protocol):
    device: torch.device
    dtype: torch.dtype

    def has(self, name: str) -> bool: ...

    def get(self, name: str, *axes: Axis, dtype: torch.dtype | None = None) -> Tensor:
        """A tensor that is never quantised, in the model's dtype unless one is given."""

    def matrix(self, module: str, outputs: Axis, inputs: Axis) -> Weight:
        """The weight of a linear layer or an embedding, in whatever format the checkpoint has it."""

    def stacked(self, name: str, count: int, outputs: Axis, inputs: Axis, *, transposed: bool = False) -> Weight:
        """[count, outputs, inputs], for experts that are stored together. `transposed`: if plain, as [.., in, out]."""

    def cut(self, width: int, shard: Shard) -> ShardSlice:
        """A rank's part of an MLP's inner axis, with its ends where the format can be cut."""

    def kv_scales(self, attention: str) -> KVScales:
        """That module's scales for an FP8 pool."""


class _Plain:
    def get(self, name: str, *axes: Axis, dtype: torch.dtype | None = None) -> Tensor:
        raise NotImplementedError

    def matrix(self, module: str, outputs: Axis, inputs: Axis) -> Weight:
        return self.get(f"{module}.weight", outputs, inputs)

    def stacked(self, name: str, count: int, outputs: Axis, inputs: Axis, *, transposed: bool = False) -> Weight:
        return (
            self.get(name, count, inputs, outputs).mT.contiguous()
            if transposed
            else self.get(name, count, outputs, inputs)
        )

    def cut(self, width: int, shard: Shard) -> ShardSlice:
        return shard.slice_of(width)

    def kv_scales(self, attention: str) -> KVScales:
        return UNSCALED


class StoredWeights(_Plain):
    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, quantization: str | None = None
    ) -> None:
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

    def get(self, name: str, *axes: Axis, dtype: torch.dtype | None = None) -> Tensor:
        model = self._checkpoint.name
        if not self.has(name):
            raise UnsupportedModelError(model, describe_missing(name, self._files))
        self._read.add(name := self._stored_names[_common_form(name)])
        # A view of the mapped file, of which only the slice is touched. Each tensor maps the file anew, because
        # every page that was touched counts as this process's memory for as long as its mapping lasts.
        tensor: Tensor = self._open(self._files[name]).get_tensor(name)
        if tensor.dtype not in _UNQUANTISED:
            raise UnsupportedModelError(model, f"{name} is quantised ({tensor.dtype})")
        if tensor.shape != (shape := _whole_shape(axes)):
            reason = f"{name} has the shape {tuple(tensor.shape)}, and config.json implies {shape}"
            raise UnsupportedModelError(model, reason)
        # A copy, because a view of the file could be paged out, or change under us.
        return _slice(tensor, axes).to(
            self.device, dtype or self.dtype, copy=True, memory_format=torch.contiguous_format
        )

    def _open(self, file: str) -> Any:
        try:
            return safe_open(self._checkpoint.path / file, framework="pt")
        except (OSError, SafetensorError) as error:
            reason, is_there = f"{file} cannot be read ({error})", (self._checkpoint.path / file).exists()
            raise UnsupportedModelError(self._checkpoint.name, reason, vllm_may_help=not is_there) from error


class RandomWeights(_Plain):
    """Seeded by each tensor's name, and drawn whole, so that workers of every size make the same model."""

    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, quantization: str | None = None
    ) -> None:
        self.device = device
        self.dtype = dtype

    def has(self, name: str) -> bool:
        return False

    def get(self, name: str, *axes: Axis, dtype: torch.dtype | None = None) -> Tensor:
        generator = torch.Generator(self.device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(_whole_shape(axes), dtype=dtype or self.dtype, device=self.device)
        tensor.normal_(1.0 if name.endswith("norm.weight") else 0.0, 0.02, generator=generator)
        part = _slice(tensor, axes)
        return tensor if part.shape == tensor.shape else part.clone(memory_format=torch.contiguous_format)


def load_linear(weights: Weights, module: str, inputs: Axis, bias: bool, **outputs: Axis) -> Linear:
    """Merges the named projections of `module` into one matmul."""
    parts = [weights.matrix(f"{module}.{name}", axis, inputs) for name, axis in outputs.items()]
    biases = [weights.get(f"{module}.{name}.bias", axis) for name, axis in outputs.items() if bias]
    return Linear.merged(parts, torch.cat(biases) if biases else None)


def describe_missing(name: str, stored: Iterable[str]) -> str:
    """The reason to refuse a checkpoint that lacks a tensor. It points out a stray prefix, such as `_orig_mod.`."""
    tail = "." + name.removeprefix("model.")
    similar = min((other for other in stored if other.endswith(tail)), default=None)
    return f"its weights lack {name}" + (f". They have {similar}, which would need renaming" if similar else "")


def warn_of_unused(model: str, names: Iterable[str]) -> None:
    if unused := sorted(name for name in names if not name.endswith(_REBUILT)):
        examples = ", ".join(unused[:3]) + (", ..." if len(unused) > 3 else ".")
        message = "%s has %d tensor(s) that its config.json has no place for, and they are not used: %s"
        logger.warning(message, model, len(unused), examples)


def _common_form(name: str) -> str:
    """The same for the names that transformers takes as one: with `model.` left out or added, and Mixtral's two."""
    return re.sub(r"^(model\.)+", "", name).replace(".block_sparse_moe.", ".mlp.")


def _whole_shape(axes: tuple[Axis, ...]) -> tuple[int, ...]:
    return tuple(axis.total if isinstance(axis, ShardSlice) else axis for axis in axes)


def _slice(tensor: Tensor, axes: tuple[Axis, ...]) -> Tensor:
    return tensor[tuple(slice(axis.start, axis.stop) if isinstance(axis, ShardSlice) else slice(None) for axis in axes)]
