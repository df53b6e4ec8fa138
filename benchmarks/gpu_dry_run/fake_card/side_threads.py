"""The real threads that load adapters and encode images, on the fake card. They take turns with the steps."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import partial
from typing import Any
from unittest import mock

from torch import Tensor

from kvrelay.benchmarks.gpu_dry_run.fake_card.ledger import Ledger
from kvrelay.benchmarks.gpu_dry_run.fake_card.runtime import Stream, fake_tensors, side_stream
from kvrelay.benchmarks.gpu_dry_run.fake_card.towers import KnownValues, TowerFunctions
from kvrelay.workers.loop import preparation

ADAPTERS, IMAGES = "adapters", "images"  # The threads' names, and their pools' in `Memory`.


class _SideLedger(Ledger):
    """Such a thread may wait, but only for a stream of its own. Its faults and its memory are the model's card's."""

    def __init__(self, model: Ledger, name: str) -> None:
        super().__init__()
        self.faults, self.host, self.memory = model.faults, model.host, model.memory
        self.streams: set[Stream] = set()
        self._who = f"The thread for {name}"

    def wait(self, what: str) -> None:
        if stream := side_stream():
            stream.awaited = stream.copies
        else:
            self.fault_here("stream", f"{self._who} waits for the model's stream")

    def wait_for_stream(self, what: str) -> None:
        pass

    def wait_for_card(self, what: str) -> None:
        self.fault_here("stream", f"{self._who} waits for the whole card")

    def launch(self, operands: Iterable[Tensor], indexed: Iterable[Tensor] = (), *, copy: bool = False) -> None:
        if stream := side_stream():
            stream.copies += 1
            self.streams.add(stream)
        else:
            self.fault_here("stream", f"{self._who} works on the model's stream")

    def check_ended(self) -> None:
        if any(stream.awaited < stream.copies for stream in self.streams):
            self.fault("stream", f"{self._who} reports its work before the card has done it")


class _SideThread(ThreadPoolExecutor):
    def __init__(self, model: Ledger, count: int, name: str) -> None:
        super().__init__(count, name)
        self._name, self._ledger = name, _SideLedger(model, name)

    def submit(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        """torch's cache keeps each stream's memory apart."""
        memory = self._ledger.memory
        before, memory.pool = (memory.pool, memory.peak), self._name
        wait([future := super().submit(self._run, partial(work, *args, **kwargs))])
        memory.pool, memory.peak = before
        self._ledger.check_ended()
        return future

    def _run(self, work: Callable[[], Any]) -> Any:
        with fake_tensors(self._ledger, KnownValues), TowerFunctions(self._ledger):
            return work()


@contextmanager
def side_threads(ledger: Ledger) -> Iterator[None]:
    with mock.patch.object(preparation, "ThreadPoolExecutor", partial(_SideThread, ledger)):
        yield
