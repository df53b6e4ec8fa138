"""The slow work that must end before a request's tokens can be computed: loading its adapter, and encoding its images.

Each kind has threads of its own, so no step waits for it. A failure there costs only the requests that need it.
"""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import inf
from threading import Event

from kvrelay.core.errors import StartupError
from kvrelay.core.images.files import ImageFileError
from kvrelay.core.protocol.wire import Adapter, Image
from kvrelay.workers.engine.scheduling.adapter_slots import AdapterLoad, LoadEnded
from kvrelay.workers.engine.step import Finish

logger = logging.getLogger(__name__)


class LoaderThreads:
    """The `AdapterLoader` of one rank. Each slot has a thread, so that a slow download holds up no other load."""

    def __init__(self, fill_slot: Callable[[int, Adapter], None], slots: int) -> None:
        self._fill_slot = fill_slot
        self._threads = ThreadPoolExecutor(max(1, slots), "adapters")

    def load(self, load: AdapterLoad, ended: LoadEnded) -> None:
        self._threads.submit(lambda: ended(self._try(load)))

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _try(self, load: AdapterLoad) -> str | None:
        try:
            self._fill_slot(*load)
        except Exception as error:  # Its text may name the server's folders, so the client does not get it.
            trace = not isinstance(error, StartupError)
            logger.error("The adapter %r could not be loaded: %s", load.adapter.name, error, exc_info=trace)
            return f"The adapter {load.adapter.name!r} could not be loaded. The server's log has the cause."
        return None


class _StoppedError(Exception):
    """Its text is for the client, if one is still there."""


class EncoderThread:
    def __init__(self, encode: Callable[[Image, Callable[[], None]], object], timeout_s: float = inf) -> None:
        """`encode` calls its second argument now and then, which raises to stop it."""
        self._encode = encode
        self._timeout_s = timeout_s
        self._unwanted = Event()
        self.thread = ThreadPoolExecutor(1, "images")

    def encode(self, image: Image, ended: Callable[[object | Finish], None]) -> None:
        """One at a time."""
        self._unwanted.clear()
        self.thread.submit(lambda: ended(self._try(image)))

    def stop(self) -> None:
        self._unwanted.set()

    def close(self) -> None:
        self.stop()
        self.thread.shutdown(wait=False, cancel_futures=True)

    def _try(self, image: Image) -> object | Finish:
        """The frontend has checked the file, so no failure here is the client's fault."""
        try:
            return self._encode(image, partial(self._check, time.monotonic() + self._timeout_s))
        except (ImageFileError, _StoppedError) as error:
            return Finish("error", f"An image could not be encoded. {error}")
        except Exception:
            logger.exception("An image could not be encoded.")
            return Finish("error", "An image could not be encoded. The server's log has the cause.")

    def _check(self, deadline: float) -> None:
        if self._unwanted.is_set():
            raise _StoppedError("It was given up.")
        if time.monotonic() > deadline:
            raise _StoppedError(f"It took more than --step-timeout-s ({self._timeout_s:g} s). Send a smaller one.")
