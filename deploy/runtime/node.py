"""The machine that an actor finds itself on: its address, its cores, its GPUs and the model's files."""

import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import psutil
import ray

from kvrelay.core.errors import StartupError
from kvrelay.deploy.launch.launch_config import LaunchConfig
from kvrelay.workers.tensors.shard import WHOLE, Shard

# Ray otherwise hides all GPUs but an actor's own, and then CUDA IPC and NVLink cannot reach its peers' memory.
KEEP_GPUS_VISIBLE = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}

_DEFAULTS = {
    "GOMP_SPINCOUNT": "10000",  # With OpenMP's default spin, one other busy program slows a CPU worker five times.
    "TOKENIZERS_PARALLELISM": "false",
    "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1",
}


@dataclass(frozen=True, slots=True)
class Placement:
    node: str
    pid: int
    device: str  # "cpu", "sim", or "cuda:N" as the machine numbers it.
    dtype: str


def address() -> str:
    return str(ray.util.get_node_ip_address())


def node_id() -> str:
    return str(ray.get_runtime_context().get_node_id())


def settle_in(launch: LaunchConfig, *, with_weights: bool, shard: Shard = WHOLE) -> LaunchConfig:
    """Call it before torch or a tokenizer is imported. Returns the launch config with this machine's paths."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    if own := own_gpu():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(int(_resources()["GPU"]))))
        # Its own GPU comes first, because every new thread starts with CUDA's device 0 as its current one.
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(dict.fromkeys([own, *visible.split(",")]))
    launch = launch.fetch_files(with_weights=with_weights, shard=shard)
    return launch.copy_files(scratch(), address(), with_weights=with_weights)


@contextmanager
def naming_originals(launch: LaunchConfig) -> Iterator[None]:
    """Makes an error's message name the user's own file, and not the node's copy."""
    try:
        yield
    except StartupError as error:
        message = str(error)
        for files in launch.pinned:
            message = message.replace(str(files.copy_in(scratch())), str(files.folder))
        raise StartupError(message) from error


def own_gpu() -> str:
    """Empty if Ray has given this actor none."""
    return str(next(iter(ray.get_gpu_ids()), ""))


def gpu_share() -> float:
    return float(ray.get_runtime_context().get_assigned_resources().get("GPU", 0))


def ram_share() -> float:
    """What this actor has of its node's GPUs, which is its claim on the node's memory too."""
    return share / _resources()["GPU"] if (share := gpu_share()) else 1.0


def scratch() -> Path:
    """A folder that lasts as long as this node's Ray. Containers may share Ray's folder, and not their process ids."""
    context = ray.get_runtime_context()
    folder = Path(context.get_temp_dir(), context.get_session_name(), "kvrelay", node_id()[:16])
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def count_cores() -> int:
    """Physical cores, within the container's quota (which Ray reads) and this process's affinity."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    return int(max(1, min(psutil.cpu_count(logical=False) or 1, _resources().get("CPU", 1), allowed)))


def _resources() -> dict[str, float]:
    here = node_id()
    return next(dict(node["Resources"]) for node in ray.nodes() if node["NodeID"] == here)
