"""Reads a checkpoint's weights for the native decoder, and reports tensors that are missing or unused."""

import math
import re
from abc import ABC, abstractmethod
from typing import Protocol

import torch
from torch import Tensor

from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.workers.kernels.specs import UNSCALED, KVScales
from kvrelay.workers.models.formats.declared import on_load, read_quantization
from kvrelay.workers.models.formats.dummy import DEVIATION, generator_for, random_packed
from kvrelay.workers.models.formats.files import FLOATS, TensorFiles
from kvrelay.workers.models.formats.readers import Part, read_packed, spellings
from kvrelay.workers.models.formats.rounding import quantise
from kvrelay.workers.tensors.packed import Weight, unpack
from kvrelay.workers.tensors.shard import Shard, ShardSlice

# Those of activations and of the KV, and a shape that config.json gives too.
_UNUSED_SCALES = re.compile(
    r"(^|_)(input|output|activation|q|k|v|kv|prob)_(global_)?(scale|zero_point)$|^weight_shape$"
)

Axis = int | ShardSlice  # A length, all of which is wanted, or a part of one.


class Weights(Protocol):
    device: torch.device
    dtype: torch.dtype

    def has(self, name: str) -> bool: ...

    def has_shape(self, name: str, *shape: int) -> bool:
        """Whether it is stored under that very name, and with that shape."""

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


class _Weights(ABC):
    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, quantization: str | None = None
    ) -> None:
        self.device = device
        self.dtype = dtype
        self._declared = read_quantization(checkpoint, quantization)
        is_plain = not (self._declared and self._declared.rules)
        self._on_load = on_load(quantization) if quantization and is_plain else None
        self._quantization = self._on_load if is_plain else self._declared

    def matrix(self, module: str, outputs: Axis, inputs: Axis) -> Weight:
        return self._weight(f"{module}.weight", (), _as_slice(outputs), _as_slice(inputs), False)

    def stacked(self, name: str, count: int, outputs: Axis, inputs: Axis, *, transposed: bool = False) -> Weight:
        return self._weight(name, (count,), _as_slice(outputs), _as_slice(inputs), transposed)

    def cut(self, width: int, shard: Shard) -> ShardSlice:
        return self._quantization.cut(width, shard) if self._quantization else shard.slice_of(width)

    @abstractmethod
    def _weight(
        self, name: str, experts: tuple[int, ...], outputs: ShardSlice, inputs: ShardSlice, transposed: bool
    ) -> Weight: ...


class StoredWeights(_Weights):
    def __init__(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype, quantization: str | None = None
    ) -> None:
        super().__init__(checkpoint, device, dtype, quantization)
        self._files = TensorFiles(checkpoint)

    @property
    def unread(self) -> set[str]:
        """Without those of a quantised checkpoint's tensors that cannot change what kvrelay computes."""
        return {name for name in self._files.unread if not (self._declared and self._is_spare(name))}

    def has(self, name: str) -> bool:
        """A weight counts in any format."""
        return self._files.find(*spellings(name)) is not None

    def has_shape(self, name: str, *shape: int) -> bool:
        return self._files.find(name) is not None and self._files.peek(name).shape == shape

    def get(self, name: str, *axes: Axis, dtype: torch.dtype | None = None) -> Tensor:
        stored = self._files.need(*spellings(name))
        if len(axes) == 2 and self._files.peek(stored).dtype not in FLOATS:  # Some checkpoints quantise a router too.
            return unpack(self._weight(name, (), _as_slice(axes[0]), _as_slice(axes[1]), False), dtype or self.dtype)
        return self._copy(_slice(self._files.checked(stored, FLOATS, _whole_shape(axes)), axes), dtype)

    def kv_scales(self, attention: str) -> KVScales:
        return KVScales(self._kv_scale(attention, "k"), self._kv_scale(attention, "v"))

    def _weight(
        self, name: str, experts: tuple[int, ...], outputs: ShardSlice, inputs: ShardSlice, transposed: bool
    ) -> Weight:
        part = Part(self._files, name, experts, outputs, inputs, transposed, self.device)
        if packed := read_packed(part, self._declared):
            return packed
        rows = part.grid(name, FLOATS, outputs.total, inputs.total)[..., part.rows, :]
        if self._on_load and (scheme := self._on_load.listed(part.module)):
            return quantise(rows, inputs, scheme, self.device)
        return self._copy(rows[..., inputs.start : inputs.stop])

    def _copy(self, view: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return view.to(self.device, dtype or self.dtype, copy=True, memory_format=torch.contiguous_format)

    def _kv_scale(self, attention: str, which: str) -> float:
        spelt = (f"{which}_scale", f"{which}_proj.{which}_scale", f"{which}_proj.output_scale", "kv_scale")
        if (name := self._files.find(*(f"{attention}.{suffix}" for suffix in spelt))) is None:
            return 1.0
        if not 0 < (scale := float(self._files.checked(name, FLOATS, (), (1,), (1, 1)))) < math.inf:
            raise self._files.refusal(f"{name} is {scale}, and a scale must be positive")
        return scale

    def _is_spare(self, name: str) -> bool:
        module, _, last = name.rpartition(".")
        # Old writers kept a symmetric scheme's zero points, and gave every GPTQ layer a bias.
        if last == "weight_zero_point" or (last == "bias" and self._files.find(f"{module}.qweight")):
            return not self._files.peek(name).float().any()
        return _UNUSED_SCALES.search(last) is not None


class RandomWeights(_Weights):
    """Seeded by each tensor's name, and drawn whole, so that workers of every size make the same model.

    They have the formats that the checkpoint declares. On the meta device, they show a model's size.
    """

    def has(self, name: str) -> bool:
        return False

    def has_shape(self, name: str, *shape: int) -> bool:
        return False

    def get(self, name: str, *axes: Axis, dtype: torch.dtype | None = None) -> Tensor:
        if (generator := generator_for(name, self.device)) is None:
            return torch.empty([_as_slice(axis).length for axis in axes], dtype=dtype or self.dtype, device=self.device)
        tensor = torch.empty(_whole_shape(axes), dtype=dtype or self.dtype, device=self.device)
        tensor.normal_(1.0 if name.endswith("norm.weight") else 0.0, DEVIATION, generator=generator)
        part = _slice(tensor, axes)
        return tensor if part.shape == tensor.shape else part.clone(memory_format=torch.contiguous_format)

    def kv_scales(self, attention: str) -> KVScales:
        return UNSCALED

    def _weight(
        self, name: str, experts: tuple[int, ...], outputs: ShardSlice, inputs: ShardSlice, transposed: bool
    ) -> Weight:
        if scheme := self._quantization and self._quantization.listed(name.removesuffix(".weight")):
            return random_packed(scheme, experts, outputs, inputs, self.device, generator_for(name, self.device))
        return self.get(name, *experts, outputs, inputs)


def _as_slice(axis: Axis) -> ShardSlice:
    return axis if isinstance(axis, ShardSlice) else ShardSlice(0, axis, axis)


def _whole_shape(axes: tuple[Axis, ...]) -> tuple[int, ...]:
    return tuple(axis.total if isinstance(axis, ShardSlice) else axis for axis in axes)


def _slice(tensor: Tensor, axes: tuple[Axis, ...]) -> Tensor:
    return tensor[tuple(slice(axis.start, axis.stop) if isinstance(axis, ShardSlice) else slice(None) for axis in axes)]
