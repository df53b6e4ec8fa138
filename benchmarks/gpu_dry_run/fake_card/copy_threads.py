"""The host tier's real threads on the fake card, where a copy ends only when the dry run lets it."""

import queue
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from unittest import mock

from torch import Tensor

from kvrelay.benchmarks.gpu_dry_run.fake_card.ledger import Ledger
from kvrelay.benchmarks.gpu_dry_run.fake_card.runtime import Stream, fake_tensors, side_stream
from kvrelay.benchmarks.gpu_dry_run.fake_card.tensors import StoppedError
from kvrelay.core.process.background import start_thread
from kvrelay.workers.engine.tiers.copies import Copier, Copy
from kvrelay.workers.offload import copier, host_memory

_PATIENCE_S = 60.0  # For one step, or for launching one copy. Only a deadlock takes so long.


class CopyThreads(Ledger):
    """The ledger of those threads. Its faults go to the model's."""

    def __init__(self, model: Ledger) -> None:
        super().__init__()
        self.faults, self.host = model.faults, model.host
        self._model = model
        self._streams: dict[str, Stream] = {}  # By thread.
        self._may_end = threading.Event()
        self._paused = threading.Semaphore(0)  # A copy waits for the card, or is over.
        self._ended = queue.Queue[bool]()  # False if its thread has died.

    @contextmanager
    def installed(self) -> Iterator[None]:
        host = self.host
        with (
            mock.patch.multiple(
                host_memory, map_pages=host.map_pages, free_ram=host.free_ram, total_ram=host.total_ram
            ),
            mock.patch.object(copier, "start_thread", lambda name, work: start_thread(name, partial(self._run, work))),
        ):
            yield

    @contextmanager
    def open(self, carrier: Copier, copies: Sequence[Copy], pool: Tensor) -> Iterator[None]:
        """The card finishes those copies only after the block, so nothing in it may need their end."""
        self.memory.allocation_of(pool)
        self._may_end.clear()
        try:
            for copy in copies:
                self._paused = threading.Semaphore(0)
                with self._model.measuring():
                    carrier.copy(copy, partial(self._end, type(copy).__name__))
                self._paused.acquire(timeout=_PATIENCE_S)
            yield
        finally:
            self._may_end.set()
        if not all(self._ended.get(timeout=_PATIENCE_S) for _ in copies):
            raise StoppedError
        if self.memory.reserved > self.memory.allocation_of(pool).size:
            self.fault("tier", "A copy allocates memory on the card")

    def wait(self, what: str) -> None:
        self.fault_here("tier", f"{what} is not asynchronous")

    def wait_for_stream(self, what: str) -> None:
        self._paused.release()
        if not self._may_end.wait(_PATIENCE_S):
            self.fault("tier", "The worker waits for a copy to end before it goes on with its steps")
            self._may_end.set()

    def launch(self, operands: Iterable[Tensor], indexed: Iterable[Tensor] = (), *, copy: bool = False) -> None:
        if not (copy and all(tensor.is_contiguous() for tensor in operands)):
            self.fault_here("tier", "A copy launches a kernel")
        if (stream := side_stream()) is None:
            self.fault_here("tier", "A copy runs on the model's stream")
            return
        stream.copies += 1
        self._streams[threading.current_thread().name] = stream
        if len({*self._streams.values()}) < len(self._streams):
            self.fault_here("tier", "Loads share a stream with stores, and so wait behind them")

    def _end(self, kind: str, failed: list[int]) -> None:
        if (stream := self._streams.get(threading.current_thread().name)) and stream.awaited < stream.copies:
            self.fault("tier", f"{kind} is reported as ended before its bytes have arrived")
        self._paused.release()
        self._ended.put(True)

    def _run(self, work: Callable[[], object]) -> None:
        try:
            with suppress(StoppedError), fake_tensors(self):
                work()
        except Exception as error:
            self.fault("error", f"A copy failed:\n{''.join(traceback.format_exception(error, limit=-4))}")
        self._paused.release()
        self._ended.put(False)
