"""Stand-ins for `torch.cuda`: one card, with its streams, events and graphs."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial, partialmethod
from typing import Any, Self
from unittest import mock

import torch

from kvrelay.benchmarks.gpu_dry_run.cards import FakeCard
from kvrelay.benchmarks.gpu_dry_run.ledger import Cost, Ledger
from kvrelay.benchmarks.gpu_dry_run.memory import Allocation
from kvrelay.benchmarks.gpu_dry_run.tensors import CudaAsMeta, FakeOperators

_current = threading.local()  # Its `stream` is None or missing on the default stream.


class _Event:
    """A Triton kernel takes a millisecond and torch's operators none, so start-up also takes the libraries' paths."""

    def __init__(self, ledger: Ledger, *args: Any, **kwargs: Any) -> None:
        self._ledger = ledger
        self._at = 0

    def record(self, stream: object = None) -> None:
        self._at = self._ledger.triton_launches

    def elapsed_time(self, end: Self) -> float:
        return end._at - self._at + 0.001

    def synchronize(self) -> None:
        self._ledger.wait("An event's synchronize()")


class _Stream:
    def __init__(self, ledger: Ledger, *args: Any, **kwargs: Any) -> None:
        self._ledger = ledger

    def synchronize(self) -> None:
        self._ledger.wait("A stream's synchronize()")


class _Graph:
    """A replay costs what the capture launched."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._cost = Cost()
        self._capture = ExitStack()
        self._borrowed: list[Allocation] = []  # What it refers to outside any graph's memory.

    def capture_begin(self, pool: Hashable = None, capture_error_mode: str = "global") -> None:
        ledger = self._ledger
        if getattr(_current, "stream", None) is None:
            ledger.fault_here("graph", "A graph is captured on the default stream")
        ledger.captured, ledger.memory.pool = {}, pool or object()
        self._cost = self._capture.enter_context(ledger.measuring())

    def capture_end(self) -> None:
        ledger = self._ledger
        assert ledger.captured is not None
        self._capture.close()
        self._borrowed = [allocation for allocation in ledger.captured.values() if allocation.pool is None]
        ledger.captured = ledger.memory.pool = None

    def replay(self) -> None:
        if any(allocation.freed for allocation in self._borrowed):
            self._ledger.fault_here("graph", "A graph uses a tensor that was freed after its capture")
        self._ledger.cost.include(replace(self._cost, calls=1))


class _HostGenerator(torch.Generator):
    def __new__(cls, device: object = None) -> Self:
        return super().__new__(cls)

    def __init__(self, device: object = None) -> None:
        pass


@contextmanager
def _on_stream(stream: _Stream | None) -> Iterator[None]:
    before, _current.stream = getattr(_current, "stream", None), stream
    try:
        yield
    finally:
        _current.stream = before


@contextmanager
def _capturing(ledger: Ledger, graph: _Graph, pool: Hashable = None, **_: Any) -> Iterator[None]:
    """`torch.cuda.graph`, which empties the cache first."""
    ledger.wait("torch.cuda.graph")
    ledger.memory.empty_cache()
    with _on_stream(_Stream(ledger)):
        graph.capture_begin(pool)
        try:
            yield
        finally:
            graph.capture_end()


@contextmanager
def fake_tensors(ledger: Ledger) -> Iterator[None]:
    """Makes CUDA tensors fake, on this thread only."""
    with CudaAsMeta(ledger), FakeOperators(ledger):
        yield


@contextmanager
def fake_cuda(card: FakeCard) -> Iterator[Ledger]:
    """Any other thread that uses the card must enter `fake_tensors` itself."""
    ledger = Ledger()
    memory = ledger.memory
    stand_ins: dict[str, Any] = {
        "is_available": lambda: True,
        "current_device": lambda: 0,
        "get_device_properties": lambda device=None: card,
        "get_device_capability": lambda device=None: (card.major, card.minor),
        "mem_get_info": lambda device=None: (card.total_memory - memory.reserved, card.total_memory),
        "empty_cache": memory.empty_cache,
        "synchronize": lambda device=None: ledger.wait("torch.cuda.synchronize()"),
        "current_stream": partial(_Stream, ledger),
        "is_current_stream_capturing": lambda: ledger.captured is not None,
        "stream": _on_stream,
        "graph": partial(_capturing, ledger),
        "graph_pool_handle": object,
        "Stream": _bound(_Stream, ledger),
        "Event": _bound(_Event, ledger),
        "CUDAGraph": _bound(_Graph, ledger),
    }
    with (
        mock.patch.multiple(torch.cuda, **stand_ins),
        mock.patch.object(torch, "Generator", _HostGenerator),
        fake_tensors(ledger),
    ):
        yield ledger


def _bound(kind: type, ledger: Ledger) -> type:
    """A class and not a `partial`, as modules that are imported later name it in annotations."""
    return type(kind.__name__, (kind,), {"__init__": partialmethod(kind.__init__, ledger)})  # type: ignore[misc]
