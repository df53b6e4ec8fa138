"""The slow work that must end before a request's tokens can be computed: loading its adapter, and encoding its images.

Each kind has a thread of its own, so no step waits for it. A failure there costs only the requests that need it.
"""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from kvrelay.core.errors import StartupError
from kvrelay.core.images.files import ImageFileError
from kvrelay.core.protocol.wire import Adapter, Image
from kvrelay.workers.engine.scheduling.adapter_slots import AdapterLoad, LoadEnded
from kvrelay.workers.engine.step import Finish

logger = logging.getLogger(__name__)


class LoaderThread:
    """The `AdapterLoader` of one rank."""

    def __init__(self, fill_slot: Callable[[int, Adapter], None]) -> None:
        self._fill_slot = fill_slot
        self._thread = ThreadPoolExecutor(1, "adapters")

    def load(self, load: AdapterLoad, ended: LoadEnded) -> None:
        self._thread.submit(lambda: ended(self._try(load)))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _try(self, load: AdapterLoad) -> str | None:
        try:
            self._fill_slot(*load)
        except Exception as error:  # Its text may name the server's folders, so the client does not get it.
            trace = not isinstance(error, StartupError)
            logger.error("The adapter %r could not be loaded: %s", load.adapter.name, error, exc_info=trace)
            return f"The adapter {load.adapter.name!r} could not be loaded. The server's log has the cause."
        return None


class EncoderThread:
    def __init__(self, encode: Callable[[Image], object]) -> None:
        self._encode = encode
        self.thread = ThreadPoolExecutor(1, "images")

    def encode(self, image: Image, ended: Callable[[object | Finish], None]) -> None:
        self.thread.submit(lambda: ended(self._try(image)))

    def close(self) -> None:
        self.thread.shutdown(wait=False, cancel_futures=True)

    def _try(self, image: Image) -> object | Finish:
        try:
            return self._encode(image)
        except ImageFileError as error:
            return Finish("error", f"An image could not be encoded: {error}", is_invalid=True)
        except Exception:
            logger.exception("An image could not be encoded.")
            return Finish("error", "An image could not be encoded. The server's log has the cause.")
