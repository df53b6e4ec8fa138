"""Fetches all of a request's image URLs at once, within one bound on their bytes."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial

from kvrelay.core.images.fetch import fetch_image
from kvrelay.core.images.files import ImageFileError
from kvrelay.frontend.preprocessing.images.checks import ImageFile

_CONNECTION_BYTES = 2**18  # Its buffers. By this, the memory budget also bounds a frontend's connections.


class Downloads:
    """Past `max_bytes` in all, the oldest images give way. `on_held` gets the memory in use, and may raise."""

    def __init__(self, domains: Sequence[str], max_bytes: int, on_held: Callable[[int], None]) -> None:
        self._domains = domains
        self._max_bytes = max_bytes
        self._on_held = on_held
        self._tasks: dict[ImageFile, asyncio.Task[None]] = {}
        self._received: dict[ImageFile, int] = {}

    async def fetch(self, files: list[ImageFile]) -> None:
        """`files` has the oldest first. Each gets its data or its fault."""
        self._received = dict.fromkeys(files, 0)
        self._on_held(_CONNECTION_BYTES * len(files))
        self._tasks = {file: asyncio.create_task(self._fetch(file)) for file in files}
        try:
            await asyncio.wait(self._tasks.values(), return_when=asyncio.FIRST_EXCEPTION)
        finally:
            ended = [task for task in self._tasks.values() if not task.cancel() and not task.cancelled()]
            errors = [error for task in ended if (error := task.exception())]
        if errors:
            raise errors[0]

    async def _fetch(self, file: ImageFile) -> None:
        try:
            data = await fetch_image(file.url, self._domains, self._max_bytes, partial(self._count, file))
        except ImageFileError as error:
            self._drop(file, str(error))
            return
        self._count(file, len(data) - self._received[file])  # It may have been compressed.
        if not file.fault:
            file.data = data

    def _count(self, file: ImageFile, size: int) -> None:
        if not file.fault:
            self._received[file] += size
        while (total := sum(self._received.values())) > self._max_bytes:
            oldest = next(it for it, received in self._received.items() if received)
            self._drop(oldest, f"The request's image URLs hold more than {self._max_bytes:,} bytes in all.")
            self._tasks[oldest].cancel()
        self._on_held(total + _CONNECTION_BYTES * len(self._received))

    def _drop(self, file: ImageFile, cause: str) -> None:
        self._received[file] = 0
        file.fail(cause)
