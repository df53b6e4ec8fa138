"""Output tokens a second through the HTTP endpoint, beside transformers' batched `generate`, on the CPU.

    python -m kvrelay.benchmarks.throughput MODEL

It also reports each cluster's start-up time and idle CPU. The systems run one after another on the
same random prompts, and no prompt is sent to a cluster twice.
"""

import argparse
import os
import random
import statistics
import time
from typing import Any

from rich.console import Console
from rich.table import Table

from kvrelay.benchmarks.load import random_prompts, run_burst
from kvrelay.benchmarks.server import serve
from kvrelay.core import hub

Workload = dict[int, list[list[list[int]]]]  # By stream count: each repeat's prompts.

_CLUSTERS = {"kvrelay, 1 prefill + 1 decode": [], "kvrelay, aggregated": ["--prefill", "0"]}
_WARM_UP = [[1, 2, 3, 4]]


def measure_kvrelay(model: str, flags: list[str], workload: Workload, output_tokens: int) -> tuple[list[float], str]:
    with serve(model, "--device", "cpu", "--dtype", "float32", *flags) as server:
        run_burst(server.url, _WARM_UP, 4)
        rates = [
            statistics.median(run_burst(server.url, prompts, output_tokens).tokens_per_s for prompts in repeats)
            for repeats in workload.values()
        ]
        return rates, f"ready in {server.startup_s:.1f} s, idles at {server.cores_used(10):.1%} of a core"


def measure_transformers(folder: str, workload: Workload, output_tokens: int) -> list[float]:
    import torch
    from transformers import AutoModelForCausalLM, GenerationConfig

    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generation_config = GenerationConfig(do_sample=False)  # Greedy, with no stop token.

    def rate(prompts: list[list[int]], tokens: int) -> float:
        ids, started = torch.tensor(prompts), time.perf_counter()
        with torch.inference_mode():
            output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens)
        return float(output[:, ids.shape[1] :].numel() / (time.perf_counter() - started))

    rate(_WARM_UP, 4)
    return [statistics.median(rate(prompts, output_tokens) for prompts in repeats) for repeats in workload.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--input-tokens", type=int, default=256)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--repeats", type=int, default=3, help="The median is reported.")
    args = parser.parse_args()

    checkpoint = hub.fetch_checkpoint(args.model)
    hub.fetch_weights(checkpoint)
    rng, vocab_size = random.Random(0), checkpoint.text_config["vocab_size"]
    workload = {
        streams: [random_prompts(rng, streams, args.input_tokens, vocab_size) for _ in range(args.repeats)]
        for streams in args.streams
    }
    console = Console(markup=False, highlight=False)
    ours = {}
    for name, flags in _CLUSTERS.items():
        ours[name], note = measure_kvrelay(args.model, flags, workload, args.output_tokens)
        console.print(f"{name}: {note}")
    baseline = measure_transformers(str(checkpoint.path), workload, args.output_tokens)

    console.print(f"{args.model}, float32, {os.cpu_count()} cores, {args.input_tokens} in, {args.output_tokens} out")
    table = Table("Output tokens/s", *(f"{streams} stream(s)" for streams in workload))
    table.add_row("transformers generate", *(f"{rate:.1f}" for rate in baseline))
    for name, rates in ours.items():
        table.add_row(name, *(f"{rate:.1f} ({rate / base:.2f}x)" for rate, base in zip(rates, baseline, strict=True)))
    console.print(table)


if __name__ == "__main__":
    main()
