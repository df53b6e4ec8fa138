"""Output tokens a second through the HTTP endpoint on the CPU, beside the floor and `transformers serve`.

    python -m kvrelay.benchmarks.throughput MODEL

The floor is the model's matmuls alone by torch's fastest call, plus reading its KV once. In each round
the systems take turns on the same fresh random prompts, so that a machine whose speed drifts treats them alike.
"""

import argparse
import os
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from rich.console import Console
from rich.table import Table

from kvrelay.benchmarks.bench.bars import bar_chart
from kvrelay.benchmarks.bench.prompts import random_words
from kvrelay.benchmarks.harness.floor import Floor
from kvrelay.benchmarks.harness.load import Burst, Workload, run_burst
from kvrelay.benchmarks.harness.server import NO_SPECULATION, Server, serve
from kvrelay.benchmarks.harness.transformers_server import FULL_LENGTH, serve_transformers
from kvrelay.core.checkpoints import hub
from kvrelay.core.tokenizer import Tokenizer

Run = Callable[[Workload, list[str]], Burst]
Rates = dict[tuple[str, Workload], list[float]]  # For a system and a workload, each round's tokens a second.

_FLOOR, _PEER = "floor (matmuls + KV)", "transformers serve"
_FLAGS = ("--device", "cpu", "--dtype", "float32", *NO_SPECULATION)
_IDLE_S = 3

console = Console(markup=False, highlight=False, width=120)


def _prompts(name: str, work: Workload, tokenizer: Tokenizer) -> list[str]:
    """Text, as the peer takes no ids. Each word is one token, and every reply's usage is checked for that."""
    words = work.input_tokens - len(tokenizer.encode("", add_special_tokens=True))
    return [" " + random_words(f"{name} {work} {index}", words) for index in range(work.streams)]


def _measure(
    runs: dict[str, Run], config: dict[str, Any], tokenizer: Tokenizer, workloads: list[Workload], rounds: int
) -> Rates:
    for run in runs.values():
        run(warm_up := Workload(2, 32, 4), _prompts("warm-up", warm_up, tokenizer))
    floor, rates = Floor(config, "cpu", "float32"), defaultdict(list)
    for number in range(1, rounds + 1):
        bandwidth = floor.bandwidth()
        console.print(f"Round {number}: load {os.getloadavg()[0]:.1f}, memory read at {bandwidth / 1e9:.1f} GB/s")
        for work in workloads:
            parts = floor.parts(work, bandwidth)
            prompts = _prompts(f"round {number}", work, tokenizer)
            seconds = {name: run(work, prompts).seconds for name, run in runs.items()}
            console.print(
                f"  {work}: {''.join(f'{name} {taken:.2f} s; ' for name, taken in seconds.items())}"
                f"floor {parts.total:.2f} s ({parts.prompt_matmuls:.2f} prompts + {parts.decode_matmuls:.2f} "
                f"decodes + {parts.kv_reads:.2f} KV)",
                soft_wrap=True,
            )
            for name, taken in (seconds | {_FLOOR: parts.total}).items():
                rates[name, work].append(work.rate(taken))
    return rates


def _cell(rates: Rates, name: str, work: Workload) -> str:
    shares = [ours / floor for ours, floor in zip(rates[name, work], rates[_FLOOR, work], strict=True)]
    return f"{median(rates[name, work]):.1f}" + ("" if name == _FLOOR else f" ({median(shares):.0%})")


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="A Llama-like model's hub name or folder.")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--input-tokens", type=int, default=256)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3, help="Medians are reported.")
    parser.add_argument("--transformers", type=Path, metavar="VENV", help="An environment with transformers[serving].")
    parser.add_argument("--disaggregated", action="store_true", help="Also measure 1 prefill + 1 decode worker.")
    parser.add_argument("--plot", type=Path, metavar="FILE.svg")
    args = parser.parse_args()
    if min(*args.streams, args.input_tokens, args.output_tokens, args.rounds) < 1:
        parser.error("every count must be at least 1")
    if args.transformers and not (args.transformers / "bin" / "transformers").exists():
        parser.error(f"--transformers: {args.transformers} has no bin/transformers")
    return args


def main() -> None:
    args = _arguments()
    checkpoint = hub.fetch_checkpoint(args.model)
    hub.fetch_weights(checkpoint)
    workloads = [Workload(streams, args.input_tokens, args.output_tokens) for streams in args.streams]
    layouts = {"kvrelay": ["--prefill", "0"]}
    if args.disaggregated:
        layouts["kvrelay, 1 prefill + 1 decode"] = []
    servers: dict[str, Server] = {}
    runs: dict[str, Run] = {}
    with ExitStack() as stack:
        for name, flags in layouts.items():
            servers[name] = stack.enter_context(serve(args.model, *_FLAGS, *flags))
            runs[name] = partial(run_burst, servers[name].url)
        if args.transformers:
            room = max(args.streams), args.input_tokens + args.output_tokens
            servers[_PEER] = stack.enter_context(serve_transformers(args.transformers, checkpoint.path, *room))
            runs[_PEER] = partial(run_burst, servers[_PEER].url, fields=FULL_LENGTH)
        rates = _measure(runs, checkpoint.text_config, Tokenizer(checkpoint.path), workloads, args.rounds)

        table = Table("Tokens/s (of the floor's)", *map(str, workloads), "Ready in", "Peak memory", "Idle CPU")
        for name, server in servers.items():
            costs = f"{server.startup_s:.1f} s", f"{server.peak_bytes() / 2**30:.2f} GiB"
            cells = (_cell(rates, name, work) for work in workloads)
            table.add_row(name, *cells, *costs, f"{server.cores_used(_IDLE_S):.0%}")
        table.add_row(_FLOOR, *(_cell(rates, _FLOOR, work) for work in workloads))
    title = f"Output tokens/s: {Path(args.model).name}, float32, {os.cpu_count()} CPU cores"
    console.print(title, table)
    if args.plot:
        panels = {str(w): {name: median(rates[name, w]) for name in [*servers, _FLOOR]} for w in workloads}
        args.plot.write_text(bar_chart(title, panels))


if __name__ == "__main__":
    main()
