"""Checks that four clients are served as usual while a greedy one hogs the server, in one way after another."""

import asyncio
import random
import statistics
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import psutil
from tokenizers import Tokenizer

from kvrelay.benchmarks.chaos.calls import Call, http_post
from kvrelay.benchmarks.chaos.report import Counts
from kvrelay.benchmarks.harness.random_model import write_checkpoint
from kvrelay.benchmarks.harness.server import Server

# One request can fill every batch. There is one frontend, so the clients must share it.
FLAGS = (
    "--engine sim --prefill 1 --decode 2 --max-num-seqs 8 --max-model-len 65536 --sim-token-ms 10 "
    "--sim-prefill-tokens-per-s 200000 --drain-timeout-s 10"
)
MAX_REPLY_S = 5.0  # Undisturbed, a reply takes under 1 s. The greedy client's own would last 20 s.
MAX_GROWTH_MIB = 1024
_HANG_S = 30
_LONG_TOKEN = 256  # It stands for 1,000 bytes, so a small request can ask for a large reply.
_ENDLESS = {"max_tokens": 2000, "stream": True}


@dataclass(frozen=True, slots=True)
class Greed:
    """Each connection sends the body and stays for a while, and another then takes its place."""

    name: str
    path: str
    body: Callable[[], dict[str, Any]]
    connections: int = 1
    stay_s: float | None = None  # None: to the end.
    reads: bool = True
    admitted: bool = False  # It tests nothing unless the server takes it.


def _constrained(**constraint: str) -> dict[str, Any]:
    return {"prompt": "a", "structured_outputs": constraint} | _ENDLESS


_COMPLETIONS = "/v1/completions"
GREEDS = (
    Greed("nothing", _COMPLETIONS, dict, connections=0),
    Greed("64 choices", _COMPLETIONS, lambda: {"prompt": "a", "n": 64} | _ENDLESS, admitted=True),
    Greed("64 prompts", _COMPLETIONS, lambda: {"prompt": list(map(str, range(64)))} | _ENDLESS, admitted=True),
    Greed(
        "ambiguous grammar",
        _COMPLETIONS,
        lambda: _constrained(grammar="start: a\na: a a | /[a-z ]/") | {"n": 8, "min_tokens": 2000},
        admitted=True,
    ),
    Greed("slow regexes, left", _COMPLETIONS, lambda: _constrained(regex="a?" * 100_000), 8, stay_s=1),
    Greed("large texts, left", "/tokenize", lambda: {"prompt": "1234567890" * 100_000}, 10, stay_s=0.3),
    Greed("over-long prompts", _COMPLETIONS, lambda: {"prompt": "1234567890" * 104_000}, 12, stay_s=1),
    Greed(
        "unread echoes",
        _COMPLETIONS,
        lambda: {"prompt": [_LONG_TOKEN] * 300, "n": 128, "echo": True, "max_tokens": 1},  # For 38 MB.
        12,
        reads=False,
        admitted=True,
    ),
    Greed("unread texts", "/detokenize", lambda: {"tokens": [_LONG_TOKEN] * 30_000}, 12, reads=False, admitted=True),
    Greed(
        "unread metadata",
        "/v1/responses",
        lambda: {"input": "a", "max_output_tokens": 16, "metadata": {"a": "a" * 30_000_000}},
        12,
        reads=False,
        admitted=True,
    ),
)


@dataclass(slots=True)
class Turn:
    """What happened during one kind of greed."""

    greed: Greed
    others: Counts = field(default_factory=Counts)
    reply_s: list[float] = field(default_factory=list)  # Of the others.
    statuses: Counter[int] = field(default_factory=Counter)  # Of the greedy client's requests that got one.
    growth_mib: float = 0.0  # The most that the cluster held above its size before any greed.

    def failures(self) -> list[str]:
        checks = {
            "not every other reply was right": set(self.others.verdicts) != {"right"},
            f"another client waited over {MAX_REPLY_S:g} s": max(self.reply_s, default=0) > MAX_REPLY_S,
            f"memory grew by over {MAX_GROWTH_MIB} MiB": self.growth_mib > MAX_GROWTH_MIB,
            "the greedy client got a 5xx": any(status >= 500 for status in self.statuses),
            "it was never admitted, and so tested nothing": self.greed.admitted and not self.statuses[200],
        }
        return [f"with {self.greed.name}, {failure}" for failure, happened in checks.items() if happened]

    def lines(self) -> list[str]:
        statuses = ", ".join(f"{count} x {status}" for status, count in sorted(self.statuses.items()))
        figures = (
            f"{self.greed.name:20}{self.others.verdicts['right']:6}{statistics.median(self.reply_s):10.2f}"
            f"{max(self.reply_s):11.2f}{self.growth_mib:12.0f}  {statuses}"
        )
        return [figures.rstrip(), *self.others.lines()[1:]]


