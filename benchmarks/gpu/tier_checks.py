"""Checks the host and disk tiers: their bytes, their speed beside a plain copy, and what they cost the steps."""

import random
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from statistics import median
from typing import Any

import torch

from kvrelay.benchmarks.gpu.server_checks import SMALL
from kvrelay.benchmarks.gpu.setup import Setup
from kvrelay.benchmarks.gpu.steps import Parts
from kvrelay.benchmarks.harness.client.endpoint import fetch
from kvrelay.benchmarks.harness.load import completion
from kvrelay.core.protocol.wire import SamplingParams
from kvrelay.workers.engine.step import Step
from kvrelay.workers.engine.tiers.copies import Copy, File, FromDisk, ToDevice, ToDisk, ToHost
from kvrelay.workers.startup.warmup import made_up_sequences
from kvrelay.workers.startup.worker import Worker

_BLOCKS = 256  # In each copy. The pool's first quarter is the source, its second the target, and steps use its end.
_ROWS, _CONTEXT_TOKENS = 16, 200
_TIMED_STEPS, _ROUNDS = 100, 5
_PROMPT_BLOCKS, _SERVED_POOL = 32, 48  # One prompt evicts most of another.


class _Bench:
    """Orders copies as the engine would, of a worker whose loop is not running."""

    def __init__(self, worker: Worker) -> None:
        self._rank = worker.rank
        self._pool = worker.runner.pool.blocks
        self._step = self._rank.submit(self._make_step).result()
        self._sources, self._targets = _scattered(0), _scattered(_BLOCKS)
        self._slots, self._other_slots = _scattered(0), _scattered(_BLOCKS)
        self._to_host = ToHost(0, self._sources, self._slots)
        self._to_device = ToDevice(0, self._slots, self._targets)

    def through_the_host(self) -> str:
        return self._round_trip(self._to_host, self._to_device)

    def through_the_disk(self) -> str:
        written, read = (
            [File(index.to_bytes(16), 0, [slot]) for index, slot in enumerate(slots)]
            for slots in (self._slots, self._other_slots)
        )
        back = ToDevice(0, self._other_slots, self._targets)
        return self._round_trip(self._to_host, ToDisk(0, written, [], []), FromDisk(0, read), back)

    @torch.inference_mode()
    def speed(self, *, to_host: bool) -> str:
        on_device, in_a_row = self._pool[:_BLOCKS], list(range(_BLOCKS))
        on_host = torch.zeros(on_device.shape, dtype=torch.uint8, pin_memory=on_device.is_cuda)
        plain = partial(on_host.copy_, on_device) if to_host else partial(on_device.copy_, on_host)
        scattered, joined = (
            (self._to_host, ToHost(0, in_a_row, in_a_row))
            if to_host
            else (self._to_device, ToDevice(0, in_a_row, in_a_row))
        )
        works = partial(self._copy, scattered), partial(self._copy, joined), plain
        apart, together, floor = (on_device.nbytes / _best_seconds(work) / 1e9 for work in works)
        text = f"{apart:.1f} GB/s scattered and {together:.1f} in a row, beside {floor:.1f} for one plain copy"
        # Not a speed target. It catches a tier whose memory is not pinned.
        assert together > floor / 2 or not on_device.is_cuda, text
        return f"{text} of {on_device.nbytes / 2**20:g} MiB{' with pinned memory' * on_device.is_cuda}"

    def step_time(self) -> str:
        def timed(*copies: Copy) -> str:
            with _repeating(*(partial(self._copy, copy) for copy in copies)):
                times = self._rank.submit(self._time_steps).result()
            return f"{median(times) * 1000:.2f} ms (at most {max(times) * 1000:.2f})"

        timed()  # A warm-up.
        loads = ToDevice(0, self._other_slots, self._targets)
        return (
            f"{_ROWS} decodes take {timed()} alone, {timed(self._to_host)} beside copies to the host, "
            f"{timed(loads)} beside copies to the device, and {timed(self._to_host, loads)} beside both"
        )

    @torch.inference_mode()
    def _round_trip(self, *copies: Copy) -> str:
        pool, expected = self._pool, self._tokens()

        def step() -> None:
            assert self._tokens() == expected, "a step beside the copies gave other tokens"

        for _ in range(_ROUNDS):
            pool[: 2 * _BLOCKS].random_(256)
            sent = pool[self._sources]
            if pool.is_cuda:  # The tier's streams do not wait for this one.
                torch.cuda.synchronize()
            with _repeating(step):
                for copy in copies:
                    self._copy(copy)
            wrong = int((pool[self._targets] != sent).any(dim=1).sum())
            assert not wrong, f"{wrong} of {_BLOCKS} blocks came back changed"
        return f"{_ROUNDS * _BLOCKS} blocks came back bit for bit, and the steps beside them kept their tokens"

    def _copy(self, copy: Copy) -> None:
        assert self._rank.copier is not None
        self._rank.copier.copy(copy, (ended := Future[list[int]]()).set_result)
        failed = ended.result(60)
        assert not failed, f"{type(copy).__name__} failed for {len(failed)} files"

    def _make_step(self) -> Step:
        runner = self._rank.runner
        sequences = made_up_sequences([_CONTEXT_TOKENS] * _ROWS, runner)
        for sequence in sequences:
            sequence.request.params = SamplingParams(1, temperature=0)
            runner.run((sequence.chunk(0, _CONTEXT_TOKENS - 1, False),))
        return tuple(sequence.chunk(_CONTEXT_TOKENS - 1, _CONTEXT_TOKENS, True) for sequence in sequences)

    def _tokens(self) -> object:
        return self._rank.submit(lambda: self._rank.runner.run(self._step).outcomes).result()

    def _time_steps(self) -> list[float]:
        """One at a time, so each includes its launch and its own copies in and out."""
        return [_seconds(partial(self._rank.runner.run, self._step)) for _ in range(_TIMED_STEPS)]


