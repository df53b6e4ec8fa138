"""What the cache's tiers save and what they cost, on real clusters of CPU workers.

    python -m kvrelay.benchmarks.cache_tiers MODEL [--only host,disk,peer,overhead,drain] [flags of serve]

A cached prompt's first token is timed beside a plain copy or read of as many bytes, and beside one step: the first
token of the same prompt from the device. The aim is three such copies and one step. It needs Linux.
"""

import argparse
import asyncio
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from kvrelay.benchmarks.harness.client.endpoint import Endpoint
from kvrelay.benchmarks.harness.client.stream import Reply
from kvrelay.benchmarks.harness.load import Workload, completion, random_prompts, run_burst, run_streams, stream
from kvrelay.benchmarks.harness.server import NO_SPECULATION, Server, serve
from kvrelay.core.process.liveness import is_alive

_BLOCK_TOKENS = 16
_PROMPT_TOKENS = 4001
_BLOCKS = _PROMPT_TOKENS // _BLOCK_TOKENS
_ONE_PROMPT = "--kv-blocks", str(_BLOCKS + 1)  # So each prompt pushes the one before it out of the pool.
_VOCABULARY = 200
_BURST = Workload(16, 256, 64)
_DRAIN = Workload(16, 500, 200)
_MOST_COPIES = 3
_MOST_OVERHEAD = 0.03
_MOST_DRAIN_S = 3.0


class _Bench:
    def __init__(self, model: str, flags: list[str], rounds: int, folder: Path) -> None:
        self.misses: list[str] = []
        self._serve = partial(serve, model, "--device", "cpu", *NO_SPECULATION, *flags)
        self._rounds = rounds
        self._folder = folder
        self._prompts = partial(random_prompts, random.Random(0), vocab_size=_VOCABULARY)

    def host(self) -> None:
        with self._serve("--prefill", "0", *_ONE_PROMPT, "--kv-host-blocks", str(4 * _BLOCKS)) as server:
            prompts = self._prompts(2, _PROMPT_TOKENS)
            computed = [_first_token_s(server, prompt, None) for prompt in prompts]
            copy = partial(_plain_copy, server)
            self._report(
                "host", computed, [_round(server, prompts[at % 2], "host", copy) for at in range(self._rounds)]
            )

    def disk(self) -> None:
        flags = "--prefill", "0", *_ONE_PROMPT, "--kv-disk-dir", str(folder := self._folder / "restart")
        prompts, files = self._prompts(2, _PROMPT_TOKENS), list[list[Path]]()
        with self._serve(*flags) as server:
            computed = []
            for prompt in prompts:
                computed.append(_first_token_s(server, prompt, None))
                while len(new := {*folder.glob("*/*/store-*/*/*")}.difference(*files)) < _BLOCKS:
                    time.sleep(0.1)
                files.append(sorted(new))
        os.sync()
        with self._serve(*flags) as server:
            for name, is_cold in (("disk, after a restart", True), ("disk, beside a read from the page cache", False)):
                rounds = []
                for at in range(self._rounds + self._rounds % 2):
                    read = partial(_plain_read, files[at % 2], is_cold=is_cold)
                    _forget(files[at % 2] if is_cold else [])
                    rounds.append(_round(server, prompts[at % 2], "disk", read))
                self._report(name, computed, rounds, has_aim=is_cold)  # The tier always reads the disk itself.

    def peer(self) -> None:
        with self._serve("--prefill", "0", "--decode", "2", *_ONE_PROMPT, "--router", "round-robin") as server:
            computed, rounds = [], []
            for prompt in self._prompts(self._rounds, _PROMPT_TOKENS):
                computed.append(_first_token_s(server, prompt, None))
                rounds.append(_round(server, prompt, "peer", partial(_plain_copy, server)))
            self._report("peer", computed, rounds)

    def overhead(self) -> None:
        host, disk = ("--kv-host-blocks", "4096"), ("--kv-disk-dir", str(self._folder / "overhead"))
        tiers = {"none": (), "host": host, "host and disk": (*host, *disk, "--kv-disk-gb", "3")}
        seconds: dict[str, list[float]] = {name: [] for name in tiers}
        with ExitStack() as stack:
            flags = "--prefill", "0", "--kv-blocks", "512"
            urls = {name: stack.enter_context(self._serve(*flags, *own)).url for name, own in tiers.items()}
            for at in range(3 * self._rounds + 1):
                for name in [*tiers, *tiers][at % 3 : at % 3 + 3]:
                    burst = run_burst(urls[name], _BURST, self._prompts(_BURST.streams, _BURST.input_tokens))
                    seconds[name] += [burst.seconds] * bool(at)  # The first round is a warm-up.
        print(f"With nothing to reuse ({_BURST}): {_BURST.rate(statistics.median(seconds['none'])):.1f} tokens/s")
        for name in list(tiers)[1:]:
            ratios = sorted(off / on for off, on in zip(seconds["none"], seconds[name], strict=True))
            print(f"  with {name}: {statistics.median(ratios):.3f} times that ({ratios[0]:.2f} to {ratios[-1]:.2f})")
            self._expect(statistics.median(ratios) > 1 - _MOST_OVERHEAD, f"the cost of {name}")

    def drain(self) -> None:
        with self._serve("--prefill", "1", "--decode", "1", "--disagg", "never", "--transfer", "nixl") as server:
            seconds, recomputed = asyncio.run(_drain(server.url, self._prompts(_DRAIN.streams, _DRAIN.input_tokens)))
        print(f"SIGTERM ({_DRAIN}): it ended in {seconds:.2f} s, and {recomputed:.1f} tokens a stream were recomputed")
        self._expect(seconds < _MOST_DRAIN_S and recomputed < 2 * _BLOCK_TOKENS, "the drain")

    def _report(
        self, name: str, computed: list[float], rounds: list[tuple[float, float, float]], *, has_aim: bool = True
    ) -> None:
        first_s, step_s, plain_s = map(statistics.median, zip(*rounds, strict=True))
        copies = sorted((first - step) / plain for first, step, plain in rounds)
        compute_s = statistics.median(computed)
        print(
            f"{name}: {first_s * 1e3:.0f} ms, which is one step ({step_s * 1e3:.0f} ms) and "
            f"{statistics.median(copies):.1f} plain copies ({plain_s * 1e3:.0f} ms each; {copies[0]:.1f} to "
            f"{copies[-1]:.1f}). Computing it takes {compute_s:.1f} s, {compute_s / first_s:.0f} times as long.",
            flush=True,
        )
        self._expect(statistics.median(copies) <= _MOST_COPIES or not has_aim, name)

    def _expect(self, is_met: bool, aim: str) -> None:
        self.misses += [] if is_met else [aim]


