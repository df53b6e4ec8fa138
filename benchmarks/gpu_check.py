"""Checks the GPU path on one card, offline, with random weights.

    python -m kvrelay.benchmarks.gpu_check

It goes on after a failure, so that one run shows every fault. The steps run side by side, as most of their time goes
to starting and compiling, and so need about 60 GiB of GPU memory: `--jobs 1` needs 20. With a second card it also
splits a worker between the two. `--rehearse` runs the same steps on the CPU with a tiny model and Triton's
interpreter, which tests this script and says nothing about a GPU.

The steps for images and adapters follow those. The tiers step then runs alone, as it takes times, and the vllm step
last and alone. That is skipped unless this interpreter has vLLM, or `--vllm-python` names one.
"""

import os
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import inf
from pkgutil import resolve_name

from kvrelay.benchmarks.gpu.setup import Setup
from kvrelay.benchmarks.gpu.steps import Parts, Steps, command, parser_for
from kvrelay.core.errors import StartupError
from kvrelay.core.vllm.environment import check_vllm

# Each step's function, and how many processes may share its parts. The slowest come first.
_STEPS = {
    "overlap": ("server_checks:check_overlap", 1),
    "speculation": ("speculation_checks:check_speculation", 1),
    "hand-off": ("server_checks:check_hand_off", 1),
    "family-graphs": ("graph_checks:check_family_graphs", 1),
    "graphs": ("graph_checks:check_graphs", 1),
    "mixture-graphs": ("graph_checks:check_moe_graphs", 1),
    "kernels": ("kernel_checks:check_kernels", 4),
    "layer-state": ("kernel_checks:check_layer_state", 3),
    "experts": ("kernel_checks:check_experts", 2),
    "products": ("product_checks:check_products", 2),
    "sampler": ("kernel_checks:check_sampler", 1),
    "ranks": ("server_checks:check_ranks", 1),
}
_LATER_STEPS = {  # The card has no room for these beside all of those.
    "images": ("image_checks:check_served_images", 1),
    "adapters": ("adapter_checks:check_served_adapters", 1),
    "image-graphs": ("image_checks:check_image_graphs", 1),
    "adapter-graphs": ("adapter_checks:check_adapter_graphs", 1),
}


def _step(function: str, setup: Setup, **options: object) -> Parts:
    """Imported in the step's own process, so that a fault in one module spares the other steps."""
    yield from resolve_name(f"kvrelay.benchmarks.gpu.{function}")(setup, **options)


def _run_vllm(steps: Steps, python: str | None) -> None:
    """Alone, since vLLM sizes its pool by how the card's free memory changes while it starts."""
    try:
        check_vllm(python, needs_nixl=True)
    except StartupError as error:
        print(f"{'skip':6} vllm: {error}", flush=True)
    else:
        steps.silence_s = inf  # It compiles for minutes as it starts.
        steps.run("vllm", partial(_step, "vllm_checks:check_vllm_engine", python=python))


def main() -> None:
    parser = parser_for(__doc__, [*_STEPS, *_LATER_STEPS, "tiers", "vllm"])
    parser.add_argument("--jobs", type=int, help="Processes at a time. Default: one for each core, or 1 to rehearse.")
    parser.add_argument("--vllm-python", help="The interpreter that has vLLM. Default: this one.")
    args = parser.parse_args()
    if args.vllm_python is not None:
        try:
            check_vllm(args.vllm_python, needs_nixl=True)
        except StartupError as error:
            sys.exit(f"error: {error}")
    jobs = max(1, args.jobs or (1 if args.rehearse else os.cpu_count() or 1))
    if jobs > 1:
        os.environ.setdefault("OMP_NUM_THREADS", "2")
    with command(args, needs_torch=args.only != ["vllm"]) as steps, ThreadPoolExecutor(jobs) as pool:
        for together in _STEPS, _LATER_STEPS:
            runs = []
            for name in (name for name in together if name in args.only):
                function, most = together[name]
                step, stride = partial(_step, function), min(most, jobs)
                runs += [pool.submit(steps.run, name, step, first, stride) for first in range(stride)]
            for run in runs:
                run.result()
        if "tiers" in args.only:
            steps.run("tiers", partial(_step, "tier_checks:check_tiers"))
        if "vllm" in args.only:
            _run_vllm(steps, args.vllm_python)


if __name__ == "__main__":
    main()
