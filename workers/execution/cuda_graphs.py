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
from kvrelay.workers.execution.inputs import Shape, StepInputs
from kvrelay.workers.sampling.sampler import Sampler

DECODE_SIZES = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 513, 32)]
MIXED_SIZES = [16, 32, 48, *range(64, 513, 32)]  # Beyond these, the matmuls take longer than the host's launches.
VERIFY_SIZES = [4, 8, 16, 32, 48, *range(64, 513, 32)]


Recorder = Callable[[Callable[[], None]], torch.cuda.CUDAGraph]


class SizedGraphs:
    """A graph of some work for each of the decode sizes."""

    def __init__(self, record: Recorder, most_rows: int, work: Callable[[int], None]) -> None:
        self._sizes = _up_to(DECODE_SIZES, most_rows)
        self._graphs = {size: record(partial(work, size)) for size in reversed(self._sizes)}

    def replay(self, rows: int) -> None:
        """On at least so many rows."""
        self._graphs[self._sizes[bisect_left(self._sizes, rows)]].replay()


class StepGraphs:
    """A step is padded up to the next size, or runs eagerly above the last."""

    def __init__(
        self,
        forward: Callable[[Shape], Tensor],
        inputs: StepInputs,
        sampler: Sampler,
        capture_others: Callable[[Recorder], None] | None = None,
    ) -> None:
        started, capacity = time.monotonic(), inputs.capacity
        rows = _up_to(DECODE_SIZES, capacity.sequences)
        self._most_sequences = most = rows[-1]
        self._decodes = [Shape(size, size, size, size) for size in rows]
        self._mixed = [
            Shape(size, min(size, most), min(size, most), 0) for size in _up_to(MIXED_SIZES, capacity.tokens)
        ]
        verified = _up_to(VERIFY_SIZES, capacity.verified_rows) if capacity.verified_rows > 1 else []
        self._verifying = [Shape(size, min(size - 1, most), size, 0, verifies=True) for size in verified]
        self._memory, self._stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream()
        self._forwards: dict[Shape, torch.cuda.CUDAGraph] = {}

        shapes = sorted(self._decodes + self._mixed + self._verifying, reverse=True)
        widest = max([self._decodes[-1], *self._verifying], key=lambda shape: shape.logits)
        inputs.extras.load({}, ())
        inputs.load(inputs.pack((), widest))  # Padding reads and writes no block.
        # Outside the graphs' shared memory, where another graph's work could overwrite it.
        self._logits = forward(widest).clone()
        for shape in shapes:  # The largest first, so that the others fit in its memory.
            inputs.load(inputs.pack((), shape))
            self._forwards[shape] = self._capture(partial(self._keep_logits, forward, shape))
        if self._logits.shape[1]:  # Only the driver rank has logits.
            self._samplings = SizedGraphs(self._capture, widest.logits, lambda size: sampler.draw(self._logits[:size]))
        if capture_others:
            capture_others(self._capture)
        self.capture_s = time.monotonic() - started

    def shape_for(self, step: Step) -> Shape | None:
        """What the step must be padded to, if a graph can run it."""
        if len(step) > self._most_sequences or any(chunk.scored or chunk.images for chunk in step):
            return None
        tokens = sum([chunk.end - chunk.start for chunk in step])
        if drafts := sum([chunk.lookahead for chunk in step]):
            shapes = self._verifying
        else:
            shapes = self._decodes if tokens == len(step) and all(chunk.samples for chunk in step) else self._mixed
        return next((it for it in shapes if it.tokens >= tokens + drafts), None)

    def forward(self, shape: Shape) -> Tensor:
        """The step's logits are the first rows, and are valid until the next call."""
        self._forwards[shape].replay()
        return self._logits

    def draw(self, rows: int) -> None:
        """`Sampler.draw` on at least so many rows of those logits."""
        self._samplings.replay(rows)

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


def _up_to(sizes: list[int], most: int) -> list[int]:
    return sorted({min(size, most) for size in sizes})
