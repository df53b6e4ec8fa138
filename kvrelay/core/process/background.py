"""Work that runs beside a process's main job. If it raises, the process is no longer healthy."""

import asyncio
import logging
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import Any

from kvrelay.core.process.tracebacks import without_messages

logger = logging.getLogger(__name__)

failure: Future[str] = Future()  # Says what was the first to die in this process.


def start_task(name: str, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    def ended(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            _fail(name, error)

    task = asyncio.get_running_loop().create_task(work, name=name)
    task.add_done_callback(ended)
    return task


def start_thread(name: str, work: Callable[[], object]) -> threading.Thread:
    def run() -> None:
        try:
            work()
        except BaseException as error:
            _fail(name, error)

    (thread := threading.Thread(target=run, name=name, daemon=True)).start()
    return thread


def check() -> None:
    """For a health check."""
    if failure.done():
        raise RuntimeError(failure.result())


def _fail(name: str, error: BaseException) -> None:
    logger.error("The background task %r has died.\n%s", name, without_messages(error))
    with suppress(InvalidStateError):
        failure.set_result(f"its background task {name!r} died of {type(error).__name__}")
