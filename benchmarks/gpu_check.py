"""Checks the GPU path on one card, offline, with random weights.

    python -m kvrelay.benchmarks.gpu_check

It goes on after a failure, so that one run shows every fault. The steps run side by side, as most of their time goes
to starting and compiling, and so need about 60 GiB of GPU memory: `--jobs 1` needs 20. With a second card it also
splits a worker between the two. `--rehearse` runs the same steps on the CPU with a tiny model and Triton's
interpreter, which tests this script and says nothing about a GPU.
"""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pkgutil import resolve_name

from kvrelay.benchmarks.gpu.setup import Setup
from kvrelay.benchmarks.gpu.steps import Parts, command, parser_for

# Each step's function, and how many processes may share its parts. The slowest come first.
_STEPS = {
    "overlap": ("server_checks:check_overlap", 1),
    "hand-off": ("server_checks:check_hand_off", 1),
    "graphs": ("graph_checks:check_graphs", 1),
    "mixture-graphs": ("graph_checks:check_moe_graphs", 1),
    "kernels": ("kernel_checks:check_kernels", 4),
    "experts": ("kernel_checks:check_experts", 2),
    "sampler": ("kernel_checks:check_sampler", 1),
    "ranks": ("server_checks:check_ranks", 1),
}


def _step(function: str, setup: Setup) -> Parts:
    """Imported in the step's own process, so that a fault in one module spares the other steps."""
    yield from resolve_name(f"kvrelay.benchmarks.gpu.{function}")(setup)


def main() -> None:
    parser = parser_for(__doc__, list(_STEPS))
    parser.add_argument("--jobs", type=int, help="Processes at a time. Default: one for each core, or 1 to rehearse.")
    args = parser.parse_args()
    jobs = max(1, args.jobs or (1 if args.rehearse else os.cpu_count() or 1))
    if jobs > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "2")
    with command(args) as steps, ThreadPoolExecutor(jobs) as pool:
        runs = []
        for name in (name for name in _STEPS if name in args.only):
            function, most = _STEPS[name]
            stride = min(most, jobs)
            runs += [pool.submit(steps.run, name, partial(_step, function), first, stride) for first in range(stride)]
        for run in runs:
            run.result()


if __name__ == "__main__":
    main()
