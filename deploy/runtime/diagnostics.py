"""A running worker's diagnostics, for `kvrelay doctor`."""

import os
import platform
import resource
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from kvrelay.kvtransfer import rdma

PACKAGES = ["kvrelay", "ray", "torch", "triton", "nixl", "transformers"]
SLOW_KERNELS = "torch's operators"

# A worker serves with the first two only after it has checked them against the reference.
_KERNELS = {
    "TritonKernels": "Triton, equal to the reference",
    "CompiledKernels": "compiled C, equal to the reference",
    "CpuKernels": SLOW_KERNELS,
}


def diagnose(worker: Any) -> dict[str, str]:
    """`worker` is its `WorkerInterface`, or a `Follower`."""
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
        facts["hardware"] = _describe_gpu()
    return facts


def _describe_gpu() -> str:
    import torch

    from kvrelay.workers.startup.device import driver_version

    card, others = torch.cuda.get_device_properties(0), range(1, torch.cuda.device_count())
    reached = sum(torch.cuda.can_device_access_peer(0, other) for other in others)
    peers = f", peer access to {reached} of {len(others)} other GPU(s)" if others else ""
    software = f"CUDA {torch.version.cuda}, driver {driver_version() or 'unknown'}"
    return f"{card.name}, {card.total_memory / 2**30:.0f} GiB, {software}{peers}"
