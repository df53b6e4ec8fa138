"""A burst of fixed-length requests against /v1/completions."""

import asyncio
import json
import random
import time
from dataclasses import dataclass
from typing import Any

import httpx


@dataclass(frozen=True, slots=True)
class Reply:
    token_ids: list[int]
    cached_tokens: int
    report: dict[str, Any]  # The reply's `kvrelay` object.


@dataclass(frozen=True, slots=True)
class Burst:
    replies: list[Reply]
    seconds: float

    @property
    def tokens_per_s(self) -> float:
        """Output tokens over the whole time, prompts included."""
        return sum(len(reply.token_ids) for reply in self.replies) / self.seconds


def random_prompts(rng: random.Random, count: int, length: int, vocab_size: int) -> list[list[int]]:
    return [rng.choices(range(vocab_size), k=length) for _ in range(count)]


def run_burst(url: str, prompts: list[list[int]], output_tokens: int) -> Burst:
    """Streams all the prompts at once, greedily, each to its full length."""

    async def run() -> Burst:
        limits = httpx.Limits(max_connections=None)
        async with httpx.AsyncClient(base_url=url, timeout=600, limits=limits, trust_env=False) as client:
            started = time.perf_counter()
            replies = await asyncio.gather(*(_stream(client, prompt, output_tokens) for prompt in prompts))
            return Burst(replies, time.perf_counter() - started)

    return asyncio.run(run())


async def _stream(client: httpx.AsyncClient, prompt: list[int], output_tokens: int) -> Reply:
    body = {
        "prompt": prompt,
        "max_tokens": output_tokens,
        "temperature": 0,
        "ignore_eos": True,
        "return_token_ids": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    async with client.stream("POST", "/v1/completions", json=body) as response:
        text = (await response.aread()).decode()
    if not text.endswith("data: [DONE]\n\n"):
        raise RuntimeError(f"A request failed with status {response.status_code}: {text[-500:]}")
    *chunks, last = (json.loads(event[6:]) for event in text.split("\n\n") if event.startswith("data: {"))
    token_ids = [token for chunk in chunks for token in chunk["choices"][0]["token_ids"]]
    if len(token_ids) != output_tokens:
        raise RuntimeError(f"A reply has {len(token_ids)} tokens, not {output_tokens}.")
    return Reply(token_ids, last["usage"]["prompt_tokens_details"]["cached_tokens"], chunks[-1]["kvrelay"])
