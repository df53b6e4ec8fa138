"""Measures one GPU through the HTTP endpoint, beside the floor and transformers, offline, with random weights.

    python -m kvrelay.benchmarks.gpu_speed

The model has Llama-3.1-8B's shape, and the workloads need a card of 80 GB. `--rehearse` runs the same steps on
the CPU with a tiny model, which tests this script and says nothing about a GPU.
"""

import time
from collections.abc import Callable
from statistics import median
from typing import Any

from kvrelay.benchmarks.gpu_steps import Setup, command
from kvrelay.benchmarks.load import Reply, Workload
from kvrelay.benchmarks.server import Server

Figures = dict[Workload | str, float]  # Seconds for a workload, and other figures by name.

_TRANSFORMERS_BATCH = 128  # Its unchunked prefill of 256 prompts would not fit in 80 GB.
_SECOND_TOKEN = "ms from the long prompt's first token to its second"


def _workloads(setup: Setup) -> tuple[Workload, Workload, Workload]:
    """One stream, many streams, and the long prompt's first token."""
    first_token = Workload(1, setup.long_prompt_tokens, 1)
    if setup.on_gpu:
        return Workload(1, 256, 256), Workload(256, 1024, 128), first_token
    return Workload(1, 16, 8), Workload(4, 32, 4), first_token


def measure_floor(setup: Setup) -> Figures:
    from kvrelay.benchmarks.floor import Floor

    floor = Floor(setup.config, setup.device, setup.dtype)
    bandwidth = floor.bandwidth()
    figures: Figures = {work: floor.parts(work, bandwidth).total for work in _workloads(setup)}
    return figures | {"GB/s of memory reads": bandwidth / 1e9}


def measure_aggregated(setup: Setup) -> Figures:
    one, many, first_token = _workloads(setup)
    figures: Figures = {}
    with setup.serve("--prefill", "0") as server:
        setup.bursts(server, Workload(2, 32, 4), 1)  # A warm-up.
        for work in (one, many):
            figures[work] = median(burst.seconds for burst in setup.bursts(server, work, 3))
        replies = _long_replies(setup, server)
        figures[first_token] = median(reply.token_times()[0] - reply.sent_at for reply in replies)
        return figures | {_SECOND_TOKEN: _second_token_ms(replies)} | _costs(setup, server)


def measure_hand_off(setup: Setup) -> Figures:
    with setup.serve_hand_off() as server:
        replies = _long_replies(setup, server)
        reports = [reply.last("kvrelay") for reply in replies]
        for report in reports:
            assert (report["transport"], report["transferred_tokens"]) == ("nixl", setup.long_prompt_tokens), report
        size, milliseconds = setup.long_prompt_kv_bytes, median(report["transfer_ms"] for report in reports)
        rate = f"GB/s for {size / 2**20:g} MiB with its confirmation, a copy within one device"
        return _costs(setup, server) | {rate: size / milliseconds / 1e6, _SECOND_TOKEN: _second_token_ms(replies)}


def measure_worker(setup: Setup) -> Figures:
    """What a served worker's pool would hide, as that takes whatever memory is left."""
    import torch

    started = time.monotonic()
    runner = setup.start_worker({}).runner
    figures: Figures = {"s to start, without Ray": time.monotonic() - started}
    if runner.graphs:
        figures["s of that to capture graphs"] = runner.graphs.capture_s
        figures["GiB at the peak, without the pool"] = (torch.cuda.max_memory_reserved() - runner.pool.nbytes) / 2**30
    return figures


def measure_transformers(setup: Setup) -> Figures:
    """Its batched `generate`, with no server in front."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

    config = AutoConfig.from_pretrained(setup.folder)
    with torch.device(setup.device):
        model: Any = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, setup.dtype)).eval()
    model.generation_config = GenerationConfig(do_sample=False)  # Greedy, with no stop token.

    def seconds(work: Workload) -> float:
        prompts, started = torch.randint(config.vocab_size, (work.streams, work.input_tokens)), time.perf_counter()
        for ids in prompts.to(setup.device).split(_TRANSFORMERS_BATCH):
            output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=work.output_tokens).cpu()
            assert output.shape[1] == work.input_tokens + work.output_tokens
        return time.perf_counter() - started

    with torch.inference_mode():
        return {work: min(seconds(work), seconds(work)) for work in _workloads(setup)}  # The first also warms up.


def _long_replies(setup: Setup, server: Server) -> list[Reply]:
    bursts = setup.bursts(server, Workload(1, setup.long_prompt_tokens, 4), 6)
    return [burst.replies[0] for burst in bursts[1:]]  # The first warms up, and connects the workers.


def _second_token_ms(replies: list[Reply]) -> float:
    return 1000 * median(times[1] - times[0] for times in map(Reply.token_times, replies))


def _costs(setup: Setup, server: Server) -> Figures:
    costs: Figures = {"s until ready": server.startup_s, "GiB of host memory at the peak": server.peak_bytes() / 2**30}
    if setup.on_gpu:
        import torch

        free, total = torch.cuda.mem_get_info()
        costs[f"GiB of the {torch.cuda.get_device_name()} in use at the end"] = (total - free) / 2**30
    return costs


def describe(key: Workload | str, value: float, floor: Figures) -> str:
    if isinstance(key, str):
        return f"{value:,.1f} {key}"
    if key.output_tokens == 1:
        beside = f", {value / floor[key]:.2f} times the floor" if floor else ""
        return f"first token of {key.input_tokens:,}: {value * 1000:,.1f} ms{beside}"
    return f"{key}: {key.rate(value):,.1f} tokens/s" + (f", {floor[key] / value:.0%} of the floor" if floor else "")


def main() -> None:
    measures: dict[str, Callable[[Setup], Figures]] = {
        "floor": measure_floor,
        "aggregated": measure_aggregated,
        "hand-off": measure_hand_off,
        "transformers": measure_transformers,
        "worker": measure_worker,
    }
    results: dict[str, Figures] = {}
    with command(__doc__, list(measures)) as (steps, picked):
        for name in (name for name in measures if name in picked):
            floor = results.get("floor", {})
            results[name] = figures = steps.run(name, measures[name]) or {}
            if name == "hand-off" and figures and (alone := results.get("aggregated")):
                figures["ms added before the second token"] = figures[_SECOND_TOKEN] - alone[_SECOND_TOKEN]
            for key, value in figures.items():
                print(f"         {describe(key, value, floor)}", flush=True)


if __name__ == "__main__":
    main()
