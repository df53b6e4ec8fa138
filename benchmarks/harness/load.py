"""Fixed-length streams from /v1/completions, with the time at which each token came."""

import asyncio
import random
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvrelay.benchmarks.harness.client.endpoint import Endpoint
from kvrelay.benchmarks.harness.client.stream import Recording, Reply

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


@dataclass(frozen=True, slots=True)
class Burst:
    replies: list[Recording]
    seconds: float
    client_cpu_s: float  # If it nears `seconds`, the client was the limit and not the server.


def random_prompts(rng: random.Random, count: int, length: int, vocab_size: int) -> list[list[int]]:
    return [rng.choices(range(vocab_size), k=length) for _ in range(count)]


def completion(prompt: Prompt, max_tokens: int, fields: Mapping[str, Any] = _FULL_LENGTH) -> dict[str, Any]:
    """A request's body. It is greedy unless `fields` say otherwise, and they must turn the server's stop token off."""
    return {"prompt": prompt, "max_tokens": max_tokens, "temperature": 0, **fields}


async def stream(endpoint: Endpoint, reply: Reply | Recording, body: dict[str, Any]) -> None:
    await endpoint.stream("completions", endpoint.encode(body | {"stream_options": {"include_usage": True}}), reply)


def run_bodies(url: str, bodies: Sequence[dict[str, Any]]) -> Burst:
    async def run() -> Burst:
        async with Endpoint.at(url) as endpoint:
            replies, cpu_s = [Recording() for _ in bodies], time.thread_time()
            await asyncio.gather(*map(partial(stream, endpoint), replies, bodies))
            return Burst(replies, time.perf_counter() - replies[0].sent_at, time.thread_time() - cpu_s)

    return asyncio.run(run())


def run_streams(
    url: str, prompts: Sequence[Prompt], max_tokens: int, fields: Mapping[str, Any] = _FULL_LENGTH
) -> Burst:
    return run_bodies(url, [completion(prompt, max_tokens, fields) for prompt in prompts])


def run_burst(url: str, work: Workload, prompts: Sequence[Prompt], fields: Mapping[str, Any] = _FULL_LENGTH) -> Burst:
    """Raises unless the server computed every prompt afresh, and gave every token."""
    assert len(prompts) == work.streams
    burst = run_streams(url, prompts, work.output_tokens, {**fields, **TOP_P} if work.top_p else fields)
    for reply in burst.replies:
        reply.check(work.input_tokens, work.output_tokens)
    return burst
