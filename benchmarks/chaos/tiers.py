"""Checks a real model's replies from every tier, while workers are struck and the disk tier's files are damaged.

The simulated engine's blocks have no bytes, so only this part can show wrong KV.
"""

import asyncio
import random
import time
import uuid
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from kvrelay.benchmarks.chaos.damaged_files import keep_damaging
from kvrelay.benchmarks.chaos.faults import Saboteur, settle
from kvrelay.benchmarks.chaos.report import MIN_ANSWERED, describe_hits, hits_of, missing_hits
from kvrelay.benchmarks.harness.client.endpoint import Endpoint
from kvrelay.benchmarks.harness.client.stream import ReplyError
from kvrelay.benchmarks.harness.load import completion, random_prompts
from kvrelay.benchmarks.harness.random_model import TINY_LLAMA
from kvrelay.benchmarks.harness.server import Server

# Wide, since a worker computes a prefix again where that is faster than fetching it. A block has 16 KiB.
MODEL = TINY_LLAMA | {"intermediate_size": 8192}
MAX_GROWTH_MIB = 64.0  # torch's allocations vary with the batch.
_WORKER_TIMEOUT_S = 5
# The conversations have about 400 blocks. A worker's device holds 64, its host 128 and its disk 240.
_FLAGS = (
    "--device cpu --dtype float32 --prefill 1 --decode 2 --max-model-len 256 --kv-blocks 64 --kv-host-blocks 128 "
    f"--kv-disk-gb 0.005 --worker-timeout-s {_WORKER_TIMEOUT_S} --drain-timeout-s 10"
)
_VICTIMS, _SPARED = ["w0", "w1"], "w2"
_CONVERSATIONS, _PROMPT_TOKENS, _REPLY_TOKENS = 32, 170, 24
_CLIENTS = 4
_HANG_S = 60
_DAMAGE_INTERVAL_S = 1.0


def flags(folder: Path) -> list[str]:
    return [*_FLAGS.split(), "--kv-disk-dir", str(folder)]


@dataclass(slots=True)
class TiersReport:
    replies: Counter[str] = field(default_factory=Counter)  # right, wrong, hung or error.
    hits: Counter[str] = field(default_factory=Counter)
    faults: Counter[str] = field(default_factory=Counter)
    memory_mib: tuple[float, float] = (0.0, 0.0)  # Of the spared worker, after a fifth of the time and at the end.
    pinned: int = 0
    unsettled: list[str] = field(default_factory=list)

    def failures(self) -> list[str]:
        replies, (before, after) = self.replies, self.memory_mib
        checks = {
            **{f"{replies[name]} replies were {name}": replies[name] for name in ("wrong", "hung")},
            "too many requests failed": replies["right"] < MIN_ANSWERED * (replies["right"] + replies["error"]),
            **missing_hits(self.hits, "host", "disk", "peer"),
            "no file was damaged": not any(fault.startswith("file") for fault in +self.faults),
            f"{self.pinned} blocks stayed pinned": self.pinned,
            f"not ready and idle at the end: {', '.join(self.unsettled)}": self.unsettled,
            f"memory grew in {_SPARED}": after - before > MAX_GROWTH_MIB,
        }
        return [f"with every tier, {failure}" for failure, happened in checks.items() if happened]

    def sections(self) -> dict[str, list[str]]:
        return {
            "With every tier": [
                ", ".join(f"{self.replies[name]} {name}" for name in ("right", "wrong", "hung", "error")),
                describe_hits(self.hits),
                ", ".join(f"{count} x {fault}" for fault, count in sorted(self.faults.items())),
                "{} held {:.1f} MiB after a fifth of the time, and {:.1f} at the end".format(_SPARED, *self.memory_mib),
                f"{self.pinned} pinned blocks",
            ]
        }


class _Clients:
    """Every greedy reply must equal the one that was computed with no cache."""

    def __init__(self, endpoint: Endpoint, report: TiersReport, rng: random.Random) -> None:
        self._endpoint = endpoint
        self._report = report
        self._rng = rng
        self._conversations: list[list[tuple[list[int], list[int]]]] = []  # Each turn's prompt and reply.

    async def learn_replies(self) -> None:
        """A second turn has the first one's reply, whose KV only its decode worker has. Salts keep the caches out."""
        for prompt in random_prompts(random.Random(0), _CONVERSATIONS, _PROMPT_TOKENS, MODEL["vocab_size"]):
            turns = []
            for _ in range(2):
                tokens = (await self._ask(prompt, cache_salt=uuid.uuid4().hex))["choices"][0]["token_ids"]
                turns.append((prompt, tokens))
                prompt = [*prompt, *tokens, 1, 2, 3]
            self._conversations.append(turns)

    async def talk(self, until: float) -> None:
        replies = self._report.replies
        while time.monotonic() < until:
            for prompt, expected in self._rng.choice(self._conversations):
                try:
                    async with asyncio.timeout(_HANG_S):
                        reply = await self._ask(prompt)
                except TimeoutError:
                    replies["hung"] += 1
                except ReplyError:
                    replies["error"] += 1
                else:
                    replies["right" if reply["choices"][0]["token_ids"] == expected else "wrong"] += 1
                    self._report.hits += hits_of(reply["kvrelay"])

    async def _ask(self, prompt: list[int], **fields: str) -> Any:
        return await self._endpoint.fetch("completions", completion(prompt, _REPLY_TOKENS) | fields)


async def run_tiers(server: Server, folder: Path, seconds: float, fault_interval_s: float, seed: int) -> TiersReport:
    report, saboteur = TiersReport(), Saboteur(server, _VICTIMS, _WORKER_TIMEOUT_S, random.Random(seed))
    async with Endpoint.at(server.url) as endpoint:
        await (clients := _Clients(endpoint, report, random.Random(seed))).learn_replies()
        workers = (await endpoint.fetch("../cluster"))["workers"]
        spared = next(psutil.Process(it["pid"]) for it in workers if it["id"] == _SPARED)
        async with asyncio.TaskGroup() as group:
            until = time.monotonic() + seconds
            talks = [group.create_task(clients.talk(until)) for _ in range(_CLIENTS)]
            faults = [
                group.create_task(saboteur.run(fault_interval_s)),
                group.create_task(keep_damaging(folder, _DAMAGE_INTERVAL_S, random.Random(seed), report.faults)),
            ]
            await asyncio.sleep(seconds / 5)
            before = spared.memory_info().rss
            await asyncio.wait(talks)
            for task in faults:
                task.cancel()
    report.memory_mib = before / 2**20, spared.memory_info().rss / 2**20
    await saboteur.finish(_HANG_S)
    report.faults += saboteur.done
    report.pinned, report.unsettled = await settle(server.url, 3 * _HANG_S)
    return report
