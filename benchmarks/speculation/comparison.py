"""Sends the same chats to a server that speculates and to one that does not, in turns."""

import asyncio
import re
import time
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from math import comb
from statistics import median
from typing import Any

from kvrelay.benchmarks.harness.client.endpoint import Endpoint
from kvrelay.benchmarks.harness.client.stream import Recording, Reply
from kvrelay.benchmarks.speculation.validity import refuse_loop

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
    for sent, reply in zip(chats, result.replies, strict=True):
        if len(reply.token_ids) != reply.usage.completion_tokens or reply.usage.cached_tokens:
            raise RuntimeError(f"A reply of {len(reply.token_ids)} tokens has the usage {reply.usage}.")
        if not sent["temperature"]:
            refuse_loop(reply.token_ids, reply.text)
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


def median_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Holds the true median with 95% confidence, whatever the distribution. None for too few values."""
    ordered, count = sorted(values), len(values)
    outside = [skip for skip in range(count // 2) if sum(comb(count, it) for it in range(skip + 1)) <= 2**count / 40]
    return (ordered[outside[-1]], ordered[-1 - outside[-1]]) if outside else None


@dataclass(slots=True)
class Comparison:
    """The rounds of one workload. Ratios are taken within a round, since a machine's speed drifts."""

    off_url: str
    on_url: str
    rounds: list[tuple[Run, Run]] = field(default_factory=list)  # Off, and on.

    def add_round(self, chats: Sequence[Chat]) -> None:
        """The servers take turns at going first."""
        order = (self.on_url, self.off_url) if len(self.rounds) % 2 else (self.off_url, self.on_url)
        runs = {url: run_chats(url, chats) for url in order}
        self.rounds.append((runs[self.off_url], runs[self.on_url]))

    @property
    def rates(self) -> tuple[float, float]:
        return median(off.rate for off, _ in self.rounds), median(on.rate for _, on in self.rounds)

    @property
    def ratios(self) -> list[float]:
        return [on.rate / off.rate for off, on in self.rounds]

    @property
    def decode_ratio(self) -> float | None:
        ratios = [off.decode_s / on.decode_s for off, on in self.rounds if on.decode_s]
        return median(ratios) if ratios else None

    def differences(self) -> list[str]:
        """A line for each reply that speculation changed."""
        lines = []
        for number, (off, on) in enumerate(self.rounds, 1):
            for stream, (plain, drafted) in enumerate(zip(off.replies, on.replies, strict=True), 1):
                if plain.token_ids != drafted.token_ids:
                    pairs = zip([*plain.token_ids, None], [*drafted.token_ids, None], strict=False)
                    first = next(index for index, (ours, theirs) in enumerate(pairs) if ours != theirs)
                    lines.append(f"round {number}, stream {stream} differs from token {first} on")
        return lines
