"""What long prompts do to running streams on the CPU: 1 prefill + 1 decode worker, against 2 aggregated.

    python -m kvrelay.benchmarks.interference MODEL

The streams decode throughout, while a long prompt arrives at each period's start. Every gap between two tokens of
a stream is one sample. The layouts take turns on the same prompts.
"""

import argparse
import asyncio
import os
import random
import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from rich.console import Console
from rich.table import Table

from kvrelay.benchmarks.harness.client.endpoint import Endpoint
from kvrelay.benchmarks.harness.client.stream import Recording
from kvrelay.benchmarks.harness.load import completion, random_prompts, stream
from kvrelay.benchmarks.harness.server import NO_SPECULATION, serve
from kvrelay.benchmarks.records.results import percentile
from kvrelay.core.checkpoints import hub

_LAYOUTS = {"1 prefill + 1 decode": "--prefill 1 --decode 1", "2 aggregated": "--prefill 0 --decode 2"}
_STREAM_PROMPT_TOKENS = 32
_STREAM_TOKENS = 8000  # More than any stream reaches before it is cut off.


@dataclass(slots=True)
class Samples:
    gaps_ms: list[float] = field(default_factory=list)
    first_tokens_s: list[float] = field(default_factory=list)  # Of the long prompts.
    seconds: float = 0.0

    def add_stream(self, token_times: list[float], start: float, end: float) -> None:
        """Counts each gap that ends in the window, and one that is still open at its end."""
        times = [*(at for at in token_times if at < end), end]
        self.gaps_ms += [(later - earlier) * 1000 for earlier, later in pairwise(times) if later > start]


async def run_round(url: str, shorts: list[list[int]], longs: list[list[int]], period_s: float, into: Samples) -> None:
    async with Endpoint.at(url) as endpoint, asyncio.TaskGroup() as group:
        running, streams = [Recording() for _ in shorts], []
        for reply, prompt in zip(running, shorts, strict=True):
            streams.append(group.create_task(stream(endpoint, reply, completion(prompt, _STREAM_TOKENS))))
        while not all(len(reply.token_times()) > 1 for reply in running):  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        start, arrivals, prefills = time.perf_counter(), [], []
        for prompt in longs:
            arrivals.append(Recording())
            prefills.append(group.create_task(stream(endpoint, arrivals[-1], completion(prompt, 1))))
            await asyncio.sleep(period_s)
        await asyncio.wait(prefills)
        end = time.perf_counter()
        if not all(task.cancel() for task in streams):
            raise RuntimeError("A stream ended before the round did. Use fewer or shorter periods.")
    for reply in running:
        into.add_stream(reply.token_times(), start, end)
    for reply, prompt in zip(arrivals, longs, strict=True):
        reply.check(len(prompt), 1)
        into.first_tokens_s.append(reply.token_times()[0] - reply.sent_at)
    into.seconds += end - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, default=8)
    parser.add_argument("--prompt-tokens", type=int, default=2000)
    parser.add_argument("--period-s", type=float, default=20)
    parser.add_argument("--step-tokens", type=int, default=256)
    parser.add_argument("--periods", type=int, default=2, help="In each round.")
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    if min(args.streams, args.prompt_tokens, args.period_s, args.step_tokens, args.periods, args.rounds) <= 0:
        parser.error("every number must be above 0")

    rng, vocab_size = random.Random(0), hub.fetch_checkpoint(args.model).text_config["vocab_size"]
    common = [*f"--device cpu --dtype float32 --max-num-batched-tokens {args.step_tokens}".split(), *NO_SPECULATION]
    samples = {name: Samples() for name in _LAYOUTS}
    with ExitStack() as stack:
        urls = {n: stack.enter_context(serve(args.model, *common, *f.split())).url for n, f in _LAYOUTS.items()}
        for _ in range(args.rounds):
            shorts = random_prompts(rng, args.streams, _STREAM_PROMPT_TOKENS, vocab_size)
            longs = random_prompts(rng, args.periods, args.prompt_tokens, vocab_size)
            for name, url in urls.items():
                asyncio.run(run_round(url, shorts, longs, args.period_s, samples[name]))

    table = Table(
        "", "Gaps", "p50 ms", "p99 ms", "p99.9 ms", "Max ms", "Streams' tokens/s", "Long prompt's first token"
    )
    for name, got in samples.items():
        tokens = len(got.gaps_ms) - args.streams * args.rounds  # Each stream's last gap ends with no token.
        gaps = (f"{percentile(got.gaps_ms, share):.0f}" for share in (0.5, 0.99, 0.999, 1))
        rates = f"{tokens / got.seconds:.1f}", f"{median(got.first_tokens_s):.1f} s"
        table.add_row(name, str(len(got.gaps_ms)), *gaps, *rates)
    split, aggregated = (percentile(got.gaps_ms, 0.99) for got in samples.values())
    Console(markup=False, highlight=False, width=130).print(
        f"{args.model}, float32, {os.cpu_count()} cores, {args.streams} streams, "
        f"{args.prompt_tokens} tokens every {args.period_s:g} s, {args.step_tokens} tokens a step",
        table,
        f"Disaggregated p99 over aggregated: {split / aggregated:.2f}",
    )


if __name__ == "__main__":
    main()
