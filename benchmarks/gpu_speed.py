"""Measures one GPU through the HTTP endpoint, beside the floor and transformers, offline, with random weights.

    python -m kvrelay.benchmarks.gpu_speed
    python -m kvrelay.benchmarks.gpu_speed --only floor aggregated -- --no-async-scheduling

The model has Llama-3.1-8B's shape, and the workloads need a card of 80 GB. `--rehearse` runs the same steps on
the CPU with a tiny model, which tests this script and says nothing about a GPU. Speculation is off, except in
the `prediction` step.
"""

import time
from dataclasses import replace
from functools import partial
from statistics import median
from typing import Any

from kvrelay.benchmarks.gpu import workloads
from kvrelay.benchmarks.gpu.adapter_speed import measure_adapters
from kvrelay.benchmarks.gpu.prediction import measure_prediction
from kvrelay.benchmarks.gpu.setup import Setup
from kvrelay.benchmarks.gpu.steps import Parts, Step, Steps, command, parser_for
from kvrelay.benchmarks.gpu.workloads import TURN_TOKENS, Figure, Floors, Sizes, first_token_s, second_token_s
from kvrelay.benchmarks.harness.load import Workload
from kvrelay.benchmarks.harness.server import Server

_TRANSFORMERS_BATCH = 128  # Its unchunked prefill of 256 prompts would not fit in 80 GB.
_READS, _SECOND_TOKEN = "memory reads", "the long prompt's second token"


def measure_floor(setup: Setup) -> Parts:
    from kvrelay.benchmarks.harness.floor import Floor

    floor, sizes = Floor(setup.config, setup.device, setup.dtype), Sizes.of(setup)
    bandwidth = floor.bandwidth()

    def burst(work: Workload) -> Figure:
        parts = floor.parts(work, bandwidth)
        terms = f"{parts.prompt_matmuls:.3f} prompts + {parts.decode_matmuls:.3f} decodes + {parts.kv_reads:.3f} KV"
        return Figure(parts.total, f"{parts.total:.3f} s ({terms})")

    def matmuls(rows: int, sampled_rows: int) -> Figure:
        return Figure(seconds := floor.step_seconds(rows, sampled_rows), f"{seconds * 1000:.2f} ms")

    yield _READS, lambda: Figure(bandwidth, f"{bandwidth / 1e9:,.0f} GB/s")
    for work in sizes.with_floors:
        yield str(work), partial(burst, work)
    for name, shape in _step_shapes(sizes).items():
        yield name, partial(matmuls, *shape)


def _step_shapes(sizes: Sizes) -> dict[str, tuple[int, int]]:
    decodes = sizes.one.streams, sizes.short.streams + 1, sizes.many.streams
    shapes = {f"a decode step's matmuls, {rows} row(s)": (rows, rows) for rows in decodes}
    return shapes | {f"the matmuls of a {TURN_TOKENS}-token turn": (TURN_TOKENS, 1)}


def _floors(steps: Steps) -> Floors:
    found = {part: figure.value for (step, part), figure in steps.results.items() if step == "floor"}
    sizes = Sizes.of(steps.setup)
    return Floors(
        {work: found[str(work)] for work in sizes.with_floors if str(work) in found},
        {shape: found[name] for name, shape in _step_shapes(sizes).items() if name in found},
        steps.setup.kv_bytes_a_token / found[_READS] if _READS in found else 0,
    )


def measure_aggregated(setup: Setup, floors: Floors, rounds: int) -> Parts:
    sizes = Sizes.of(setup)
    with setup.serve("--prefill", "0") as server:

        def long_prompts(work: Workload) -> Figure:
            replies = [burst.replies[0] for burst in setup.bursts(server, work, 6)[1:]]  # The first warms up.
            if work.output_tokens > 1:
                return Figure(seconds := median(map(second_token_s, replies)), f"{seconds * 1000:.1f} ms later")
            seconds = median(map(first_token_s, replies))
            return Figure(seconds, workloads.describe_burst(work, seconds, floors))

        setup.bursts(server, Workload(2, 32, 4), 1)  # A warm-up.
        for greedy in (sizes.one, sizes.many):
            for work in (greedy, replace(greedy, top_p=True)):
                yield str(work), partial(workloads.measure_burst, setup, server, work, floors, rounds)
        yield f"the first token of {setup.long_prompt_tokens:,}", partial(long_prompts, sizes.first_token)
        yield _SECOND_TOKEN, partial(long_prompts, replace(sizes.first_token, output_tokens=4))
        context = f"{sizes.context_tokens:,}"
        turn = partial(workloads.measure_turn, setup, server, floors)
        yield f"{TURN_TOKENS} tokens on a cached prefix of {context}", turn
        mixed = partial(workloads.measure_long_among_short, setup, server, floors, rounds)
        yield f"a stream of {context} among {sizes.short}", mixed
        yield "costs", partial(_costs, setup, server)


