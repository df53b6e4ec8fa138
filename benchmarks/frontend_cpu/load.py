"""The prompts and the load, which are the same for every frontend."""

import asyncio
import json
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain, islice

from kvrelay.benchmarks.frontend_cpu.systems import MODEL_NAME, System
from kvrelay.benchmarks.harness.client.endpoint import Endpoint
from kvrelay.benchmarks.harness.client.stream import Recording, Reply
from kvrelay.benchmarks.harness.server import cpu_seconds
from kvrelay.core.tokenizer import Tokenizer

_ROUTE = "chat/completions"
_OPENING_TIMEOUT_S = 120


class Prose:
    """Random sentences of a vocabulary's whole words, which are as unevenly common as in real text (Zipf's law)."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        spellings = map(tokenizer.vocabulary.bytes_of, range(tokenizer.size))
        words = [data.decode() for data in spellings if data[:1] == b" " and data[1:].isalpha()]
        self._words = [",", ".", *words]
        self._weights = list(accumulate(1 / rank for rank in range(3, len(self._words) + 3)))
        self._rng = random.Random()  # Unseeded, so that no server has seen a text before.

    def write(self, tokens: int) -> str:
        return "".join(self._rng.choices(self._words, cum_weights=self._weights, k=tokens))


class Excerpts:
    """One passage of a real text after another. None comes twice."""

    def __init__(self, tokenizer: Tokenizer, text: str) -> None:
        pieces = (text[start : start + 2**16] for start in range(0, len(text), 2**16))
        self._ids = chain.from_iterable(map(tokenizer.encode, pieces))
        self._decode = tokenizer.decode

    def write(self, tokens: int) -> str:
        if len(ids := list(islice(self._ids, tokens))) < tokens:
            raise SystemExit("The text is too short for so many fresh prompts.")
        return self._decode(ids)


@dataclass(frozen=True, slots=True)
class Workload:
    name: str
    token_ms: int  # The workers' pace. 0 is flat out.
    streams: int
    requests: int  # Of each stream, one after another.
    input_tokens: int
    output_tokens: int
    turn_tokens: int = 0  # With this, a stream is one conversation, and each request adds a turn of that size.

    def bodies(self, write: Callable[[int], str]) -> list[list[bytes]]:
        """By stream."""
        streams: list[list[bytes]] = [[] for _ in range(self.streams)]
        for bodies in streams:
            messages: list[dict[str, str]] = []
            for _ in range(self.requests):
                if self.turn_tokens and messages:
                    turns = [(role, write(self.turn_tokens // 2)) for role in ("assistant", "user")]
                    messages += [{"role": role, "content": text} for role, text in turns]
                else:
                    messages = [{"role": "user", "content": write(self.input_tokens)}]
                bodies.append(_body(messages, self.output_tokens))
        return streams


@dataclass(frozen=True, slots=True)
class Counts:
    requests: int
    prompt_tokens: int
    tokens: int
    chunks: int
    cpu_s: float  # The frontend's.
    wall_s: float


def _body(messages: list[dict[str, str]], tokens: int) -> bytes:
    fixed = {"model": MODEL_NAME, "stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    return json.dumps(fixed | {"messages": messages, "max_tokens": tokens}).encode()


async def run(system: System, streams: Sequence[Sequence[bytes]], output_tokens: int) -> Counts:
    recordings: list[Recording] = []

    async def follow(bodies: Sequence[bytes]) -> None:
        for body in bodies:
            recordings.append(recording := Recording())
            await endpoint.stream(_ROUTE, body, recording)

    async with Endpoint.at(system.url, key=system.key) as endpoint:
        cpu_before, started = cpu_seconds(system.processes), time.perf_counter()
        await asyncio.gather(*map(follow, streams))
        cpu_s, wall_s = cpu_seconds(system.processes) - cpu_before, time.perf_counter() - started
    replies = [recording.parse() for recording in recordings]
    for reply in replies:
        if not reply.done or reply.usage.completion_tokens != output_tokens:
            raise RuntimeError(f"{system.name} did not send {output_tokens} tokens and [DONE]. It sent {reply.usage}.")
    prompt_tokens, chunks = sum(it.usage.prompt_tokens or 0 for it in replies), sum(it.outputs for it in replies)
    return Counts(len(replies), prompt_tokens, len(replies) * output_tokens, chunks, cpu_s, wall_s)


async def peak_bytes(system: System, streams: int, write: Callable[[], str]) -> int:
    """The frontend's largest resident size over two seconds in which that many streams all get tokens."""

    async def follow(flowing: asyncio.Event) -> None:
        body = _body([{"role": "user", "content": write()}], 4096)
        await endpoint.stream(_ROUTE, body, Reply(lambda *_: flowing.set()))
        raise RuntimeError(f"{system.name} ended a stream before all {streams} were open.")

    sizes, events = [], [asyncio.Event() for _ in range(streams)]
    async with (
        asyncio.timeout(_OPENING_TIMEOUT_S),
        Endpoint.at(system.url, key=system.key) as endpoint,
        asyncio.TaskGroup() as group,
    ):
        tasks = [group.create_task(follow(event)) for event in events]
        for event in events:
            await event.wait()
        for _ in range(20):
            sizes.append(sum(process.memory_info().rss for process in system.processes))
            await asyncio.sleep(0.1)
        for task in tasks:
            task.cancel()
    return max(sizes)
