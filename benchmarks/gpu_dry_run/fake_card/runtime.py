"""Stand-ins for `torch.cuda`: one card, with its streams, events and graphs."""

import threading
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial, partialmethod
from typing import Any, Self
from unittest import mock

import torch

from kvrelay.benchmarks.gpu_dry_run.fake_card.cards import FakeCard
from kvrelay.benchmarks.gpu_dry_run.fake_card.ledger import Cost, Ledger
from kvrelay.benchmarks.gpu_dry_run.fake_card.memory import Allocation
from kvrelay.benchmarks.gpu_dry_run.fake_card.tensors import CudaAsMeta, FakeOperators, record_stream

_current = threading.local()  # Its `ledger`, and its `stream`, which is None or missing on the default stream.


class Stream:
    """Only the work of threads other than the model's is counted."""

    device = torch.device("cuda", 0)

    def __init__(self, ledger: Ledger, *args: Any, **kwargs: Any) -> None:
        self.copies = 0
        self.awaited = 0  # How many of those are known to have ended.
        self._ledger = ledger

    def synchronize(self) -> None:
        _own(self._ledger).wait_for_stream("A stream's synchronize()")
        self.awaited = self.copies

    def wait_stream(self, other: "Stream") -> None:
        if other.copies and not self.copies:
            self._ledger.fault_here("tier", "The model's stream waits for another thread's")

    def wait_event(self, event: "_Event") -> None:
        event.wait(self)


class _Event:
    """A Triton kernel takes a millisecond and torch's operators none, so start-up also takes the libraries' paths."""

    def __init__(self, ledger: Ledger, *args: Any, **kwargs: Any) -> None:
        self._ledger = ledger
        self._at = self._copies = self._replays = 0
        self._stream = Stream(ledger)

    def record(self, stream: Stream | None = None) -> None:
        self._stream = stream or _current_stream(self._ledger)
        self._at, self._copies = self._ledger.triton_launches, self._stream.copies
        self._replays = self._ledger.replays

    def elapsed_time(self, end: Self) -> float:
        return end._at - self._at + 0.001

    def synchronize(self) -> None:
        ledger = _own(self._ledger)
        if not (ledger.reads_drafts and ledger.replays > self._replays):
            ledger.wait_for_stream("An event's synchronize()")
        self._stream.awaited = max(self._stream.awaited, self._copies)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or _current_stream(self._ledger)).wait_stream(self._stream)


def side_stream() -> Stream | None:
    """This thread's stream, unless that is the default one, on which the steps run."""
    return getattr(_current, "stream", None)


def _current_stream(ledger: Ledger, device: object = None) -> Stream:
    return side_stream() or Stream(ledger)


def _own(ledger: Ledger) -> Ledger:
    """This thread's, if it has one."""
    return getattr(_current, "ledger", None) or ledger


class _Graph:
    """A replay costs what the capture launched."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._cost = Cost()
        self._capture = ExitStack()
        self._borrowed: list[Allocation] = []  # What it refers to outside any graph's memory.

    def capture_begin(self, pool: Hashable = None, capture_error_mode: str = "global") -> None:
        ledger = self._ledger
        if side_stream() is None:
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
        self._ledger.replays += 1


class _HostGenerator(torch.Generator):
    def __new__(cls, device: object = None) -> Self:
        return super().__new__(cls)

    def __init__(self, device: object = None) -> None:
        pass


@contextmanager
def _on_stream(stream: Stream | None) -> Iterator[None]:
    before, _current.stream = side_stream(), stream
    try:
        yield
    finally:
        _current.stream = before


@contextmanager
def _capturing(ledger: Ledger, graph: _Graph, pool: Hashable = None, **_: Any) -> Iterator[None]:
    """`torch.cuda.graph`, which empties the cache first."""
    ledger.wait("torch.cuda.graph")
    ledger.memory.empty_cache()
    with _on_stream(Stream(ledger)):
        graph.capture_begin(pool)
        try:
            yield
        finally:
            graph.capture_end()


@contextmanager
def fake_tensors(ledger: Ledger, operators: type[FakeOperators] = FakeOperators) -> Iterator[None]:
    """Makes CUDA tensors fake, on this thread only."""
    before, _current.ledger = getattr(_current, "ledger", None), ledger
    try:
        with CudaAsMeta(ledger), operators(ledger):
            yield
    finally:
        _current.ledger = before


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
        "synchronize": lambda device=None: _own(ledger).wait_for_card("torch.cuda.synchronize()"),
        "current_stream": partial(_current_stream, ledger),
        "default_stream": lambda device=None: Stream(ledger),
        "device": nullcontext,
        "cudart": lambda: ledger.host,
        "is_current_stream_capturing": lambda: ledger.captured is not None,
        "stream": _on_stream,
        "graph": partial(_capturing, ledger),
        "graph_pool_handle": object,
        "Stream": _bound(Stream, ledger),
        "Event": _bound(_Event, ledger),
        "CUDAGraph": _bound(_Graph, ledger),
    }
    with (
        mock.patch.multiple(torch.cuda, **stand_ins),
        mock.patch.object(torch, "Generator", _HostGenerator),
        mock.patch.object(torch.Tensor, "record_stream", record_stream),
        fake_tensors(ledger),
    ):
        yield ledger


def _bound(kind: type, ledger: Ledger) -> type:
    """A class and not a `partial`, as modules that are imported later name it in annotations."""
    return type(kind.__name__, (kind,), {"__init__": partialmethod(kind.__init__, ledger)})  # type: ignore[misc]
