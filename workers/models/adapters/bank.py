"""One rank's slots for adapters. They are allocated with the model and never move, as CUDA graphs point at them.

A load runs beside the steps. NumPy does its arithmetic, since torch would start a second team of OpenMP threads, which
takes cores from the steps. Both let go of the GIL while they work.
"""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from itertools import accumulate
from pathlib import Path

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor

from kvrelay.core.checkpoints.adapter import (
    ADAPTER_WEIGHTS,
    AdapterFiles,
    check_rank,
    check_shape,
    read_adapter,
    unreadable_weights,
    unused_module,
)
from kvrelay.core.checkpoints.adapter_config import adapter_refusal
from kvrelay.core.checkpoints.tensor_header import StoredTensor
from kvrelay.core.protocol.wire import Adapter
from kvrelay.workers.kernels.specs import LoraWeights
from kvrelay.workers.models.adapters.linear import AdaptedLinear, PassRows
from kvrelay.workers.models.adapters.origin import Origin
from kvrelay.workers.models.linear import Linear
from kvrelay.workers.tensors.memory import map_pages

Floats = npt.NDArray[np.float32]

_STORED_AS = {"F16": "<f2", "F32": "<f4", "F64": "<f8", "BF16": "<u2"}
_MAPPING_BYTES = 2**26
_ALIGNMENT = 64
_SERIAL_VALUES = 2**15  # torch copies up to this many on the calling thread.


class AdapterBank:
    def __init__(self, model: str, slots: int, rank: int, device: torch.device, dtype: torch.dtype) -> None:
        self.slots, self.rank = slots, rank
        self.rows = PassRows()
        self.layers: list[tuple[LoraWeights, Sequence[Origin]]] = []
        self._model, self._device, self._dtype = model, device, dtype
        self._stream: torch.cuda.Stream | None = None
        self._pinned: Tensor | None = None
        self._unused = torch.empty(0, dtype=torch.uint8)  # Of the latest mapping.

    def bytes_for(self, parts: Sequence[Origin]) -> int:
        return self.slots * self.rank * sum(it.inputs.length + it.num_rows for it in parts) * self._dtype.itemsize

    def adapt(self, base: Linear, parts: Sequence[Origin]) -> AdaptedLinear:
        """Gives a merged layer its slots, all empty."""
        edges = tuple(accumulate((part.num_rows for part in parts), initial=0))
        a = self._zeros(self.slots, len(parts), self.rank, parts[0].inputs.length)
        ranks = torch.zeros(self.slots, dtype=torch.int32, device=self._device)
        lora = LoraWeights(a, self._zeros(self.slots, self.rank, edges[-1]), ranks, edges)
        self.layers.append((lora, parts))
        return AdaptedLinear(base, lora, self.rows)

    def finish(self) -> None:
        """Once every layer is there. Memory is pinned now, because pinning waits for the device."""
        if self._device.type == "cuda":
            most = max(it.numel() for lora, _ in self.layers for it in (lora.a, lora.b)) // self.slots
            self._pinned = torch.empty(most, dtype=self._dtype, pin_memory=True)
            self._stream = torch.cuda.Stream(self._device)
            self._stream.wait_stream(torch.cuda.current_stream(self._device))  # That one zeroes the slots.

    def load(self, slot: int, folder: Path, adapter: Adapter) -> None:
        """Returns once the device has it. No step may use the slot meanwhile, or after a load that failed.

        One thread calls it at a time. It raises StartupError for files that are not `adapter`'s or do not fit.
        """
        try:
            content = np.fromfile(folder / ADAPTER_WEIGHTS, np.uint8).data
        except OSError as error:
            raise unreadable_weights(folder, adapter.name, error) from None
        files = read_adapter(folder, adapter.name, content)
        if files.digest(content) != adapter.digest:
            reason = f"the files in {folder} have changed since it was named"
            raise adapter_refusal(adapter.name, reason, "Run kvrelay apply to serve them as they are now.")
        self._check(files)
        # The slots may have been made in inference mode.
        with torch.cuda.stream(self._stream) if self._stream else nullcontext(), torch.inference_mode():
            for lora, parts in self.layers:
                a, b, rank = self._lay_out(lora, parts, files, content)
                lora.ranks[slot].fill_(rank)
                self._copy(lora.a[slot], a)
                self._copy(lora.b[slot], b)

    def _zeros(self, *shape: int) -> Tensor:
        """A step reads every layer's slots, so on a CPU they share huge pages."""
        if self._device.type != "cpu":
            return torch.zeros(shape, dtype=self._dtype, device=self._device)
        size = math.prod(shape) * self._dtype.itemsize
        taken = size + -size % _ALIGNMENT
        if len(self._unused) < taken:
            self._unused = map_pages(max(taken, _MAPPING_BYTES), torch.uint8)
        own, self._unused = self._unused[:size], self._unused[taken:]
        return own.view(self._dtype).view(shape).zero_()  # Written now, so that the KV pool is sized without it.

    def _check(self, files: AdapterFiles) -> None:
        check_rank(files, self.rank)
        shapes = {it.module: (it.outputs.total, it.inputs.total) for _, parts in self.layers for it in parts}
        for name, module in files.modules.items():
            if name in shapes:
                check_shape(files, module, shapes[name], self._model)
            elif not module.is_untrained:
                raise unused_module(files, module, self._model)

    def _lay_out(
        self, lora: LoraWeights, parts: Sequence[Origin], files: AdapterFiles, content: memoryview
    ) -> tuple[Floats, Floats, int]:
        """All of one slot of one layer, so that nothing of its last adapter stays, and its rank."""
        a, b = np.zeros(lora.a.shape[1:], np.float32), np.zeros(lora.b.shape[1:], np.float32)
        rank = 0
        for index, part in enumerate(parts):
            if (module := files.modules.get(part.module)) is None:
                continue
            with np.errstate(over="ignore", invalid="ignore"):
                whole_a, whole_b = _values(module.a, content), _values(module.b, content) * np.float32(module.scale)
            # Of the whole, so that every rank gives the same answer. NaN fails the comparison.
            if not all(np.abs(it).max() <= torch.finfo(self._dtype).max for it in (whole_a, whole_b)):
                dtype = str(self._dtype).removeprefix("torch.")
                raise adapter_refusal(files.name, f"its {module.name} has values that are not finite in {dtype}")
            rows = whole_b[part.outputs.start : part.outputs.stop]
            rows = rows if part.rows is None else rows[part.rows.numpy()]
            a[index, : module.rank] = whole_a[:, part.inputs.start : part.inputs.stop]
            b[: module.rank, lora.edges[index] : lora.edges[index + 1]] = rows.T
            rank = max(rank, module.rank)
        return a, b, rank

    def _copy(self, target: Tensor, values: Floats) -> None:
        flat = target.view(-1)
        host = flat if self._pinned is None else self._pinned[: len(flat)]
        pieces = torch.from_numpy(values).view(-1).split(_SERIAL_VALUES)
        for place, piece in zip(host.split(_SERIAL_VALUES), pieces, strict=True):
            place.copy_(piece)
        if self._stream:
            flat.copy_(host, non_blocking=True)
            self._stream.synchronize()  # The next copy uses the same pinned memory.


def _values(tensor: StoredTensor, content: memoryview) -> Floats:
    stored = np.frombuffer(content[slice(*tensor.data_offsets)], _STORED_AS[tensor.dtype]).reshape(tensor.shape)
    if tensor.dtype == "BF16":  # It is the upper half of a float32.
        return (stored.astype(np.uint32) << 16).view(np.float32)
    return stored.astype(np.float32, copy=False)
