"""CUDA graphs for small steps, where launching a few hundred kernels would cost more than running them.

A graph holds a whole forward pass, as attention's metadata is built on the device. Sampling has graphs of its own, so
that a grammar's mask or a penalty can come between the two.
"""

import time
from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kvrelay.workers.engine.step import Step
from kvrelay.workers.execution.inputs import Capacity, Shape, StepInputs
from kvrelay.workers.sampling.sampler import Sampler

DECODE_SIZES = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32)]
MIXED_SIZES = [16, 32, 48, *range(64, 513, 32)]  # Beyond these, the matmuls take longer than the host's launches.


class StepGraphs:
    """A step is padded up to the next size, or runs eagerly above the last."""

    def __init__(
        self, forward: Callable[[Shape], Tensor], inputs: StepInputs, sampler: Sampler, capacity: Capacity
    ) -> None:
        started = time.monotonic()
        rows = sorted({min(size, capacity.sequences) for size in DECODE_SIZES})
        tokens = sorted({min(size, capacity.tokens) for size in MIXED_SIZES})
        self._rows = rows
        self._decodes = [Shape(size, size, size, size) for size in rows]
        self._mixed = [Shape(size, min(size, rows[-1]), min(size, rows[-1]), 0) for size in tokens]
        self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._forwards: dict[Shape, torch.cuda.CUDAGraph] = {}
        self._samplings: dict[int, torch.cuda.CUDAGraph] = {}

        inputs.load(inputs.pack((), self._decodes[-1]))  # Padding reads and writes no block.
        # Outside the graphs' shared memory, where another graph's work could overwrite it.
        self._logits = forward(self._decodes[-1]).clone()
        # The largest first, so that the others fit in its memory.
        for shape in sorted(self._decodes + self._mixed, reverse=True):
            inputs.load(inputs.pack((), shape))
            self._forwards[shape] = self._capture(partial(self._keep_logits, forward, shape))
        for size in reversed(rows) if self._logits.shape[1] else ():  # Only the driver rank has logits.
            self._samplings[size] = self._capture(partial(sampler.draw, self._logits[:size]))
        self.capture_s = time.monotonic() - started

    def shape_for(self, step: Step) -> Shape | None:
        """What the step must be padded to, if a graph can run it."""
        if len(step) > self._rows[-1] or any(chunk.scored for chunk in step):
            return None
        tokens = sum([chunk.end - chunk.start for chunk in step])
        only_decodes = tokens == len(step) and all(chunk.samples for chunk in step)
        return next((it for it in (self._decodes if only_decodes else self._mixed) if it.tokens >= tokens), None)

    def forward(self, shape: Shape) -> Tensor:
        """The step's logits are the first rows, and are valid until the next call."""
        self._forwards[shape].replay()
        return self._logits

    def draw(self, rows: int) -> None:
        """`Sampler.draw` on at least so many rows of those logits."""
        self._samplings[self._rows[bisect_left(self._rows, rows)]].replay()

    def _keep_logits(self, forward: Callable[[Shape], Tensor], shape: Shape) -> None:
        self._logits[: shape.logits].copy_(forward(shape))

    def _capture(self, work: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Avoids `torch.cuda.graph`, which empties torch's cache and so frees the memory that the warm-up reserved."""
        work()  # Compiling and cuBLAS's set-up cannot be captured.
        torch.cuda.synchronize()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(pool=self._memory, capture_error_mode="thread_local")
            try:
                work()
            finally:
                graph.capture_end()
        return graph
