"""What --quantization gains and costs on the CPU: speed, memory and perplexity, beside float32.

    python -m kvrelay.benchmarks.quantization MODEL

Each format has an engine in this process, with a worker's scheduler, runner and sampler, and no HTTP. In each round
they take turns on the same fresh random prompt, so that a machine whose speed drifts treats them alike. Perplexity is
on the language reference that comes with Python, so it differs a little between Python's versions.
"""

import argparse
import gc
import math
import os
import platform
import random
import time
from pathlib import Path
from pydoc_data.topics import topics
from statistics import fmean, median
from typing import NamedTuple

import psutil
import torch
from rich.console import Console
from rich.table import Table

from kvrelay.core.checkpoints import hub
from kvrelay.core.checkpoints.checkpoint import Checkpoint
from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol.wire import Output, Request, SamplingParams, Submit
from kvrelay.core.tokenizer import Tokenizer
from kvrelay.kvtransfer.handoff import Identity
from kvrelay.workers.execution.inputs import Capacity
from kvrelay.workers.execution.runner import Runner
from kvrelay.workers.kernels.cpu.compiled import fastest_cpu_kernels
from kvrelay.workers.models.loader import ModelLoader
from kvrelay.workers.startup.interface import build_engine
from kvrelay.workers.tensors.kv_cache import KVPool, PoolLayout, allocate_blocks
from kvrelay.workers.tensors.memory import give_back_freed

_FORMATS = {"float32": None, "int8": "int8", "fp8": "fp8"}
_TOPICS = ("execmodel", "objects", "exceptions", "truth", "naming", "types")  # Mostly prose.
_PASSAGE_TOKENS = _STEP_TOKENS = 512
_CPU = torch.device("cpu")

console = Console(markup=False, highlight=False, width=120)


class _Rates(NamedTuple):
    """Tokens a second."""

    decode: float
    prompt: float


def _resident_bytes() -> int:
    gc.collect()
    give_back_freed()
    return int(psutil.Process().memory_info().rss)


class _System:
    @torch.inference_mode()
    def __init__(self, checkpoint: Checkpoint, quantization: str | None, longest: int) -> None:
        loader, kernels = ModelLoader(checkpoint, quantization=quantization), fastest_cpu_kernels(torch.float32)
        before = _resident_bytes()
        model = loader.load(_CPU, torch.float32, kernels)
        self.weight_bytes = _resident_bytes() - before  # With padding, scales and any second copy.
        self.vocab_size = model.vocab_size
        config = ServeConfig(model=checkpoint.name, speculative_method="off")
        layout = PoolLayout(model.layer_states, config.block_size, torch.float32)
        blocks = layout.blocks_for(2 * -(-longest // config.block_size), _STEP_TOKENS)
        pool = KVPool(layout, allocate_blocks(layout, blocks, _CPU))
        self._runner = Runner(model, pool, Capacity(1, _STEP_TOKENS, longest))
        self._engine = build_engine(config, Identity({}, b"", 1), b"", blocks, 1, _STEP_TOKENS, groups=layout.groups)

    def rates(self, prompt: list[int], output_tokens: int) -> _Rates:
        times = [seconds for seconds, _ in self._run(prompt, SamplingParams(output_tokens))]
        assert len(times) == output_tokens
        return _Rates((output_tokens - 1) / (times[-1] - times[0]), len(prompt) / times[0])

    def perplexity(self, passages: list[list[int]]) -> float:
        params = SamplingParams(1, logprobs=0, score_prompt=True)
        scores = [score for passage in passages for score in self._run(passage, params)[0][1].prompt_scores or ()]
        assert len(scores) == sum(len(passage) - 1 for passage in passages)
        return math.exp(-fmean(score.logprob or 0 for score in scores))

    def _run(self, prompt: list[int], params: SamplingParams) -> list[tuple[float, Output]]:
        """Each output, with the seconds until it came."""
        engine, start, outputs = self._engine, time.perf_counter(), []
        engine.receive(b"", Submit(Request(str(start), prompt, params, cache_salt=str(start))))
        while step := engine.start_step():
            engine.finish_step(self._runner.run(step))
            outputs += [(time.perf_counter() - start, output) for output in engine.outbox.outputs.pop(b"", ())]
        return outputs


def _passages(tokenizer: Tokenizer, tokens: int) -> list[list[int]]:
    paragraphs = (paragraph for name in _TOPICS for paragraph in topics[name].split("\n\n"))
    ids = tokenizer.encode("\n\n".join(dict.fromkeys(" ".join(it.split()) for it in paragraphs)))[:tokens]
    room = _PASSAGE_TOKENS - len(tokenizer.with_special_tokens([]))
    return [tokenizer.with_special_tokens(ids[first : first + room]) for first in range(0, len(ids), room)]


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="A hub name or folder.")
    parser.add_argument("--input-tokens", type=int, default=256)
    parser.add_argument("--output-tokens", type=int, default=64)
    parser.add_argument("--perplexity-tokens", type=int, default=4096, help="At most. They are scored 512 at a time.")
    parser.add_argument("--rounds", type=int, default=5, help="Medians are reported.")
    args = parser.parse_args()
    if min(args.input_tokens, args.rounds) < 1 or min(args.output_tokens, args.perplexity_tokens) < 2:
        parser.error("--input-tokens and --rounds must be at least 1, and the other counts at least 2")
    return args


def main() -> None:
    args = _arguments()
    checkpoint = hub.fetch_checkpoint(args.model)
    hub.fetch_weights(checkpoint)
    longest = max(args.input_tokens + args.output_tokens, _PASSAGE_TOKENS + 1)
    _System(checkpoint, "int8", longest)  # So that the code that a load imports and touches counts for no format.
    systems = {name: _System(checkpoint, flag, longest) for name, flag in _FORMATS.items()}
    plain, rng = systems["float32"], random.Random(0)

    passages = _passages(Tokenizer(checkpoint.path), args.perplexity_tokens)
    perplexities = {name: system.perplexity(passages) for name, system in systems.items()}  # Also the warm-up.
    rounds = []
    for number in range(1, args.rounds + 1):
        prompt = rng.choices(range(plain.vocab_size), k=args.input_tokens)
        rounds.append({name: system.rates(prompt, args.output_tokens) for name, system in systems.items()})
        decodes = ", ".join(f"{name} {rates.decode:.1f}" for name, rates in rounds[-1].items())
        console.print(f"Round {number}: load {os.getloadavg()[0]:.1f}; decode tokens/s: {decodes}")

    table = Table("Weights", "Decode tokens/s", "Prompt tokens/s", "Resident memory", "Perplexity")
    for name, system in systems.items():
        speeds = (
            f"{median(at[name][column] for at in rounds):.1f} "
            f"({median(at[name][column] / at['float32'][column] for at in rounds):.2f} times)"
            for column in range(len(_Rates._fields))
        )
        memory = f"{system.weight_bytes / 2**20:.0f} MiB ({system.weight_bytes / max(1, plain.weight_bytes):.1%})"
        change = perplexities[name] / perplexities["float32"] - 1
        table.add_row(name, *speeds, memory, f"{perplexities[name]:.3f} ({change:+.2%})")
    console.print(
        f"{Path(args.model).name}, one stream, {args.input_tokens} in, {args.output_tokens} out, "
        f"{torch.get_num_threads()} thread(s). Perplexity of {sum(map(len, passages))} tokens of Python "
        f"{platform.python_version()}'s reference.",
        table,
    )


if __name__ == "__main__":
    main()
