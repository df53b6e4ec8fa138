"""Fixed-length streams from /v1/completions, with the time at which each token came."""

import asyncio
import json
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import httpx

Prompt = list[int] | str

_FULL_LENGTH = {"ignore_eos": True, "return_token_ids": True}


@dataclass(frozen=True, slots=True)
class Workload:
    """Streams that start together, each with a prompt of its own."""

    streams: int
    input_tokens: int
    output_tokens: int

    def __str__(self) -> str:
        streams = "1 stream" if self.streams == 1 else f"{self.streams} streams"
        return f"{streams}, {self.input_tokens:,} in, {self.output_tokens:,} out"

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

    def check(self, input_tokens: int, output_tokens: int) -> None:
        """Raises unless the server did all of the work."""
        usage = self.last("usage")
        counts = usage.get("prompt_tokens"), usage.get("completion_tokens")
        if counts != (input_tokens, output_tokens):
            raise RuntimeError(f"A reply has {counts} tokens in and out, not {(input_tokens, output_tokens)}.")
        if cached := (usage.get("prompt_tokens_details") or {}).get("cached_tokens"):
            raise RuntimeError(f"{cached} tokens of a fresh prompt were found in the cache.")


@dataclass(frozen=True, slots=True)
class Burst:
    replies: list[Reply]
    seconds: float


def random_prompts(rng: random.Random, count: int, length: int, vocab_size: int) -> list[list[int]]:
    return [rng.choices(range(vocab_size), k=length) for _ in range(count)]


def open_client(url: str) -> httpx.AsyncClient:
    return httpx.AsyncClient(base_url=url, timeout=600, limits=httpx.Limits(max_connections=None), trust_env=False)


async def stream(
    client: httpx.AsyncClient, reply: Reply, prompt: Prompt, max_tokens: int, fields: Mapping[str, Any] = _FULL_LENGTH
) -> None:
    """Greedy. `fields` are the server's own way to be told to ignore its stop token."""
    body = {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, "stream": True, **fields}
    body["stream_options"] = {"include_usage": True}
    async with client.stream("POST", "/v1/completions", json=body) as response:
        if not response.is_success:
            raise RuntimeError(
                f"A request failed with status {response.status_code}: {(await response.aread())!r:.500}"
            )
        async for piece in response.aiter_bytes():
            reply.pieces.append((time.perf_counter(), piece))


def run_burst(url: str, work: Workload, prompts: Sequence[Prompt], fields: Mapping[str, Any] = _FULL_LENGTH) -> Burst:
    async def run() -> Burst:
        async with open_client(url) as client:
            replies = [Reply() for _ in range(work.streams)]
            pairs = zip(replies, prompts, strict=True)
            await asyncio.gather(*(stream(client, reply, text, work.output_tokens, fields) for reply, text in pairs))
            return Burst(replies, time.perf_counter() - replies[0].sent_at)

    burst = asyncio.run(run())
    for reply in burst.replies:
        reply.check(work.input_tokens, work.output_tokens)
    return burst
