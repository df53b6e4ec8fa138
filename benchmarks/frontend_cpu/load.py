"""The one client that every frontend gets, and the prompts that it sends."""

import asyncio
import json
import random
import time
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import accumulate, chain, islice
from typing import Any

import aiohttp

from kvrelay.benchmarks.frontend_cpu.systems import MODEL_NAME, System
from kvrelay.core.tokenizer import Tokenizer

_PATH = "/v1/chat/completions"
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


@dataclass(slots=True)
class Counts:
    requests: int = 0
    prompt_tokens: int = 0
    tokens: int = 0
    chunks: int = 0
    cpu_s: float = 0.0
    wall_s: float = 0.0


def _body(messages: list[dict[str, str]], tokens: int) -> bytes:
    fixed = {"model": MODEL_NAME, "stream": True, "stream_options": {"include_usage": True}, "ignore_eos": True}
    return json.dumps(fixed | {"messages": messages, "max_tokens": tokens}).encode()


@asynccontextmanager
async def _client(system: System) -> AsyncIterator[aiohttp.ClientSession]:
    connector, headers = aiohttp.TCPConnector(limit=0), {"content-type": "application/json"}
    async with aiohttp.ClientSession(system.url, connector=connector, headers=headers, raise_for_status=True) as client:
        yield client


async def run(system: System, streams: Sequence[Sequence[bytes]], output_tokens: int) -> Counts:
    """The frontend's CPU time is that of all its threads, in user and kernel mode."""
    replies: list[bytes] = []

    async def follow(client: aiohttp.ClientSession, bodies: Sequence[bytes]) -> None:
        for body in bodies:
            async with client.post(_PATH, data=body) as response:
                replies.append(await response.read())

    async with _client(system) as client:
        cpu_before, started = _cpu_s(system), time.perf_counter()
        await asyncio.gather(*(follow(client, bodies) for bodies in streams))
        counts = Counts(cpu_s=_cpu_s(system) - cpu_before, wall_s=time.perf_counter() - started)
    for reply in replies:
        *chunks, last, done = (line for line in reply.split(b"\n") if line.startswith(b"data:"))
        usage = json.loads(last[5:]).get("usage") or {}
        if done != b"data: [DONE]" or usage.get("completion_tokens") != output_tokens:
            raise RuntimeError(f"{system.name} did not send {output_tokens} tokens. It ended with {reply[-600:]!r}.")
        counts.requests += 1
        counts.prompt_tokens += usage["prompt_tokens"]
        counts.tokens += output_tokens
        counts.chunks += sum(b'"content":"' in chunk and b'"content":""' not in chunk for chunk in chunks)
    return counts


async def resident_bytes(system: System, streams: int, write: Callable[[], str]) -> int:
    """The frontend's largest resident size over two seconds in which that many streams all get tokens."""

    async def follow(client: aiohttp.ClientSession, flowing: asyncio.Event) -> None:
        async with client.post(_PATH, data=_body([{"role": "user", "content": write()}], 4096)) as response:
            async for data in response.content.iter_any():
                if b'"content"' in data:
                    flowing.set()
        raise RuntimeError(f"{system.name} ended a stream before all {streams} were open.")

    sizes, tasks = [], list[asyncio.Task[Any]]()
    async with asyncio.timeout(_OPENING_TIMEOUT_S), _client(system) as client, asyncio.TaskGroup() as group:
        events = [asyncio.Event() for _ in range(streams)]
        tasks += [group.create_task(follow(client, event)) for event in events]
        for event in events:
            await event.wait()
        for _ in range(20):
            sizes.append(sum(process.memory_info().rss for process in system.processes))
            await asyncio.sleep(0.1)
        for task in tasks:
            task.cancel()
    return int(max(sizes))


def _cpu_s(system: System) -> float:
    return float(sum(sum(process.cpu_times()[:2]) for process in system.processes))
