"""What LoRA adapters cost on the CPU, through HTTP, as ratios to a server that has none.

    python -m kvrelay.benchmarks.adapters MODEL

A second float32 server has a slot for each of `--adapters` random adapters, and knows twice as many. It serves the
base model, then streams that are spread over the adapters in its slots, then streams that are spread over all of them.
In each round these take turns with the first server on the same random prompts, none of which is found in the cache.

It fails if one model gives two replies to one prompt, or if no adapter changes a reply. A missed aim is only reported.
"""

import argparse
import os
import random
import sys
import tempfile
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from statistics import median

from rich.console import Console
from rich.table import Table

from kvrelay.benchmarks.harness.load import Workload, completion, random_prompts, run_bodies
from kvrelay.benchmarks.harness.random_adapter import write_adapter
from kvrelay.benchmarks.harness.server import NO_SPECULATION, serve
from kvrelay.core.checkpoints import hub

_BASE = "base"
_FLAGS = ("--device", "cpu", "--dtype", "float32", "--prefill", "0", "--served-model-name", _BASE, *NO_SPECULATION)
_AIM = 0.8

console = Console(markup=False, highlight=False, width=120)


@dataclass(slots=True)
class Contender:
    name: str
    url: str
    models: Sequence[str]  # The streams take them in turn.
    resident: Sequence[str] = ()  # The adapters that are in the slots when a round's clock starts.
    aim: float = 0
    rates: list[float] = field(default_factory=list)  # Each round's output tokens a second.

    def run(self, work: Workload, prompts: list[list[int]]) -> list[tuple[str, list[int]]]:
        """Returns each stream's model and reply."""
        for adapter in self.resident:
            run_bodies(self.url, [completion([0], 1) | {"model": adapter}])
        streams, salt = list(zip(prompts, cycle(self.models))), uuid.uuid4().hex
        bodies = [completion(it, work.output_tokens) | {"model": model, "cache_salt": salt} for it, model in streams]
        burst = run_bodies(self.url, bodies)
        for reply in burst.replies:
            reply.check(work.input_tokens, work.output_tokens)
        self.rates.append(work.rate(burst.seconds))
        return [(model, reply.parse().token_ids) for (_, model), reply in zip(streams, burst.replies, strict=True)]


def faults(runs: list[list[tuple[str, list[int]]]]) -> list[str]:
    """Of one round's runs, as `Contender.run` returns them."""
    found, has_effect = [], False
    for stream, replies in enumerate(zip(*runs, strict=True), 1):
        first = dict(replies)
        if changed := {model for model, reply in replies if reply != first[model]}:
            found.append(f"stream {stream} got different replies from {' and '.join(sorted(changed))}")
        has_effect |= any(reply != first[_BASE] for model, reply in replies if model != _BASE)
    return found if has_effect else [*found, "no adapter changed a reply"]


def _measure(contenders: list[Contender], work: Workload, vocab_size: int, rounds: int) -> list[str]:
    """Every other round is in the reverse order. Returns the faults."""
    rng, found = random.Random(0), []
    for contender in contenders:
        contender.run(Workload(work.streams, 32, 4), random_prompts(rng, work.streams, 32, vocab_size))
        contender.rates.clear()
    for number in range(1, rounds + 1):
        prompts = random_prompts(rng, work.streams, work.input_tokens, vocab_size)
        runs = [contender.run(work, prompts) for contender in contenders[:: 1 if number % 2 else -1]]
        found += [f"round {number}: {fault}" for fault in faults(runs)]
        rates = ", ".join(f"{contender.rates[-1]:.1f}" for contender in contenders)
        console.print(f"Round {number}: load {os.getloadavg()[0]:.1f}, tokens/s {rates}")
    return found


def _table(contenders: list[Contender]) -> Table:
    """Ratios are to the first, and are taken within a round, since a machine's speed drifts."""
    table = Table("", "Tokens/s", "Ratio (lowest to highest)", "Aim")
    for contender in contenders:
        ratios = [own / base for own, base in zip(contender.rates, contenders[0].rates, strict=True)]
        ratio, aim = median(ratios), contender.aim
        table.add_row(
            contender.name,
            f"{median(contender.rates):.1f}",
            "" if contender is contenders[0] else f"{ratio:.3f} ({min(ratios):.3f} to {max(ratios):.3f})",
            f"{aim:g}: {'met' if ratio >= aim else 'MISSED'}" if aim else "",
        )
    return table


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="A Llama-like model's hub name or folder.")
    parser.add_argument("--adapters", type=int, default=8, help="Also the number of slots.")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--input-tokens", type=int, default=256)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=6, help="Medians are reported.")
    args = parser.parse_args()
    if min(args.adapters, args.rank, args.input_tokens, args.output_tokens, args.rounds) < 1:
        parser.error("every count must be at least 1")
    if args.streams < 2 * args.adapters:
        parser.error("--streams must be at least twice --adapters, so that every adapter has a stream")
    return args


def main() -> None:
    args = _arguments()
    checkpoint = hub.fetch_checkpoint(args.model)
    hub.fetch_weights(checkpoint)
    config, work = checkpoint.text_config, Workload(args.streams, args.input_tokens, args.output_tokens)
    names = [f"adapter-{index}" for index in range(2 * args.adapters)]
    resident = names[: args.adapters]
    with tempfile.TemporaryDirectory() as folder:
        modules = [f"{it}={write_adapter(Path(folder, it), config, args.rank, seed)}" for seed, it in enumerate(names)]
        lora_flags = "--lora-modules", ",".join(modules), "--max-loras", str(args.adapters)
        with serve(args.model, *_FLAGS) as plain, serve(args.model, *_FLAGS, *lora_flags) as adapted:
            contenders = [
                Contender("A server with no adapters", plain.url, [_BASE]),
                Contender("The base model, beside full slots", adapted.url, [_BASE], resident),
                Contender(f"{len(resident)} adapters, each in a slot", adapted.url, resident, resident, _AIM),
                Contender(f"{len(names)} adapters that share {len(resident)} slots", adapted.url, names, resident),
            ]
            found = _measure(contenders, work, config["vocab_size"], args.rounds)
    title = f"{Path(args.model).name}, rank {args.rank}, float32, {os.cpu_count()} CPU cores: {work}"
    console.print(title, _table(contenders))
    if found:
        sys.exit("\n".join(f"error: {fault}" for fault in found))


if __name__ == "__main__":
    main()
