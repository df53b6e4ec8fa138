"""CUDA graphs for steps that only decode, where launching a few hundred kernels would cost more than running them."""

import time
from bisect import bisect_left

import torch
from torch import Tensor

from kvrelay.workers.batch import PackedStep, pack
from kvrelay.workers.models.model import Model
from kvrelay.workers.sequence import Step


def graph_sizes(max_num_seqs: int) -> list[int]:
    """The batch sizes to capture. A step is padded up to the next one, or runs eagerly above the last."""
    sizes = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32)]
    return sorted({min(size, max_num_seqs) for size in sizes})


class DecodeGraphs:
    def __init__(self, model: Model, pool: Tensor, max_num_seqs: int, max_model_len: int) -> None:
        self._model = model
        self._pool = pool
        self._block_size = pool.shape[4]
        self._sizes = graph_sizes(max_num_seqs)
        largest = self._sizes[-1]
        # Every graph reads its batch from one buffer, and leaves its logits in another.
        table_room = largest * -(-max_model_len // self._block_size) + 4
        room = len(pack([], self._block_size, largest).data) + table_room
        self._inputs = torch.zeros(room, dtype=torch.int32, device=pool.device)
        self._logits = pool.new_empty(largest, model.vocab_size)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        started = time.monotonic()
        memory = torch.cuda.graph_pool_handle()
        for size in reversed(self._sizes):  # The largest first, so that the others fit in its memory.
            self._capture(size, memory)
        self.capture_s = time.monotonic() - started

    def size_for(self, step: Step) -> int:
        """The size that the step must be padded to, or 0 if no graph can run it."""
        if len(step) <= self._sizes[-1] and all(c.samples and c.end - c.start == 1 for c in step):
            return self._sizes[bisect_left(self._sizes, len(step))]
        return 0

    def replay(self, padded: PackedStep) -> Tensor:
        """The step's logits are the first rows, and are valid until the next call."""
        self._load(torch.from_numpy(padded.data))
        self._graphs[len(padded.spans)].replay()
        return self._logits

    def _load(self, data: Tensor) -> None:
        self._inputs[: len(data)].copy_(data.pin_memory(), non_blocking=True)

    def _capture(self, size: int, memory: "torch.cuda._POOL_HANDLE") -> None:
        padding = pack([], self._block_size, size)  # Padding reads and writes no block.
        self._load(torch.from_numpy(padding.data))
        batch = padding.view(self._inputs)
        self._model.forward(batch, self._pool)  # Compiling and cuBLAS's set-up cannot be captured.
        self._graphs[size] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self._graphs[size], pool=memory, capture_error_mode="thread_local"):
            self._logits[:size].copy_(self._model.forward(batch, self._pool))