def check_tiers(setup: Setup) -> Parts:
    yield "a prompt from the host", partial(_check_served, setup.changed(SMALL if setup.on_gpu else {}, "float32"))
    tiers = {"kv_host_blocks": 2 * _BLOCKS, "kv_disk_dir": str(setup.folder / "kv")}
    with closing(setup.start_worker(4 * _BLOCKS, max_num_seqs=_ROWS, **tiers)) as worker:
        bench = _Bench(worker)
        yield "through the host", bench.through_the_host
        yield "through the disk", bench.through_the_disk
        yield "to the host", partial(bench.speed, to_host=True)
        yield "to the device", partial(bench.speed, to_host=False)
        yield "a decode step", bench.step_time


def _check_served(setup: Setup) -> str:
    """In float32, so that a hit changes no token. On a GPU the tier is the default one, of four pools."""
    tier = [] if setup.on_gpu else ["--kv-host-blocks", str(4 * _SERVED_POOL)]
    first, *others = setup.prompts("tiers", 3, 16 * _PROMPT_BLOCKS + 1)

    def ask(prompt: list[int]) -> Any:
        return fetch(server.url, "completions", completion(prompt, 32) | {"logprobs": 0})

    with setup.serve("--prefill", "0", "--disagg", "never", "--kv-blocks", str(_SERVED_POOL), *tier) as server:
        computed = ask(first)
        for prompt in others:  # They take more than the whole pool, so the device keeps nothing of the first.
            ask(prompt)
        loaded = ask(first)
    found = loaded["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert found == len(first) - 1, f"{found} tokens came back from the host, of {len(first) - 1}"
    (ours,), (theirs,) = loaded["choices"], computed["choices"]
    assert ours["token_ids"] == theirs["token_ids"], f"{ours['token_ids']} came, for {theirs['token_ids']}"
    pairs = zip(ours["logprobs"]["token_logprobs"], theirs["logprobs"]["token_logprobs"], strict=True)
    error = max(abs(a - b) for a, b in pairs)
    assert error < 1e-3, f"logprobs differ by {error:.4f}"
    return f"{found} tokens came back, and gave the same {len(ours['token_ids'])} tokens, logprobs within {error:.5f}"


@contextmanager
def _repeating(*works: Callable[[], object]) -> Iterator[None]:
    """Runs each on a thread of its own, again and again, from before the block until its end."""
    is_over, has_begun = threading.Event(), threading.Barrier(len(works) + 1)

    def repeat(work: Callable[[], object]) -> None:
        has_begun.wait()
        work()
        while not is_over.is_set():
            work()

    with ThreadPoolExecutor(max(1, len(works))) as threads:
        runs = [threads.submit(repeat, work) for work in works]
        has_begun.wait()
        try:
            yield
        finally:
            is_over.set()
        for run in runs:
            run.result()


def _scattered(first: int) -> list[int]:
    return random.sample(range(first, first + _BLOCKS), _BLOCKS)


def _best_seconds(work: Callable[[], object]) -> float:
    return min(_seconds(work) for _ in range(_ROUNDS))


def _seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began
