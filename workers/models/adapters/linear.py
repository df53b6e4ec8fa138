"""A linear layer that adds each row's adapter to the base product."""

import torch
from torch import Tensor

from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.kernels.specs import AdapterRows, LoraWeights, Matmul
from kvrelay.workers.models.linear import Linear
from kvrelay.workers.tensors.batch import Batch


class PassRows:
    """The adapters of the forward pass that is running. A model's layers share one, so a family need not pass it on."""

    __slots__ = ("_kept", "_logit_rows", "every", "kernels")

    kernels: Kernels
    every: AdapterRows | None  # None: no token has an adapter.

    def begin(self, kernels: Kernels, batch: Batch) -> None:
        self.kernels, self._logit_rows = kernels, batch.logit_rows
        self.every = None if batch.adapter_slots is None else AdapterRows(batch.adapter_slots)
        self._kept: AdapterRows | None = None

    def of(self, x: Tensor) -> AdapterRows:
        """`x` has a row for each token, or from the last attention on, for each that needs logits."""
        assert self.every
        if x.shape[0] == self.every.slots.shape[0]:
            return self.every
        if self._kept is None:
            self._kept = AdapterRows(self.every.slots.index_select(0, self._logit_rows))
        return self._kept


class AdaptedLinear(Linear):
    """The adapter sees the inputs as they come, whatever the base layer's format does with them."""

    __slots__ = ("_base", "_rows", "lora")

    def __init__(self, base: Linear, lora: LoraWeights, rows: PassRows) -> None:
        super().__init__(torch.empty(0))
        self._base, self.lora, self._rows = base, lora, rows

    def __call__(self, x: Tensor) -> Tensor:
        out, rows = self._base(x), self._rows
        if rows.every is None:
            return out
        return rows.kernels.add_lora(out.contiguous(), x.contiguous(), self.lora, rows.of(x))

    @property
    def matmul(self) -> Matmul:
        """The base product alone, for kernels that are given `lora` too."""
        return self._base.matmul
