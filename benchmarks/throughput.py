"""Output tokens a second through the HTTP endpoint, beside transformers' batched `generate`, on the CPU.

    python -m kvrelay.benchmarks.throughput MODEL

It also reports each cluster's start-up time and idle CPU. In each round the systems take turns on the
same fresh random prompts, so that a machine whose speed drifts treats them alike.
"""

import argparse
import os
import random
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any

from rich.console import Console
from rich.table import Table

from kvrelay.benchmarks.load import random_prompts, run_burst
from kvrelay.benchmarks.server import serve
from kvrelay.core import hub

Rate = Callable[[list[list[int]], int], float]  # Prompts and output length, to output tokens a second.

_BASELINE = "transformers generate"
_CLUSTERS = {
    "kvrelay, 1 prefill + 1 decode": ["--disagg", "always"],
    "kvrelay, the same with --disagg auto": [],
    "kvrelay, aggregated": ["--prefill", "0"],
}


def kvrelay_rate(url: str, prompts: list[list[int]], output_tokens: int) -> float:
    return run_burst(url, prompts, output_tokens).tokens_per_s


def load_transformers(folder: Path) -> Rate:
    import torch
    from transformers import AutoModelForCausalLM, GenerationConfig

    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generation_config = GenerationConfig(do_sample=False)  # Greedy, with no stop token.

    def rate(prompts: list[list[int]], output_tokens: int) -> float:
        ids, started = torch.tensor(prompts), time.perf_counter()
        with torch.inference_mode():
            output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=output_tokens)
        return float(output[:, ids.shape[1] :].numel() / (time.perf_counter() - started))

    return rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--input-tokens", type=int, default=256)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3, help="Rounds. Medians are reported.")
    args = parser.parse_args()

    checkpoint = hub.fetch_checkpoint(args.model)
    hub.fetch_weights(checkpoint)
    rng, vocab_size = random.Random(0), checkpoint.text_config["vocab_size"]
    console = Console(markup=False, highlight=False)
    systems: dict[str, Rate] = {}
    with ExitStack() as stack:
        for name, flags in _CLUSTERS.items():
            server = stack.enter_context(serve(args.model, "--device", "cpu", "--dtype", "float32", *flags))
            console.print(f"{name}: ready in {server.startup_s:.1f} s, idles at {server.cores_used(10):.1%} of a core")
            systems[name] = partial(kvrelay_rate, server.url)
        systems = {_BASELINE: load_transformers(checkpoint.path)} | systems
        for rate in systems.values():
            rate([[1, 2, 3, 4]], 4)  # A warm-up.
        rates = defaultdict(list)
        for streams, _ in product(args.streams, range(args.repeats)):
            prompts = random_prompts(rng, streams, args.input_tokens, vocab_size)
            for name, rate in systems.items():
                rates[name, streams].append(rate(prompts, args.output_tokens))

    def cell(name: str, streams: int) -> str:
        ratios = [ours / base for ours, base in zip(rates[name, streams], rates[_BASELINE, streams], strict=True)]
        return f"{median(rates[name, streams]):.1f} ({median(ratios):.2f}x)"

    console.print(f"{args.model}, float32, {os.cpu_count()} cores, {args.input_tokens} in, {args.output_tokens} out")
    table = Table("Output tokens/s", *(f"{streams} stream(s)" for streams in args.streams))
    for name in systems:
        table.add_row(name, *(cell(name, streams) for streams in args.streams))
    console.print(table)


if __name__ == "__main__":
    main()
