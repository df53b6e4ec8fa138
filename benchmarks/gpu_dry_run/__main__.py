"""Runs a worker's CUDA path at real model sizes, with no GPU.

    python -m kvrelay.benchmarks.gpu_dry_run

The real start-up and real steps run on tensors that have shapes and no data, and each Triton kernel that they launch
is compiled for each architecture. It fails on:

- a published checkpoint that is refused: for its config, or for a tensor that is missing, misshapen or unread;
- weights that do not fit, or whose size the config alone does not give;
- a mix of devices, or a wait for the GPU inside a step. Penalties and grammars may wait for a draft model's tokens,
  with the model's own pass queued behind those;
- a step with drafts that does not run in graphs, or a small one with adapters or after an image that does not;
- a kernel that does not compile or fit, or a compile after start-up;
- a spill in a kernel that a step launches, unless it is of at most two registers and outside every loop;
- a step that needs more memory than the warm-up reserved, or a graph that uses a freed tensor;
- a cache hit after which more than 64 tokens are computed again;
- a copy to or from the host tier that blocks, uses memory that is not pinned or the model's stream, launches a kernel,
  allocates on the card, is reported before it has ended, or holds up a step;
- an adapter's load or an image's encoding that uses or waits for the model's stream, is reported before it has ended,
  holds up the steps, or takes memory that start-up did not keep for it;
- a default host tier that does not fit in its share of the memory limit;
- a sampler that takes more than 4 launches, 1 GB or 150 MiB for top-p on 256 rows of up to 151,936 tokens.

It says nothing about values or speed. Two models with random weights run on every architecture, with all their layers
on sm_90 and a sixteenth of them elsewhere. Each published checkpoint is loaded with all its layers, and runs with a few
of them, on sm_90 unless --arch is given. So does a model with a draft model, whole on one rank and cut down on two,
and so do a few layers with adapters, and a few of Qwen3-VL.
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

from kvrelay.benchmarks.gpu_dry_run.fake_card.cards import CARDS
from kvrelay.benchmarks.harness.published.catalogue import Files, catalogue
from kvrelay.benchmarks.harness.random_model import LLAMA_1B, LLAMA_8B, QWEN3_30B
from kvrelay.benchmarks.harness.random_vision import QWEN3_VL_8B
from kvrelay.core.config import flag_name

if TYPE_CHECKING:
    from kvrelay.benchmarks.gpu_dry_run.run import Report

_RANDOM = {"Llama-3.1-8B": LLAMA_8B, "Qwen3-30B-A3B": QWEN3_30B}
_DRAFTED = "Llama-3.1-8B+1B"  # With a draft model.
_ADAPTED, _SEEING = "Llama-3.1-8B+LoRA", "Qwen3-VL-8B"
_NAMES = [*_RANDOM, _DRAFTED, _ADAPTED, _SEEING]
_FULL_DEPTH = 90
# Unless models or flags are named, these run with flags: each kind of attention has an FP8 pool once.
_FLAGS = {
    "gemma-4-E2B": {"quantization": "int8", "kv_cache_dtype": "fp8"},
    "Qwen3.5-35B-A3B": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    "Kimi-K2.5": {"kv_cache_dtype": "fp8"},
    "Nemotron-3-Nano-NVFP4": {"kv_cache_dtype": "fp8"},
}
_CASES = "other shapes"
_LEGEND = (
    "A graph's replay is one host call. Operands are each kernel's tensors, counted once and whole, so every expert\n"
    "counts. The state is the KV within each layer's window, and the recurrent state, of all the model's layers.\n"
    "The peak leaves out the graphs' memory.\n"
)

console = Console(markup=False, highlight=False, width=120)


def _runs(args: argparse.Namespace) -> dict[tuple[str, int], Callable[[], "Report"]]:
    """By title and architecture, with the slowest first."""
    # Triton reads the environment at its import.
    from kvrelay.benchmarks.gpu_dry_run.run import run_cases, run_model, run_published
    from kvrelay.benchmarks.gpu_dry_run.scenarios import DRAFT_MODEL_SCENARIOS, SCENARIOS

    runs: dict[tuple[str, int], Callable[[], Report]] = {
        (_CASES, arch): partial(run_cases, CARDS[arch]) for arch in args.cases
    }
    given = {name: value for name in ("quantization", "kv_cache_dtype", "max_loras") if (value := getattr(args, name))}
    for arch in sorted(args.arch or CARDS, key=lambda arch: arch != _FULL_DEPTH):
        for name in args.model or [*_NAMES, *catalogue()]:
            flags = given if given or args.model else _FLAGS.get(name, {})
            title = " ".join([name, *(f"{flag_name(flag)} {value}" for flag, value in flags.items())])
            if config := _RANDOM.get(name):
                layers = config["num_hidden_layers"] // (1 if arch == _FULL_DEPTH else 16)
                files = Files(config | {"num_hidden_layers": layers})
                runs[title, arch] = partial(run_model, CARDS[arch], files, **flags)
            elif not args.arch and arch != _FULL_DEPTH:
                continue
            elif name == _DRAFTED:
                drafted = partial(run_model, CARDS[arch], scenarios=DRAFT_MODEL_SCENARIOS, **flags)
                runs[title, arch] = partial(drafted, Files(LLAMA_8B), draft=Files(LLAMA_1B))
                cut, draft = (Files(it | {"num_hidden_layers": 2}) for it in (LLAMA_8B, LLAMA_1B))
                runs[f"{title}, 2 layers", arch] = partial(drafted, cut, draft=draft, ranks=2)
            elif name == _ADAPTED:
                adapted = partial(run_model, CARDS[arch], Files(LLAMA_8B | {"num_hidden_layers": 2}), SCENARIOS[:1])
                runs[title, arch] = partial(adapted, **{"max_loras": 8} | flags)
                packed = {"max_loras": 8, "max_lora_rank": 64, "quantization": "fp8"} | flags
                runs[f"{title} of rank 64, in {packed['quantization']}", arch] = partial(adapted, ranks=2, **packed)
            elif name == _SEEING:  # The tower's features go into the first three layers.
                seeing = QWEN3_VL_8B.changed({"num_hidden_layers": 4})
                files = Files(seeing.config, processor=seeing.files)
                runs[title, arch] = partial(run_model, CARDS[arch], files, SCENARIOS[:1], **flags)
            else:
                runs[title, arch] = partial(run_published, CARDS[arch], catalogue()[name], **flags)
    return runs


def _print_steps(title: str, report: "Report") -> None:
    memory = ", ".join(f"{size / 2**30:.2f} for {use}" for use, size in report.memory.items())
    where = (
        f"one of {report.ranks} {CARDS[_FULL_DEPTH].name}s" if report.ranks > 1 else f"the {CARDS[_FULL_DEPTH].name}"
    )
    console.print(f"{title} on {where}, with {report.layers} layers run. GiB: {memory}.", soft_wrap=True)
    titles = "Host calls", "Kernels", "To sample", "Copies", "Operand GB", "State GB", "Peak MiB"
    table = Table("Step", *(Column(title, justify="right") for title in titles), box=None)
    for scenario, step in report.steps.items():
        forward, sampling = step.forward, step.sampling
        counts = forward.calls + sampling.calls, forward.kernels + sampling.kernels, sampling.kernels
        table.add_row(
            scenario,
            *map(str, (*counts, forward.copies + sampling.copies)),
            *(f"{size / 1e9:.2f}" for size in (step.operand_bytes, step.state_bytes)),
            f"{step.peak_bytes / 2**20:,.0f}",
        )
    console.print(table, _LEGEND, sep="\n")


def _print_verdict(title: str, arch: int, report: "Report") -> None:
    ranks = f" on {report.ranks} ranks" if report.ranks > 1 else ""
    line = f"{'FAILED' if report.faults else 'ok':6} sm_{arch}, {title}{ranks}: {len(report.builds)} kernels"
    if report.builds:
        shared, room = max(build.shared_bytes for build in report.builds), CARDS[arch].shared_memory_per_block_optin
        registers = max(build.registers for build in report.builds)
        line += f", at most {shared / 1024:.0f} of {room // 1024} KiB of shared memory and {registers} registers"
    console.print(line, *(f"  {fault.kind}: {fault.text}" for fault in report.faults), sep="\n", soft_wrap=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--arch", type=int, nargs="+", choices=list(CARDS))
    parser.add_argument("--model", nargs="+", choices=[*_NAMES, *catalogue()], metavar="NAME",
                        help="Only these, with a table of steps for each on sm_90: %(choices)s.")  # fmt: skip
    parser.add_argument("--quantization", choices=["fp8", "int8"], help="As for `kvrelay serve`.")
    parser.add_argument("--kv-cache-dtype", choices=["fp8"], help="As for `kvrelay serve`.")
    parser.add_argument("--max-loras", type=int, help="As for `kvrelay serve`. It adds the steps with adapters.")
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
        for (title, arch), future in zip(runs, [pool.submit(run) for run in runs.values()], strict=True):
            if (report := future.result()).steps and arch == _FULL_DEPTH and (args.model or title in _NAMES):
                _print_steps(title, report)
            _print_verdict(title, arch, report)
            failures += len(report.faults)
    console.print(f"{failures or 'No'} fault(s), in {time.monotonic() - started:.0f} s. Nothing here ran on a GPU.")
    sys.exit(int(failures > 0))


if __name__ == "__main__":
    main()
