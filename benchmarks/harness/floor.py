"""The least time that a workload could take with torch's libraries.

That is the model's matmuls alone, each by its fastest call, plus reading every step's KV once at the
measured bandwidth. The prompts are computed first, and then all the streams decode together.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from kvrelay.benchmarks.harness.load import Workload
from kvrelay.workers.tensors.torch_internals import onednn_matmul

Timer = Callable[[], float]  # Runs its work once, and returns the seconds.

_PROMPT_STEPS = {"cpu": (512, 2048), "cuda": (4096, 8192)}  # Tokens. Whichever is cheaper for each token counts.
_READ_BYTES = 2**30  # Far more than any cache.
_TRIES, _ENOUGH_S = 10, 1.0  # The best try counts. Work that takes long needs fewer.


@dataclass(frozen=True, slots=True)
class Parts:
    """In seconds."""

    prompt_matmuls: float
    decode_matmuls: float
    kv_reads: float

    @property
    def total(self) -> float:
        return self.prompt_matmuls + self.decode_matmuls + self.kv_reads


class Floor:
    """For a Llama-like `config.json`. It holds random weights of the model's full size."""

    def __init__(self, config: dict[str, Any], device: str, dtype: str) -> None:
        self._random = partial(torch.randn, device=device, dtype=getattr(torch, dtype))
        self._device = device
        hidden, inner, layers = config["hidden_size"], config["intermediate_size"], config["num_hidden_layers"]
        head_dim = config.get("head_dim") or hidden // config["num_attention_heads"]
        queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
        qkv, *others = (
            [self._random(shape).mul_(0.02) for _ in range(layers)]
            for shape in [(queries + 2 * keys, hidden), (hidden, queries), (2 * inner, hidden), (hidden, inner)]
        )
        head = self._random(config["vocab_size"], hidden).mul_(0.02)
        # Once the last layer has its KV, only the rows that sample go on.
        self._for_all_rows = [qkv, *(weights[:-1] for weights in others if layers > 1)]
        self._for_sampled_rows = [[*(weights[-1] for weights in others), head]]
        self._weight_bytes = sum(w.nbytes for weights in [qkv, *others, [head]] for w in weights)
        self._kv_bytes_a_token = 2 * layers * keys * head.itemsize

    def bandwidth(self) -> float:
        """Bytes a second: the better of a plain sum, and a one-row step's pass over the weights."""
        data = self._random(2**16).repeat(_READ_BYTES // 2**16 // self._random(1).itemsize)
        [sum_s] = _best([self._timer(data.sum)])
        return max(data.nbytes / sum_s, self._weight_bytes / self.step_seconds(1, 1))

    def parts(self, work: Workload, bandwidth: float) -> Parts:
        tokens, decodes = work.streams * work.input_tokens, work.output_tokens - 1
        sizes = {min(size, tokens) for size in _PROMPT_STEPS[self._device]}
        prompts = min(self.step_seconds(n, max(1, n // work.input_tokens)) * tokens / n for n in sizes)
        decode = decodes * self.step_seconds(work.streams, work.streams) if decodes else 0.0
        lengths = range(work.input_tokens, work.input_tokens + work.output_tokens)
        return Parts(prompts, decode, work.streams * sum(lengths) * self._kv_bytes_a_token / bandwidth)

    def step_seconds(self, rows: int, sampled_rows: int) -> float:
        """Each kind of matmul takes the layout that is faster for it."""
        groups = [(weights, rows) for weights in self._for_all_rows]
        groups += [(weights, sampled_rows) for weights in self._for_sampled_rows]
        can_pack = self._device == "cpu" and self._random(1).itemsize == 4 and torch.backends.mkldnn.is_available()
        layouts = [_plain, _packed] if can_pack else [_plain]
        seconds = _best([self._matmuls(layout, *group) for layout in layouts for group in groups])
        return sum(min(seconds[index :: len(groups)]) for index in range(len(groups)))

    def _matmuls(
        self, layout: Callable[[Tensor, Tensor], Callable[[], Any]], weights: list[Tensor], rows: int
    ) -> Timer:
        inputs = {depth: self._random(rows, depth) for depth in {weight.shape[1] for weight in weights}}
        calls = [layout(inputs[weight.shape[1]], weight) for weight in weights]

        def work() -> None:
            for call in calls:
                call()

        return self._timer(work)

    def _timer(self, work: Callable[[], object]) -> Timer:
        def on_cpu() -> float:
            started = time.perf_counter()
            work()
            return time.perf_counter() - started

        if self._device == "cpu":
            return on_cpu
        work()  # cuBLAS's set-up cannot be captured.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()

        def on_gpu(_inputs: object = work) -> float:  # The graph reads tensors that only `work` keeps alive.
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            return float(start.elapsed_time(end) / 1000)

        return on_gpu


def _plain(x: Tensor, weight: Tensor) -> Callable[[], Any]:
    return partial(functional.linear, x, weight)


def _packed(x: Tensor, weight: Tensor) -> Callable[[], Any]:
    return partial(onednn_matmul(weight, None, len(x)), x)


def _best(timers: list[Timer]) -> list[float]:
    """The timers take turns, so that none finds its own weights still in the cache."""
    tries: list[list[float]] = []
    while len(tries) < 2 or (len(tries) < _TRIES and sum(map(sum, tries)) < _ENOUGH_S):
        tries.append([timer() for timer in timers])
    return [min(column) for column in zip(*tries, strict=True)]
