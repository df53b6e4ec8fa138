"""Fixed-length streams from /v1/completions, with the time at which each token came."""

import asyncio
import json
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import aiohttp
import msgspec

Prompt = list[int] | str

TOP_P = {"temperature": 0.6, "top_p": 0.9}  # Llama 3.1's defaults.

_FULL_LENGTH = {"ignore_eos": True, "return_token_ids": True}


@dataclass(frozen=True, slots=True)
class Workload:
    """Streams that start together, each with a prompt of its own."""

    streams: int
    input_tokens: int
    output_tokens: int
    top_p: bool = False  # Or else greedy.

    def __str__(self) -> str:
        streams = "1 stream" if self.streams == 1 else f"{self.streams} streams"
        return f"{streams}, {self.input_tokens:,} in, {self.output_tokens:,} out{', top-p' * self.top_p}"

    def rate(self, seconds: float) -> float:
        """Output tokens a second over the whole time, prompts included."""
        return self.streams * self.output_tokens / seconds


class Reply:
    """Keeps a stream's bytes as they come. They are parsed afterwards, which spares the cores under measurement."""

    def __init__(self) -> None:
        self.sent_at = time.perf_counter()
        self.pieces: list[tuple[float, bytes]] = []

    def chunks(self) -> list[tuple[float, dict[str, Any]]]:
        chunks, rest = [], b""
        for arrival, piece in self.pieces:
            *events, rest = (rest + piece).split(b"\n\n")
            chunks += [(arrival, json.loads(event[6:])) for event in events if event.startswith(b"data: {")]
        if errors := [chunk["error"] for _, chunk in chunks if chunk.get("error")]:
            raise RuntimeError(f"A reply failed: {errors[0]}")
        return chunks

    def token_times(self) -> list[float]:
        choices = [(arrival, choice) for arrival, chunk in self.chunks() for choice in chunk["choices"]]
        return [arrival for arrival, choice in choices for _ in choice.get("token_ids") or ()]

    def last(self, field: str) -> dict[str, Any]:
        """`usage`, or the `kvrelay` report. It is empty if the reply has none."""
        return next((chunk[field] for _, chunk in reversed(self.chunks()) if chunk.get(field)), {})

    def check(self, input_tokens: int, output_tokens: int, cached_tokens: int | None = 0) -> None:
        """Raises unless the server did all of the work. With `cached_tokens` None, the prompt may be in its cache."""
        usage = self.last("usage")
        counts = usage.get("prompt_tokens"), usage.get("completion_tokens")
        if counts != (input_tokens, output_tokens):
            raise RuntimeError(f"A reply has {counts} tokens in and out, not {(input_tokens, output_tokens)}.")
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        if cached_tokens not in (None, cached):
            raise RuntimeError(f"{cached} tokens of a prompt were found in the cache, not {cached_tokens}.")


@dataclass(frozen=True, slots=True)
class Burst:
    replies: list[Reply]
    seconds: float
    client_cpu_s: float  # If it nears `seconds`, the client was the limit and not the server.


def random_prompts(rng: random.Random, count: int, length: int, vocab_size: int) -> list[list[int]]:
    return [rng.choices(range(vocab_size), k=length) for _ in range(count)]


def open_client(url: str) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(600))


async def stream(
    client: aiohttp.ClientSession,
    reply: Reply,
    prompt: Prompt,
    max_tokens: int,
    fields: Mapping[str, Any] = _FULL_LENGTH,
) -> None:
    """Greedy, unless `fields` say otherwise. They hold the server's own way to be told to ignore its stop token."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "stream": True, **fields}
    data = msgspec.json.encode(body | {"stream_options": {"include_usage": True}})
    async with client.post("/v1/completions", data=data, headers={"Content-Type": "application/json"}) as response:
        if response.status != 200:
            raise RuntimeError(f"A request failed with status {response.status}: {(await response.read())!r:.500}")
        async for piece in response.content.iter_any():
            reply.pieces.append((time.perf_counter(), piece))


def run_streams(
    url: str, prompts: Sequence[Prompt], max_tokens: int, fields: Mapping[str, Any] = _FULL_LENGTH
) -> Burst:
    async def run() -> Burst:
        async with open_client(url) as client:
            replies, cpu_s = [Reply() for _ in prompts], time.thread_time()
            pairs = zip(replies, prompts, strict=True)
            await asyncio.gather(*(stream(client, reply, text, max_tokens, fields) for reply, text in pairs))
            return Burst(replies, time.perf_counter() - replies[0].sent_at, time.thread_time() - cpu_s)

    return asyncio.run(run())


def run_burst(url: str, work: Workload, prompts: Sequence[Prompt], fields: Mapping[str, Any] = _FULL_LENGTH) -> Burst:
    """Raises unless the server computed every prompt afresh, and gave every token."""
    assert len(prompts) == work.streams
    burst = run_streams(url, prompts, work.output_tokens, {**fields, **TOP_P} if work.top_p else fields)
    for reply in burst.replies:
        reply.check(work.input_tokens, work.output_tokens)
    return burst
