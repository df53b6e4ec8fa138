"""What the runner needs of a model."""

from typing import Protocol

from torch import Tensor

from kvrelay.workers.kernels.reference import Kernels
from kvrelay.workers.models.adapters.bank import AdapterBank
from kvrelay.workers.tensors.batch import Batch
from kvrelay.workers.tensors.kv_cache import KVPool, LayerState


class Model(Protocol):
    kernels: Kernels
    layer_states: list[LayerState]  # What the pool must hold. `KVPool.of_layer` takes an index into this.
    vocab_size: int
    capturable: bool  # Whether a CUDA graph can hold its forward pass.
    adapters: AdapterBank | None  # None: it has no slots.

    def tune(self, pool: KVPool, max_step_tokens: int, max_model_len: int) -> None:
        """Lets the kernels measure their options. `pool` shows only the layout, so one block is enough.

        It must run on the thread that will run the steps, as torch keeps cuDNN's execution plans for each thread. It
        keeps some memory, so it comes before the pool is sized.
        """

    def forward(self, batch: Batch, pool: KVPool) -> Tensor:
        """Writes the batch's state to the pool, and returns logits of shape [len(batch.logit_rows), vocab]."""
