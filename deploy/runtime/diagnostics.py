"""A running worker's diagnostics, for `kvrelay doctor`."""

import os
import platform
import resource
import shutil
import subprocess
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.vllm.environment import check_vllm, read_environment
from kvrelay.kvtransfer import rdma

PACKAGES = ["kvrelay", "ray", "torch", "triton", "nixl", "transformers", "pillow"]
VLLM_PACKAGES = ["vllm", "vllm's python", "vllm's torch", "vllm's nixl"]
SLOW_KERNELS = "torch's operators"

_SHARED_MEMORY = "/dev/shm"

# A worker serves with the first three only after it has checked them against the reference.
_KERNELS = {
    "TritonKernels": "Triton, equal to the reference",
    "CompiledKernels": "compiled C, equal to the reference",
    "WideningKernels": "torch's operators, and compiled C for quantised weights and recurrent state",
    "CpuKernels": SLOW_KERNELS,
}


def diagnose(worker: Any, config: ServeConfig) -> dict[str, str]:
    """`worker` is its `WorkerInterface` or `FollowerInterface`."""
    facts = {"python": platform.python_version(), "dtype": worker.dtype_name, "hardware": platform.machine()}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            facts[package] = version(package)
    facts["niceness"] = str(os.getpriority(os.PRIO_PROCESS, 0))
    facts["ucx"] = " ".join(f"{name}={value}" for name, value in sorted(os.environ.items()) if name.startswith("UCX_"))
    facts["rdma"] = ", ".join(sorted(path.name for path in rdma.DEVICES.glob("uverbs*")))
    facts["rdma missed"] = ", ".join(f"{name} ({driver})" for name, driver in rdma.cards_that_nixl_misses().items())
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    facts["memlock"] = "unlimited" if locked == resource.RLIM_INFINITY else f"{locked // 2**20} MiB"
    facts["visible gpus"] = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if kind := worker.kernels_name:
        facts["kernels"] = _KERNELS.get(kind, kind)
    if worker.device_name == "cuda":
        facts["hardware"] = _describe_gpu() if config.abilities.is_native else _describe_gpu_without_torch()
    if config.engine == "vllm":
        facts |= _vllm_environment(config) | _vllm_surroundings(on_gpu=worker.device_name == "cuda")
    return facts


def _vllm_environment(config: ServeConfig) -> dict[str, str]:
    """As the worker's next start would find it."""
    facts = {}
    try:
        found = read_environment(config.vllm_python)
        facts = {name if name == "vllm" else f"vllm's {name}": it for name, it in found.versions.items()}
        facts |= {"vllm's nixl": found.nixl} if found.nixl else {}
        check_vllm(config.vllm_python, needs_nixl=config.may_hand_off)
    except StartupError as error:
        return facts | {"vllm problem": str(error)}
    return facts | {"vllm problem": ""}


def _vllm_surroundings(*, on_gpu: bool) -> dict[str, str]:
    home_cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    cache = Path(os.environ.get("VLLM_CACHE_ROOT") or home_cache / "vllm").expanduser().absolute()
    existing = next(folder for folder in (cache, *cache.parents) if os.access(folder, os.F_OK))
    is_writable = existing.is_dir() and os.access(existing, os.W_OK)
    compilers = {"gcc": [os.environ.get("CC") or "gcc", "clang"]}
    if on_gpu:
        compilers["nvcc"] = ["nvcc", f"{os.environ.get('CUDA_HOME') or '/usr/local/cuda'}/bin/nvcc"]
    facts = {
        "unwritable cache": "" if is_writable else str(cache),
        "compilers missed": " or ".join(name for name, ways in compilers.items() if not any(map(shutil.which, ways))),
    }
    with suppress(OSError):
        facts["shared memory mib"] = str(shutil.disk_usage(_SHARED_MEMORY).total // 2**20)
    return facts


def _describe_gpu_without_torch() -> str:
    """Ours may be built for CPUs, and a CUDA context would take memory from the engine."""
    own = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    query = [
        "nvidia-smi",
        f"--id={own}",
        "--query-gpu=name,memory.total,driver_version",
        "--format=csv,noheader,nounits",
    ]
    try:
        name, mib, driver = subprocess.check_output(query, text=True, timeout=8).strip().rsplit(", ", 2)
    except (OSError, ValueError, subprocess.SubprocessError):
        return "a GPU that nvidia-smi does not describe"
    memory = f", {int(mib) / 2**10:.0f} GiB" if mib.isdigit() else ""  # A GPU that shares the host's memory gives none.
    return f"{name}{memory}, driver {driver}"


def _describe_gpu() -> str:
    import torch

    from kvrelay.workers.startup.device import driver_version

    card, others = torch.cuda.get_device_properties(0), range(1, torch.cuda.device_count())
    reached = sum(torch.cuda.can_device_access_peer(0, other) for other in others)
    peers = f", peer access to {reached} of {len(others)} other GPU(s)" if others else ""
    software = f"CUDA {torch.version.cuda}, driver {driver_version() or 'unknown'}"
    return f"{card.name}, {card.total_memory / 2**30:.0f} GiB, {software}{peers}"
