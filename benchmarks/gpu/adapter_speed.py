"""Streams over several LoRA adapters, beside the base model on the same server."""

from functools import partial
from itertools import cycle
from statistics import median

from kvrelay.benchmarks.gpu.setup import Setup
from kvrelay.benchmarks.gpu.steps import Parts
from kvrelay.benchmarks.gpu.workloads import Floors, Sizes, describe_burst
from kvrelay.benchmarks.harness.load import Workload, completion, run_bodies

_ADAPTERS, _RANK, _BASE = 8, 16, "base"


def measure_adapters(setup: Setup, floors: Floors, rounds: int) -> Parts:
    folders, sizes = setup.write_adapters([_RANK] * _ADAPTERS), Sizes.of(setup)
    names, modules = [it.name for it in folders], ",".join(f"{it.name}={it}" for it in folders)
    with setup.serve("--prefill", "0", "--served-model-name", _BASE, "--lora-modules", modules) as server:

        def seconds(work: Workload, models: list[str], number: int) -> float:
            prompts = setup.prompts(f"{work} {models} {number}", work.streams, work.input_tokens)
            bodies = [completion(it, work.output_tokens) | {"model": to} for it, to in zip(prompts, cycle(models))]
            burst = run_bodies(server.url, bodies)
            for reply in burst.replies:
                reply.check(work.input_tokens, work.output_tokens)
            return burst.seconds

        def measure(work: Workload) -> str:
            runs = [(seconds(work, names, number), seconds(work, [_BASE], number)) for number in range(rounds)]
            adapted, base = (describe_burst(work, median(it), floors) for it in zip(*runs, strict=True))
            return f"{adapted}; with no adapter, {base}"

        seconds(Workload(_ADAPTERS, 32, 4), names, 0)  # It loads them.
        for work in sizes.one, sizes.many:
            yield f"{work}, {min(work.streams, _ADAPTERS)} of rank {_RANK}", partial(measure, work)
