"""Fetches all of a request's image URLs at once, within one bound on their bytes."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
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

    async def fetch(self, files: list[ImageFile], check_new: Callable[[], Awaitable[None]]) -> None:
        """`files` has the oldest first. Each gets its data or its fault. `check_new` runs once the new ones have."""
        self._received = dict.fromkeys(files, 0)
        self._on_held(_CONNECTION_BYTES * len(files))
        self._tasks = {file: asyncio.create_task(self._fetch(file)) for file in files}
        tasks = [*self._tasks.values(), asyncio.create_task(self._after_new(check_new))]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION)
        finally:
            ended = [task for task in tasks if not task.cancel() and not task.cancelled()]
            errors = [error for task in ended if (error := task.exception())]
        if errors:
            raise errors[0]

    async def _after_new(self, check: Callable[[], Awaitable[None]]) -> None:
        await asyncio.gather(*(task for file, task in self._tasks.items() if file.is_new))
        await check()

    async def _fetch(self, file: ImageFile) -> None:
        try:
            data = await fetch_image(file.url, self._domains, self._max_bytes, partial(self._count, file))
        except ImageFileError as error:
            self._drop(file, str(error))
            return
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
