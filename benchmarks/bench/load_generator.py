"""The load generator: sends each request at its time, and records what came back."""

import asyncio
import time
from contextlib import AbstractAsyncContextManager, nullcontext

from kvrelay.benchmarks.bench.prompts import Writer
from kvrelay.benchmarks.bench.server_probe import Dialect
from kvrelay.benchmarks.bench.settings import BenchSettings
from kvrelay.benchmarks.bench.workloads import Conversation, Turn
from kvrelay.benchmarks.harness.client.endpoint import Endpoint
from kvrelay.benchmarks.harness.client.stream import Reply, ReplyError
from kvrelay.benchmarks.records.results import RequestResult

_LEAD_S = 0.2  # A request is written this long before its time, so that writing it adds no latency.


class LoadGenerator:
    def __init__(self, settings: BenchSettings, endpoint: Endpoint, dialect: Dialect, writer: Writer) -> None:
        self.results: list[RequestResult] = []
        self.in_flight = 0
        self.unsent = 0  # Turns that would have followed a failed one.
        self.short_replies = 0
        self.replies_without_usage = 0
        self._settings = settings
        self._endpoint = endpoint
        self._dialect = dialect
        self._writer = writer
        self._slots: AbstractAsyncContextManager[None] = nullcontext()
        self._computed: dict[str, int] = {}  # The tokens of each shared passage that the server has got through.
        self._origin = 0.0

    async def run(self, conversations: list[Conversation]) -> None:
        if conversations[0].start_s is None:
            await self._closed_loop(conversations)
        else:
            await self._open_loop(conversations)

    async def _closed_loop(self, conversations: list[Conversation]) -> None:
        assert self._settings.concurrency is not None
        self._origin, waiting = time.perf_counter(), iter(conversations)

        async def user() -> None:
            for conversation in waiting:
                await self._converse(conversation, None)

        async with asyncio.TaskGroup() as users:
            for _ in range(min(self._settings.concurrency, len(conversations))):
                users.create_task(user())

    async def _open_loop(self, conversations: list[Conversation]) -> None:
        self._origin = time.perf_counter() + _LEAD_S
        if self._settings.concurrency:
            self._slots = asyncio.Semaphore(self._settings.concurrency)
        async with asyncio.TaskGroup() as users:
            for conversation in conversations:
                assert conversation.start_s is not None
                due = self._origin + conversation.start_s
                await _sleep_until(due - _LEAD_S)
                users.create_task(self._converse(conversation, due))

    async def _converse(self, conversation: Conversation, due: float | None) -> None:
        texts: list[str] = []
        history_tokens = reusable_history = 0
        for number, turn in enumerate(conversation.turns, 1):
            texts.append(self._writer.message(turn, first=number == 1))
            body = self._endpoint.encode(self._dialect.body(texts, turn.output_tokens))
            due = time.perf_counter() if due is None else due
            await _sleep_until(due)
            async with self._slots:
                result, reply = await self._send(turn, body, due, history_tokens, reusable_history)
            self.results.append(result)
            if result.error is not None:
                self.unsent += len(conversation.turns) - number
                return
            assert result.prompt_tokens is not None and result.output_tokens is not None
            texts.append(reply.text)
            history_tokens = result.prompt_tokens + result.output_tokens
            # No KV is made for a reply's last token. Reasoning is not sent back, so nothing after it can match.
            reusable_history = result.prompt_tokens if reply.reasoning else history_tokens - 1
            due = self._origin + (result.end_ms + self._settings.think_ms) / 1000

    async def _send(
        self, turn: Turn, body: bytes, due: float, history_tokens: int, reusable_history: int
    ) -> tuple[RequestResult, Reply]:
        def on_output(_reasoning: str, _text: str) -> None:
            if reply.second_at is None:
                for passage in turn.shared:
                    self._computed[passage.name] = max(passage.tokens, self._computed.get(passage.name, 0))

        reusable, reply = reusable_history or self._reusable_prefix(turn), Reply(on_output)
        self.in_flight += 1
        try:
            ended = await self._endpoint.stream(self._dialect.route, body, reply)
        except ReplyError as error:
            return RequestResult(self._ms(due), self._ms(time.perf_counter()), error=str(error)), reply
        finally:
            self.in_flight -= 1
        prompt_tokens = reply.usage.prompt_tokens or history_tokens + turn.input_tokens
        output_tokens = reply.count_output_tokens(turn.output_tokens)
        self.replies_without_usage += reply.usage.completion_tokens is None
        self.short_replies += output_tokens < turn.output_tokens
        first, second, last = (at and self._ms(at) for at in (reply.first_at, reply.second_at, reply.last_at))
        result = RequestResult(
            scheduled_ms=self._ms(due),
            end_ms=self._ms(ended),
            first_token_ms=first,
            second_token_ms=second,
            last_token_ms=last,
            prompt_tokens=prompt_tokens,
            output_tokens=output_tokens,
            cached_tokens=reply.usage.cached_tokens,
            reusable_tokens=min(reusable, prompt_tokens - 1),  # The last one is always computed, for its logits.
            cached_from=reply.cached_from,
        )
        return result, reply

    def _reusable_prefix(self, turn: Turn) -> int:
        tokens = 0
        for passage in turn.shared:
            tokens += (known := min(passage.tokens, self._computed.get(passage.name, 0)))
            if known < passage.tokens:
                break
        return tokens

    def _ms(self, at: float) -> float:
        return round((at - self._origin) * 1000, 3)


async def _sleep_until(due: float) -> None:
    # Timers can fire early, by up to their resolution.
    while (left := due - time.perf_counter()) > 0:  # noqa: ASYNC110
        await asyncio.sleep(max(left, 0.001))