@dataclass(slots=True)
class GreedReport:
    turns: list[Turn] = field(default_factory=list)

    def failures(self) -> list[str]:
        return [failure for turn in self.turns for failure in turn.failures()]

    def sections(self) -> dict[str, list[str]]:
        heading = f"{'':20} right  median s  longest s  growth MiB  the greedy client's statuses"
        return {"Beside a greedy client": [heading, *(line for turn in self.turns for line in turn.lines())]}


def write_model(folder: Path) -> Path:
    """Its tokens are bytes and one long one, and it has a chat template."""
    file = str(write_checkpoint(folder, {"vocab_size": _LONG_TOKEN}) / "tokenizer.json")
    (tokenizer := Tokenizer.from_file(file)).add_tokens(["=" * 1000])
    tokenizer.save(file)
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}\n{% endfor %}")
    return folder


async def run_greed(server: Server, turn_s: float, seed: int) -> GreedReport:
    report, rng, before_mib = GreedReport(), random.Random(seed), _resident_mib(server)
    port = int(server.url.rpartition(":")[2])
    for greed in GREEDS:
        report.turns.append(
            turn := await take_turn(port, greed, turn_s, rng, lambda: _resident_mib(server) - before_mib)
        )
        if turn.growth_mib > MAX_GROWTH_MIB:  # More could take the machine down.
            break
    return report


async def take_turn(port: int, greed: Greed, turn_s: float, rng: random.Random, growth: Callable[[], float]) -> Turn:
    """The greedy client stays until the others have their last replies, so that its leaving is not what serves them."""
    turn, began = Turn(greed), time.monotonic()
    request = http_post(greed.path, msgspec.json.encode(greed.body()))

    def is_over() -> bool:
        """A turn of unread replies goes on until each has begun, because only then do they take memory."""
        is_owed = not greed.reads and turn.statuses.total() < greed.connections
        return time.monotonic() - began >= turn_s + _HANG_S * is_owed or turn.growth_mib > MAX_GROWTH_MIB

    async def ask(kind: Callable[[random.Random], Call]) -> None:
        while True:
            turn.others.add(call := await kind(rng).send(port, _HANG_S), [])
            turn.reply_s.append(call.ended_at - call.began_at)
            if is_over():
                return
            if call.verdict != "right":
                await asyncio.sleep(0.1)

    greedy = [asyncio.create_task(_take(port, greed, request, turn.statuses)) for _ in range(greed.connections)]
    others = asyncio.gather(*map(ask, (Call.random, Call.random, _with_long_prompt, _with_new_grammar)))
    try:
        while not others.done():
            await asyncio.wait([others], timeout=0.2)
            turn.growth_mib = max(turn.growth_mib, growth())
            if turn.growth_mib > MAX_GROWTH_MIB:
                break
    finally:
        for task in greedy:
            task.cancel()
    await others
    return turn


async def _take(port: int, greed: Greed, request: bytes, statuses: Counter[int]) -> None:
    """A bare socket, because an HTTP client would not leave a reply unread or reset its connection."""
    while True:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            with suppress(OSError, asyncio.IncompleteReadError):  # A timeout is an OSError too.
                async with asyncio.timeout(greed.stay_s):
                    writer.write(request)
                    statuses[int((await reader.readexactly(len(b"HTTP/1.1 200")))[-3:])] += 1
                    while greed.reads and await reader.read(2**16):
                        pass
                    await asyncio.Future()
        finally:
            writer.transport.abort()
        await asyncio.sleep(0.05)


def _with_long_prompt(rng: random.Random) -> Call:
    """The prompt is too long for the event loop, so it competes with large bodies for the preprocessing pool."""
    return Call(rng.randbytes(10_000).hex(), Call.random(rng).script)


def _with_new_grammar(rng: random.Random) -> Call:
    """It competes with the slow grammars for the grammar compiler."""
    script = rng.randbytes(16).hex()
    return Call("a", script, fields={"structured_outputs": {"regex": f"{script[:8]}[0-9a-f]+"}})


def _resident_mib(server: Server) -> float:
    total = 0
    for process in server.processes():
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total / 2**20