def _round(server: Server, prompt: list[int], source: str, plain: Callable[[], float]) -> tuple[float, float, float]:
    """Seconds for the first token from that source, for it from the device, and for the plain copy."""
    return _first_token_s(server, prompt, source), _first_token_s(server, prompt, "device"), plain()


def _first_token_s(server: Server, prompt: list[int], source: str | None) -> float:
    time.sleep(0.5)  # So that the copies of the request before it have ended.
    [reply] = run_streams(server.url, [prompt], 1).replies
    found = reply.report()["cached_from"]
    if {name: tokens for name, tokens in found.items() if tokens} != (
        {source: _BLOCKS * _BLOCK_TOKENS} if source else {}
    ):
        raise RuntimeError(f"The prompt should have come from {source or 'no cache'}, and came from {found}.")
    return reply.token_times()[0] - reply.sent_at


def _plain_copy(server: Server) -> float:
    """Of as many bytes as its loads or pulls have moved for a prompt."""
    cache = asyncio.run(_cluster(server.url))["cache"]
    moved, prompts = (cache["host"]["loads"], 1 / _BLOCKS) if cache["host"] else (cache["pulls"], 1)
    source, target = np.ones((2, round(moved["bytes"] / (moved["done"] * prompts))), np.uint8)
    began = time.perf_counter()
    np.copyto(target, source)
    return time.perf_counter() - began


def _plain_read(files: list[Path], *, is_cold: bool) -> float:
    _forget(files if is_cold else [])
    targets = np.ones((len(files), files[0].stat().st_size), np.uint8)
    began = time.perf_counter()
    for file, target in zip(files, targets, strict=True):
        with file.open("rb", buffering=0) as reader:
            reader.readinto(target.data)
    return time.perf_counter() - began


def _forget(files: list[Path]) -> None:
    """Drops them from the page cache."""
    for file in files:
        with file.open("rb") as opened:
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def _cluster(url: str) -> dict[str, Any]:
    async with Endpoint.at(url) as endpoint:
        return dict(await endpoint.fetch("../cluster"))


async def _drain(url: str, prompts: list[list[int]]) -> tuple[float, float]:
    """The seconds until the decode worker's process is gone, and the tokens a stream that were computed twice."""
    async with Endpoint.at(url) as endpoint:
        replies = [Reply() for _ in prompts]
        bodies = (completion(prompt, _DRAIN.output_tokens) for prompt in prompts)
        streaming = asyncio.gather(*map(partial(stream, endpoint), replies, bodies))
        while min(len(reply.token_times) for reply in replies) < 8 and not streaming.done():
            await asyncio.wait([streaming], timeout=0.01)
        _, old = (await _cluster(url))["workers"]
        process, began, computed = psutil.Process(old["pid"]), time.perf_counter(), 0
        process.terminate()
        while is_alive(process):
            computed = max(computed, (await endpoint.fetch("../cluster"))["workers"][1]["computed_tokens"])
            await asyncio.sleep(0.03)
        seconds = time.perf_counter() - began
        await streaming
    if any(not reply.report or reply.report["migrations"] != 1 for reply in replies):
        raise RuntimeError("Not every stream was handed over exactly once.")
    computed += (await _cluster(url))["workers"][0]["computed_tokens"]
    return seconds, computed / len(prompts) - (_DRAIN.input_tokens + _DRAIN.output_tokens - 1)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    parser.add_argument("--only", default="host,disk,peer,overhead,drain")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--folder", help="Where the disk tier goes. Default: the folder for temporary files.")
    options, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        bench = _Bench(options.model, flags, options.rounds, Path(folder))
        parts = {it.__name__: it for it in (bench.host, bench.disk, bench.peer, bench.overhead, bench.drain)}
        if unknown := {*options.only.split(",")} - parts.keys():
            parser.error(f"--only takes {', '.join(parts)}, and not {min(unknown)}")
        for name in options.only.split(","):
            parts[name]()
    print(f"Missed: {'; '.join(bench.misses)}." if bench.misses else "Every aim is met.")
    return 1 if bench.misses else 0


if __name__ == "__main__":
    sys.exit(main())