def measure_hand_off(setup: Setup, alone: Figure | None) -> Parts:
    """`alone` is the second token's time with no hand-off."""

    def hand_off() -> str:
        replies = [burst.replies[0] for burst in setup.hand_offs(server, 5)]
        size = setup.long_prompt_tokens * setup.kv_bytes_a_token
        rate = size / median(reply.report()["transfer_ms"] for reply in replies) / 1e6
        second = median(map(second_token_s, replies))
        added = f", {(second - alone.value) * 1000:.1f} ms added before the second token" if alone else ""
        return (
            f"{rate:,.1f} GB/s for {size / 2**20:g} MiB with its confirmation, a copy within one device; "
            f"{second * 1000:.1f} ms between the first two tokens{added}"
        )

    with setup.serve_hand_off() as server:
        yield f"{setup.long_prompt_tokens:,} tokens", hand_off
        yield "costs", partial(_costs, setup, server)


def measure_worker(setup: Setup) -> Parts:
    """A worker's start time and peak memory. A served worker's pool fills the card, which would hide that peak."""
    import torch

    def start() -> str:
        started = time.monotonic()
        runner = setup.start_worker().runner
        text = f"{time.monotonic() - started:.1f} s"
        if runner.graphs:
            peak = (torch.cuda.max_memory_reserved() - runner.pool.blocks.nbytes) / 2**30
            text += f", {runner.graphs.capture_s:.1f} of them for graphs; {peak:.1f} GiB at the peak, without the pool"
        return text

    yield "a start without Ray or a host tier", start


def measure_transformers(setup: Setup, floors: Floors) -> Parts:
    """Its batched `generate`, with no server in front."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

    config, sizes = AutoConfig.from_pretrained(setup.folder), Sizes.of(setup)
    with torch.device(setup.device):
        model: Any = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, setup.dtype)).eval()
    model.generation_config = GenerationConfig(do_sample=False)  # Greedy, with no stop token.

    @torch.inference_mode()
    def seconds(work: Workload) -> float:
        prompts, started = torch.randint(config.vocab_size, (work.streams, work.input_tokens)), time.perf_counter()
        for ids in prompts.to(setup.device).split(_TRANSFORMERS_BATCH):
            output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=work.output_tokens).cpu()
            assert output.shape[1] == work.input_tokens + work.output_tokens
        return time.perf_counter() - started

    def measure(work: Workload) -> str:
        return workloads.describe_burst(work, min(seconds(work), seconds(work)), floors)  # The first also warms up.

    for work in (sizes.one, sizes.many, sizes.first_token):
        yield str(work), partial(measure, work)


def _costs(setup: Setup, server: Server) -> str:
    text = f"ready in {server.startup_s:.1f} s, {server.peak_bytes() / 2**30:.1f} GiB of host memory at the peak"
    if setup.on_gpu:
        import torch

        text += ", host tiers included"
        free, total = torch.cuda.mem_get_info()
        text += f", {(total - free) / 2**30:.1f} GiB of the {torch.cuda.get_device_name()} in use at the end"
    return text


def main() -> None:
    names = ["floor", "aggregated", "prediction", "hand-off", "transformers", "worker", "adapters"]
    parser = parser_for(__doc__, names)
    parser.add_argument("--rounds", type=int, default=3, help="Of each burst of streams. The median is reported.")
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    with command(args) as steps:
        for name in (name for name in names if name in args.only):
            measures: dict[str, Step] = {
                "floor": measure_floor,
                "aggregated": partial(measure_aggregated, floors=_floors(steps), rounds=args.rounds),
                "prediction": partial(measure_prediction, floors=_floors(steps), rounds=args.rounds),
                "adapters": partial(measure_adapters, floors=_floors(steps), rounds=args.rounds),
                "hand-off": partial(measure_hand_off, alone=steps.results.get(("aggregated", _SECOND_TOKEN))),
                "transformers": partial(measure_transformers, floors=_floors(steps)),
                "worker": measure_worker,
            }
            steps.run(name, measures[name])


if __name__ == "__main__":
    main()
