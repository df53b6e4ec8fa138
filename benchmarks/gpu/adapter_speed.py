"""Streams over several LoRA adapters, beside the base model on the same server."""

from functools import partial
from itertools import cycle
from statistics import median

from kvrelay.benchmarks.gpu.setup import Setup
from kvrelay.benchmarks.gpu.steps import Parts
from kvrelay.benchmarks.gpu.workloads import Floors, Sizes, describe_burst
from kvrelay.benchmarks.harness.load import Workload, completion, run_bodies

_ADAPTERS, _RANK = 8, 16


def measure_adapters(setup: Setup, floors: Floors, rounds: int) -> Parts:
    folders, sizes = setup.write_adapters([_RANK] * _ADAPTERS), Sizes.of(setup)
    modules = ",".join(f"{folder.name}={folder}" for folder in folders)
    with setup.serve("--prefill", "0", "--served-model-name", "base", "--lora-modules", modules) as server:

        def measure(work: Workload) -> str:
            def seconds(models: list[str], number: int) -> float:
                prompts = setup.prompts(f"{work} {models} {number}", work.streams, work.input_tokens)
                bodies = [completion(it, work.output_tokens) | {"model": to} for it, to in zip(prompts, cycle(models))]
                burst = run_bodies(server.url, bodies)
                for reply in burst.replies:
                    reply.check(work.input_tokens, work.output_tokens)
                return burst.seconds

            names = [folder.name for folder in folders]
            runs = [(seconds(["base"], number), seconds(names, number)) for number in range(rounds + 1)]
            base, adapted = map(median, zip(*runs[1:], strict=True))  # The first loads the adapters.
            return f"{describe_burst(work, adapted, floors)}; with no adapter, {describe_burst(work, base, floors)}"

        for work in sizes.one, sizes.many:
            yield f"{work}, {min(work.streams, _ADAPTERS)} of rank {_RANK}", partial(measure, work)
