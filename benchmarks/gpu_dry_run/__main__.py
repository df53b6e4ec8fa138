"""Runs a worker's CUDA path at real model sizes, with no GPU.

    python -m kvrelay.benchmarks.gpu_dry_run

The real start-up and real steps run on tensors that have shapes and no data, and each Triton kernel that they launch
is compiled for each architecture. It fails on:

- a mix of devices, or a wait for the GPU inside a step;
- a kernel that does not compile or fit, a spill in one that a step launches, or a compile after start-up;
- a step that needs more memory than the warm-up reserved, or a graph that uses a freed tensor;
- a sampler that takes more than 4 launches, 1 GB or 150 MiB for top-p on 256 rows.

It says nothing about values or speed. The models have all their layers on sm_90, and a sixteenth of them elsewhere.
"""

import argparse
import multiprocessing
import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import TYPE_CHECKING

from rich.console import Console
from rich.table import Column, Table

from kvrelay.benchmarks.gpu_dry_run.cards import CARDS
from kvrelay.benchmarks.harness.random_model import LLAMA_8B, QWEN3_30B

if TYPE_CHECKING:
    from kvrelay.benchmarks.gpu_dry_run.run import Report

_MODELS = {"Llama-3.1-8B": LLAMA_8B, "Qwen3-30B-A3B": QWEN3_30B}
_FULL_DEPTH = 90
_CASES = "other shapes"
_LEGEND = (
    "A graph's replay is one host call. Operands are each kernel's tensors, counted once and whole, so every expert\n"
    "counts. The KV is what attention must read. The peak leaves out the graphs' memory.\n"
)

console = Console(markup=False, highlight=False, width=120)


def _runs(args: argparse.Namespace) -> dict[tuple[str, int], Callable[[], "Report"]]:
    """By name and architecture, with the slowest first."""
    from kvrelay.benchmarks.gpu_dry_run.run import run_cases, run_model  # Triton reads the environment at its import.

    runs: dict[tuple[str, int], Callable[[], Report]] = {}
    for arch in sorted(args.arch, key=lambda arch: arch != _FULL_DEPTH):
        for name in args.model:
            layers = _MODELS[name]["num_hidden_layers"] // (1 if arch == _FULL_DEPTH else 16)
            runs[name, arch] = partial(run_model, CARDS[arch], _MODELS[name] | {"num_hidden_layers": layers})
        runs |= {(_CASES, other): partial(run_cases, CARDS[other]) for other in args.cases}
    return runs


def _print_steps(name: str, report: "Report") -> None:
    memory = ", ".join(f"{size / 2**30:.2f} for {use}" for use, size in report.memory.items())
    console.print(f"{name} on the {CARDS[_FULL_DEPTH].name}. GiB: {memory}.", soft_wrap=True)
    titles = "Host calls", "Kernels", "To sample", "Copies", "Operand GB", "KV GB", "Peak MiB"
    table = Table("Step", *(Column(title, justify="right") for title in titles), box=None)
    for scenario, step in report.steps.items():
        forward, sampling = step.forward, step.sampling
        counts = forward.calls + sampling.calls, forward.kernels + sampling.kernels, sampling.kernels
        sizes = step.operand_bytes, step.kv_tokens * report.kv_bytes_a_token
        table.add_row(
            scenario,
            *map(str, (*counts, forward.copies + sampling.copies)),
            *(f"{size / 1e9:.2f}" for size in sizes),
            f"{step.peak_bytes / 2**20:,.0f}",
        )
    console.print(table, _LEGEND, sep="\n")


def _print_verdict(name: str, arch: int, report: "Report") -> None:
    line = f"{'FAILED' if report.faults else 'ok':6} sm_{arch}, {name}: {len(report.builds)} kernels"
    if report.builds:
        shared, room = max(build.shared_bytes for build in report.builds), CARDS[arch].shared_memory_per_block_optin
        registers = max(build.registers for build in report.builds)
        line += f", at most {shared / 1024:.0f} of {room // 1024} KiB of shared memory and {registers} registers"
    console.print(line, *(f"  {fault.kind}: {fault.text}" for fault in report.faults), sep="\n", soft_wrap=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", type=int, nargs="+", choices=list(CARDS), default=list(CARDS))
    parser.add_argument("--model", nargs="+", choices=list(_MODELS), default=list(_MODELS))
    parser.add_argument("--cases", type=int, nargs="*", choices=list(CARDS), default=[89], metavar="ARCH",
                        help="Where to compile the kernels' other options and shapes too. Default: 89.")  # fmt: skip
    parser.add_argument("--jobs", type=int, default=os.cpu_count() or 1, help="Processes. Default: one a core.")
    args = parser.parse_args()
    if sys.platform != "linux":
        sys.exit("error: Triton exists only for Linux.")
    os.environ |= {"TRITON_INTERPRET": "0", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}

    started, failures = time.monotonic(), 0
    runs = _runs(args)
    with ProcessPoolExecutor(max(1, min(args.jobs, len(runs))), multiprocessing.get_context("fork")) as pool:
        for (name, arch), future in zip(runs, [pool.submit(run) for run in runs.values()], strict=True):
            if (report := future.result()).steps and arch == _FULL_DEPTH:
                _print_steps(name, report)
            _print_verdict(name, arch, report)
            failures += len(report.faults)
    console.print(f"{failures or 'No'} fault(s), in {time.monotonic() - started:.0f} s. Nothing here ran on a GPU.")
    sys.exit(int(failures > 0))


if __name__ == "__main__":
    main()
