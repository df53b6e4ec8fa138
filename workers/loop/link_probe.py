"""Times reads from a peer's pool, by the path that a hand-off takes."""

import time
from collections.abc import Callable
from concurrent.futures import Future

from kvrelay.kvtransfer.handoff import Read
from kvrelay.kvtransfer.transport import Transport

_BYTES = 64 * 2**20
_READS = 4  # The first also connects, and a request's read may get ahead of another.


class Probe:
    """Every block is read into one scratch block outside the scheduler's pool, so it works when the pool is full."""

    def __init__(self, transport: Transport, scratch: int, block_bytes: int, call_soon: Callable[..., None]) -> None:
        self.result: Future[float] = Future()  # Bytes a second.
        self._transport = transport
        self._scratch = scratch
        self._block_bytes = block_bytes
        self._call_soon = call_soon
        self._seconds: list[float] = []

    def start(self, endpoint: bytes, peer_blocks: int) -> None:
        count = min(-(-_BYTES // self._block_bytes), peer_blocks)
        self._read = Read(-1, endpoint, list(range(count)), [self._scratch] * count)
        self._post()

    def _post(self) -> None:
        began = time.perf_counter()
        self._transport.read(self._read, lambda error: self._call_soon(self._go_on, time.perf_counter() - began, error))

    def _go_on(self, seconds: float, error: str | None) -> None:
        self._seconds.append(seconds)
        if error is not None:
            self.result.set_exception(ConnectionError(error))
        elif len(self._seconds) < _READS:
            self._post()
        else:
            self.result.set_result(len(self._read.local) * self._block_bytes / min(self._seconds))
