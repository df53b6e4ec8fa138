"""What long prompts cost a frontend, and the streams that it serves meanwhile.

    python -m kvrelay.benchmarks.long_prompts

It runs the simulated engine with a real tokenizer and template. For each length it sends fresh prompts one after
another: first alone, for the frontend's CPU time and memory, and then beside streams, for the gaps between tokens.
"""

import argparse
import asyncio
import json
import os
import random
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import psutil
from rich.console import Console
from rich.table import Table

from kvrelay.benchmarks.harness.client.endpoint import Endpoint
from kvrelay.benchmarks.harness.client.stream import Reply
from kvrelay.benchmarks.harness.random_model import LLAMA_8B
from kvrelay.benchmarks.harness.server import cpu_seconds, serve
from kvrelay.benchmarks.records.results import percentile

_TOKEN_MS = 10
_WORDS_IN_A_TURN = 45
_TEXT = "the keeper of the light counted all ships that passed the north coast each night and wrote their names down"

Shape = Callable[[list[str]], tuple[str, dict[str, Any]]]  # Words, to a route and a body with about a token for each.


def _turns(words: list[str]) -> list[dict[str, str]]:
    starts = range(0, len(words), _WORDS_IN_A_TURN + 5)  # A template adds about five tokens to a turn.
    return [
        {"role": "assistant" if (len(starts) - n) % 2 == 0 else "user", "content": " ".join(turn)}
        for n, turn in enumerate(words[start : start + _WORDS_IN_A_TURN] for start in starts)
    ]


_SHAPES: dict[str, Shape] = {
    "chat, 1 turn": lambda words: ("chat/completions", {"messages": [{"role": "user", "content": " ".join(words)}]}),
    "chat, turns of 50": lambda words: ("chat/completions", {"messages": _turns(words)}),
    "Messages, turns of 50": lambda words: ("messages", {"messages": _turns(words)}),
    "token ids": lambda words: ("completions", {"prompt": [1000 + sum(word.encode()) for word in words]}),
}


async def _send(endpoint: Endpoint, requests: list[tuple[str, bytes]]) -> int:
    """Returns the last prompt's length in tokens."""
    usage = {}
    for route, body in requests:
        usage = (await endpoint.fetch(route, msgspec.Raw(body)))["usage"]
    return int(usage.get("prompt_tokens") or usage["input_tokens"] + (usage.get("cache_read_input_tokens") or 0))


@asynccontextmanager
async def _streams(endpoint: Endpoint, count: int) -> AsyncIterator[list[float]]:
    """Yields a list that, at the end, holds the gaps between the streams' tokens in milliseconds."""

    async def follow(times: list[float], flowing: asyncio.Event) -> None:
        def on_output(_reasoning: str, _text: str) -> None:
            times.append(time.perf_counter())
            flowing.set()

        body = endpoint.encode({"prompt": "Go on", "max_tokens": 100_000, "ignore_eos": True})
        await endpoint.stream("completions", body, Reply(on_output))

    arrivals: list[list[float]] = [[] for _ in range(count)]
    gaps: list[float] = []
    async with asyncio.TaskGroup() as group:
        tasks = []
        for times in arrivals:
            tasks.append(group.create_task(follow(times, flowing := asyncio.Event())))
            await flowing.wait()
        yield gaps
        ended = time.perf_counter()  # A stream that has stopped flowing has a last gap too.
        for task in tasks:
            task.cancel()
    gaps += [(later - earlier) * 1000 for times in arrivals for earlier, later in pairwise([*times, ended])]


@asynccontextmanager
async def _memory(process: psutil.Process) -> AsyncIterator[list[int]]:
    """Yields a list that gathers samples of the resident size."""

    async def sample() -> None:
        while True:
            sizes.append(process.memory_info().rss)
            await asyncio.sleep(0.002)

    sizes = [process.memory_info().rss]
    task = asyncio.create_task(sample())
    try:
        yield sizes
    finally:
        task.cancel()


def _gap_cells(gaps: list[float]) -> list[str]:
    return [f"{percentile(gaps, 0.99):.0f}", f"{max(gaps):.0f}"]


async def _measure(url: str, lengths: list[int], repeats: int, streams: int) -> Table:
    rng, words = random.Random(0), _TEXT.split()

    def fresh(shape: Shape, length: int) -> list[tuple[str, bytes]]:
        made = (shape(rng.choices(words, k=length)) for _ in range(repeats))
        return [(route, json.dumps(body | {"max_tokens": 1}).encode()) for route, body in made]

    table = Table("Prompt", "Tokens", "CPU ms", "CPU µs a token", "Peak MiB", "p99 gap ms", "Max gap ms")
    async with Endpoint.at(url) as endpoint:
        frontend = psutil.Process((await endpoint.fetch("../cluster"))["frontends"][0]["pid"])
        for shape in _SHAPES.values():
            await _send(endpoint, fresh(shape, 1000))  # A warm-up.
        idle_bytes = frontend.memory_info().rss
        async with _streams(endpoint, streams) as gaps:
            await asyncio.sleep(3)
        table.add_row("none", "", "", "", "", *_gap_cells(gaps))

        for length in sorted(lengths):  # A process keeps freed memory, so the peak is that of the longest so far.
            table.add_section()
            for name, shape in _SHAPES.items():
                alone, beside = fresh(shape, length), fresh(shape, length)
                before = cpu_seconds([frontend])
                async with _memory(frontend) as sizes:
                    tokens = await _send(endpoint, alone)
                cpu_s = (cpu_seconds([frontend]) - before) / repeats
                async with _streams(endpoint, streams) as gaps:
                    await _send(endpoint, beside)
                costs = f"{cpu_s * 1e3:.0f}", f"{cpu_s / tokens * 1e6:.2f}", f"{(max(sizes) - idle_bytes) / 2**20:.0f}"
                table.add_row(name, str(tokens), *costs, *_gap_cells(gaps))
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lengths", type=int, nargs="+", default=[10_000, 30_000, 100_000])
    parser.add_argument("--repeats", type=int, default=10, help="Prompts for each figure.")
    parser.add_argument("--streams", type=int, default=8)
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        context = {"max_position_embeddings": max(2 * max(args.lengths), 2**17)}
        (Path(folder) / "config.json").write_text(json.dumps(LLAMA_8B | context))
        # The prompts go to the prefill worker, so a stream's gaps are not the simulated prefill's.
        flags = f"--engine sim --disagg always --sim-token-ms {_TOKEN_MS} --sim-prefill-tokens-per-s 1000000"
        with serve(folder, "--tokenizer", args.tokenizer, *flags.split()) as server:
            table = asyncio.run(_measure(server.url, args.lengths, args.repeats, args.streams))
    console = Console(markup=False, highlight=False, width=120)
    console.print(f"{args.tokenizer}, {os.cpu_count()} cores, {args.streams} streams at {_TOKEN_MS} ms a token")
    console.print("CPU time is the frontend's, for one prompt. The peak is its resident size, above that when idle.")
    console.print(table)


if __name__ == "__main__":
    main()
