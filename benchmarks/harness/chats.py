"""Timed chats with their token ids, and a server's counts of the drafts behind them."""

import asyncio
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from kvrelay.benchmarks.harness.client.endpoint import Endpoint
from kvrelay.benchmarks.harness.client.stream import Recording, Reply

Chat = dict[str, Any]  # A request's body.

_STATUS_S = 1.5  # A worker's counts reach /metrics with its next status.


def chat(prompt: str, max_tokens: int, fields: Mapping[str, Any] | None = None) -> Chat:
    """Greedy, unless `fields` say otherwise."""
    messages = [{"role": "user", "content": prompt}]
    return {"messages": messages, "max_tokens": max_tokens, "temperature": 0, **(fields or {})}


@dataclass(frozen=True, slots=True)
class Run:
    """Chats that started together."""

    replies: list[Reply]
    seconds: float

    @property
    def rate(self) -> float:
        """Output tokens a second over the whole time, prompts included."""
        return sum(len(reply.token_ids) for reply in self.replies) / self.seconds

    @property
    def decode_s(self) -> float:
        """From the first token to the last."""
        times = [at for reply in self.replies for at in reply.token_times]
        return max(times) - min(times)


def run_chats(url: str, chats: Sequence[Chat]) -> Run:
    """Each has a salt of its own, so no prompt is found in the cache."""

    async def run() -> Run:
        asked = {"return_token_ids": True, "stream_options": {"include_usage": True}}
        async with Endpoint.at(url) as endpoint:
            bodies = [endpoint.encode(it | asked | {"cache_salt": uuid.uuid4().hex}) for it in chats]
            recordings = [Recording() for _ in chats]
            ends = await asyncio.gather(*map(partial(endpoint.stream, "chat/completions"), bodies, recordings))
        return Run([recording.parse() for recording in recordings], max(ends) - recordings[0].sent_at)

    result = asyncio.run(run())
    for reply in result.replies:
        if len(reply.token_ids) != reply.usage.completion_tokens or reply.usage.cached_tokens:
            raise RuntimeError(f"A reply of {len(reply.token_ids)} tokens has the usage {reply.usage}.")
    return result


def count_drafts(url: str) -> tuple[int, int]:
    """The draft tokens that the server has verified since it started, and those that it has accepted."""

    async def scrape() -> str:
        async with Endpoint.at(url) as endpoint:
            return (await endpoint.exchange("../metrics")).body.decode()

    time.sleep(_STATUS_S)
    text = asyncio.run(scrape())
    proposed, accepted = (
        round(sum(map(float, re.findall(rf"^kvrelay_{name}\b.* (\S+)$", text, re.MULTILINE))))
        for name in ("worker_draft_tokens_total", "worker_accepted_draft_tokens_total")
    )
    return proposed, accepted
