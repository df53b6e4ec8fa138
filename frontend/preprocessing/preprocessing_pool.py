"""Where a request's CPU work runs: on the event loop if it is quick, or else on threads kept for its kind.

Cancelling a caller drops its work if that is waiting, and stops it if it is running.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

from kvrelay.core.process.cancellation import Cancellation, WorkTooLarge
from kvrelay.core.protocol.wire import DEFAULT_FLOW, Flow
from kvrelay.frontend.grammar.compile_check import GrammarCheck, GrammarPendingError, without_waiting
from kvrelay.frontend.grammar.helper_pool import MAX_PROCESSES
from kvrelay.frontend.preprocessing.fair_gate import FairGate
from kvrelay.frontend.preprocessing.images.checks import FileChecker, ImageFile
from kvrelay.frontend.preprocessing.images.downloads import Downloads
from kvrelay.frontend.preprocessing.images.pending import (
    Files,
    ImagesPendingError,
    NeedsThreadError,
    PendingImages,
    keeping,
)


class _Parsed(Protocol):
    @property
    def is_quick_to_preprocess(self) -> bool: ...


B = TypeVar("B", bound=_Parsed)
T = TypeVar("T")

_INLINE_BYTES = 2048
_INLINE_PER_ITERATION = 16  # Of the event loop. A burst that took one turn would stop every stream for seconds.
_SMALL_BYTES = 2**16
_LARGE_BYTES = 2**20
_LARGE_GRAMMAR_BYTES = 2**14
_LARGE_LOGPROBS = 2**17
_LARGE_PIXELS = 2**23  # A 4K screenshot has fewer.


class _Threads:
    def __init__(self, name: str, threads: int, *, takes_large: bool = True) -> None:
        self._threads = ThreadPoolExecutor(threads, name)
        self._takes_large = takes_large
        self._gate = FairGate(threads)

    async def run(self, work: Callable[[], T], flow: Flow = DEFAULT_FLOW, size: int = 1) -> T:
        await self._gate.acquire(flow, size)
        try:
            return await self._run(work)
        finally:
            self._gate.release()

    async def _run(self, work: Callable[[], T]) -> T:
        # In a list, because the executor keeps what was cancelled until its turn comes, and this holds the body.
        cancellation, waiting = Cancellation(self._takes_large), [work]
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._threads, lambda: cancellation.run(waiting.pop())
            )
        finally:
            cancellation.is_requested = True
            waiting.clear()


@dataclass(slots=True)
class _SharedCheck:
    task: asyncio.Task[object]
    waiters: int = 0


class PreprocessingPool:
    """Bodies wait unparsed, as bytes take the least memory. The frontend's memory budget bounds the queues.

    Tenants take turns by their weights and classes.
    """

    def __init__(self, *, inline: bool) -> None:
        self.inline = inline  # False for a tokenizer that is too slow for the event loop.
        self._inline_slots = FairGate(_INLINE_PER_ITERATION)
        self._small = _Threads("preprocess-small", 4, takes_large=False)
        self._medium = _Threads("preprocess-medium", 4, takes_large=False)
        self._large = _Threads("preprocess-large", 1)  # Each may take seconds, and many times its size in memory.
        self._replies = _Threads("reply", 2)  # Finished replies never wait behind new requests.
        self._large_replies = _Threads("reply-large", 1)
        self._grammars = _Threads("grammar", MAX_PROCESSES)  # Only new grammars wait behind a slow one.
        self._large_grammars = _Threads("grammar-large", MAX_PROCESSES // 2)  # Half, so that small ones find a process.
        # These threads bound the memory for pixels.
        self._images = _Threads("image", 2)
        self._large_images = _Threads("image-large", 1)
        self._checks: dict[tuple[object, bytes], _SharedCheck] = {}

    async def preprocess(
        self,
        raw: bytes,
        parse: Callable[[bytes], B],
        work: Callable[[B], T],
        while_waiting: Callable[[], AbstractContextManager[object]] = nullcontext,
        flow: Flow = DEFAULT_FLOW,
        on_held: Callable[[int], None] = lambda size: None,
    ) -> T:
        """`while_waiting` is entered only if the work leaves the event loop.

        `on_held` gets the bytes that the request holds while it waits for its images, and may raise.
        """
        files: Files = {}

        def whole() -> T:
            with keeping(files):
                return work(parse(raw))

        def attempt() -> tuple[T] | GrammarCheck | PendingImages:
            try:
                with without_waiting():
                    return (whole(),)
            except GrammarPendingError as pending:
                return pending.check
            except ImagesPendingError as unsettled:
                return unsettled.pending

        if self.inline and len(raw) <= _INLINE_BYTES:
            await self._inline_slots.acquire(flow, _INLINE_BYTES)
            asyncio.get_running_loop().call_soon(self._inline_slots.release)
            if (body := parse(raw)).is_quick_to_preprocess:
                try:
                    return work(body)
                except NeedsThreadError:  # A tiny file can have many pixels.
                    pass
        with while_waiting():
            while isinstance(outcome := await self.run(attempt, len(raw), flow), PendingImages):
                await self._settle(outcome, len(raw) + sum(len(file.data) for file in files.values()), on_held, flow)
            if isinstance(outcome, tuple):
                return outcome[0]
            await self._share(outcome, flow)
            return await self.run(whole, len(raw), flow)

    async def run(self, work: Callable[[], T], size: int, flow: Flow = DEFAULT_FLOW) -> T:
        """`size` is the body's. Work that finds itself large starts again as such."""
        if size <= _LARGE_BYTES:
            with suppress(WorkTooLarge):
                return await (self._small if size <= _SMALL_BYTES else self._medium).run(work, flow, size)
        return await self._large.run(work, flow, size)

    async def encode(self, work: Callable[[], T], logprobs: int) -> T:
        """For a reply with that many log probabilities."""
        return await (self._large_replies if logprobs > _LARGE_LOGPROBS else self._replies).run(work)

    async def _settle(self, pending: PendingImages, held: int, on_held: Callable[[int], None], flow: Flow) -> None:
        """Those that can refuse the request go first, and wait for no older one."""
        on_held(held)
        new = [file for file in pending.files if file.is_new]
        await self._check([file for file in new if not file.url], pending.checker, flow)
        if remote := [file for file in pending.files if file.url]:
            downloads = Downloads(pending.domains, pending.max_fetched_bytes, lambda size: on_held(held + size))
            await downloads.fetch(remote, partial(self._check, new, pending.checker, flow))
        await self._check(pending.files, pending.checker, flow)

    async def _check(self, files: list[ImageFile], checker: FileChecker, flow: Flow) -> None:
        """One file at a time, so that other requests' come in between."""
        for file in (it for it in files if it.url and not it.is_settled):
            await self.run(partial(checker.read_header, file), len(file.data), flow)
        for file in (it for it in files if not it.is_settled):
            pixels = file.size[0] * file.size[1]
            threads = self._large_images if pixels > _LARGE_PIXELS else self._images
            await threads.run(partial(checker.decode, file), flow, pixels)

    async def _share(self, check: GrammarCheck, flow: Flow) -> None:
        """Equal grammars share one check, for as long as any request waits for them."""
        key = check.checker, check.pickled_constraint
        if (shared := self._checks.get(key)) is None:
            threads = self._large_grammars if len(check.pickled_constraint) > _LARGE_GRAMMAR_BYTES else self._grammars
            checking = threads.run(check.run, flow, len(check.pickled_constraint))
            shared = self._checks[key] = _SharedCheck(asyncio.create_task(checking))
        shared.waiters += 1
        try:
            await asyncio.shield(shared.task)
        finally:
            shared.waiters -= 1
            if not shared.waiters:
                self._checks.pop(key).task.cancel()
