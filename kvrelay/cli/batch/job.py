"""Sends a batch's open lines, and appends one result for each."""

import asyncio
import random
import time
from collections import deque
from collections.abc import Iterable
from typing import NoReturn

from kvrelay.benchmarks.harness.client.endpoint import Answer, Endpoint
from kvrelay.benchmarks.harness.client.stream import ReplyError
from kvrelay.cli.batch.answers import Meaning, asked_wait_s, body_of, error_code, meaning_of
from kvrelay.cli.batch.concurrency import Concurrency
from kvrelay.cli.batch.input_file import InputFile, Line
from kvrelay.cli.batch.output_file import OutputFile
from kvrelay.cli.batch.requests import BadLineError, CustomId
from kvrelay.cli.batch.results import Failure, Response, Result, result_id
from kvrelay.cli.batch.server_watch import ServerWatch
from kvrelay.cli.flags.batch_settings import BatchSettings
from kvrelay.core.errors import StartupError
from kvrelay.core.process.open_files import raise_open_file_limit

_BACKOFF_S = (0.25, 0.5, 1, 2, 4, 8)  # After each fault of a line. One more fault is its result.
_TICK_S = 1.0
_OTHER_FILES = 32
_BAD_LINES_PER_TURN = 256


class Job:
    def __init__(self, settings: BatchSettings, source: InputFile, output: OutputFile, lines: Iterable[Line]) -> None:
        self._source, self._output = source, output
        self._endpoint = Endpoint(settings, long_waits=True)
        self._bad: list[Line] = []
        good: list[Line] = []
        for line in lines:
            (self._bad if line.prefix_key is None else good).append(line)
        if settings.group_prefixes:
            good.sort(key=lambda line: line.prefix_key or b"")
        self._unsent = deque(good)
        self._faults: dict[int, int] = {}  # By line number, for the lines that are being tried again.
        self._has_changed = asyncio.Event()
        self.server = ServerWatch(self._endpoint, settings)
        self.slots = Concurrency(max(1, min(settings.max_concurrency, raise_open_file_limit() - _OTHER_FILES)))
        self.retries = 0  # After faults.
        self.refusals = 0  # 429s.
        self.last_refusal: str | None = None

    async def run(self) -> None:
        """Raises `StartupError` if it cannot go on. That, or a cancellation, leaves the open lines with no result."""
        async with self._endpoint:
            if self._unsent:
                await self.server.check_access()
            await self._fail_bad_lines()
            try:
                async with asyncio.TaskGroup() as tasks:
                    background = tasks.create_task(self.server.watch_silence()), tasks.create_task(self._tick())
                    await self._send_all(tasks)
                    for task in background:
                        task.cancel()
            except ExceptionGroup as group:
                if all(isinstance(error, StartupError) for error in group.exceptions):
                    raise group.exceptions[0] from None
                raise

    async def _fail_bad_lines(self) -> None:
        """They come first, so that a reader who keeps the last result of a repeated custom_id gets the reply."""
        for index, line in enumerate(self._bad, 1):
            try:
                self._source.read(line)
            except BadLineError as error:
                failure = Failure(error.code, f"Line {line.number} {error}")
                self._output.append(Result(result_id(line.id), error.custom_id, None, failure))
            if index % _BAD_LINES_PER_TURN == 0:
                await asyncio.sleep(0)

    async def _send_all(self, tasks: asyncio.TaskGroup) -> None:
        while self._unsent or self.slots.open:
            while self._unsent and self.slots.has_room:
                self.slots.take((line := self._unsent.popleft()).size)
                tasks.create_task(self._use_slot(line))
            self._has_changed.clear()
            await self._has_changed.wait()

    async def _tick(self) -> NoReturn:
        while True:
            await asyncio.sleep(_TICK_S)
            self.slots.tick()
            self._has_changed.set()
            await asyncio.to_thread(self._output.sync)

    async def _use_slot(self, line: Line) -> None:
        if result := await self._try(line):
            self._output.append(result)
            self._faults.pop(line.number, None)
        else:
            self._unsent.appendleft(line)
        self.slots.release(line.size)
        self._has_changed.set()

    async def _try(self, line: Line) -> Result | None:
        """None means that the line is to be sent again, and that it has waited for long enough."""
        request, sent_at = self._source.read(line), time.monotonic()
        custom_id, route, model, body = request.custom_id, request.route, request.model, request.encode()
        del request  # A parsed body may be many times the size of its text.
        try:
            answer = await self._endpoint.exchange(route, body)
        except ReplyError as error:
            if await self._may_retry(line, route, model):
                return None
            failure = Failure("no_reply", f"Line {line.number}: {error}")
            return Result(result_id(line.id), custom_id, None, failure)
        self.server.on_answer(meaning := meaning_of(answer), sent_at)
        if meaning is Meaning.BUSY:
            await self._wait_out(answer)
            return None
        if meaning is Meaning.FAULT and await self._may_retry(line, route, model):
            return None
        if answer.status in (404, 405):
            await self.server.check_not_found(self._source.only_model)
        return self._result(line, custom_id, answer)

    async def _wait_out(self, answer: Answer) -> None:
        self.refusals += 1
        self.last_refusal = answer.refusal
        self.slots.begin_refusal()
        await asyncio.sleep(asked_wait_s(answer) * random.uniform(1, 1.1))
        self.slots.end_refusal()

    async def _may_retry(self, line: Line, route: str, model: str | None) -> bool:
        """Waits until the server works, so an outage of any length is one fault."""
        failed_at, faults = time.monotonic(), self._faults.get(line.number, 0)
        self._faults[line.number] = faults + 1
        if may_retry := faults < len(_BACKOFF_S):
            await asyncio.sleep(_BACKOFF_S[faults] * random.uniform(0.75, 1.25))
        await self.server.wait_until_working(failed_at, route, model)
        self.retries += may_retry
        return may_retry

    def _result(self, line: Line, custom_id: CustomId, answer: Answer) -> Result:
        body, failure = body_of(answer), None
        if answer.refusal:
            failure = Failure(error_code(answer.status, body), f"Line {line.number}: {answer.refusal}")
        else:
            self.slots.on_reply(body.get("kvrelay"))
        request_id = answer.headers.get("x-request-id") or answer.headers.get("request-id")
        return Result(result_id(line.id), custom_id, Response(answer.status, request_id, body), failure)
