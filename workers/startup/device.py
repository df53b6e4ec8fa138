"""Chooses a rank's device, and refuses a GPU that cannot serve."""

import ctypes
import warnings

import torch

from kvrelay.core.errors import StartupError

# Older cards have no bfloat16 matmuls, and too little shared memory for the attention kernels.
LEAST_CAPABILITY = (8, 0)
# By CUDA's major version: docs.nvidia.com/deploy/cuda-compatibility/minor-version-compatibility.html
_LEAST_DRIVER = {"12": 525, "13": 580}


def choose_device(choice: str) -> torch.device:
    """`choice` is --device."""
    if choice == "cpu":
        return torch.device("cpu")
    if choice == "cuda":
        require_gpu("--device cuda was asked for")
    elif not torch.cuda.is_available():
        return torch.device("cpu")
    device = torch.device("cuda", torch.cuda.current_device())
    card = torch.cuda.get_device_properties(device)
    if (card.major, card.minor) < LEAST_CAPABILITY:
        raise StartupError(
            f"The {card.name} has compute capability {card.major}.{card.minor}, and kvrelay needs "
            f"{LEAST_CAPABILITY[0]}.{LEAST_CAPABILITY[1]} (Ampere) or later. Use a newer GPU, or --device cpu."
        )
    return device


def require_gpu(reason: str) -> None:
    """Raises unless torch can use a GPU. `reason` is a clause that says why there should be one."""
    with warnings.catch_warnings(record=True) as caught:  # torch gives CUDA's own error only as a warning.
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return
    driver = driver_version()
    found = f"NVIDIA's driver is {driver}." if driver else "No NVIDIA driver answers."
    if (cuda := torch.version.cuda) is None:
        build = "It is built without CUDA: install a CUDA build."
    elif least := _LEAST_DRIVER.get(cuda.partition(".")[0]):
        build = f"It is built for CUDA {cuda}, which needs driver {least} or later."
    else:
        build = f"It is built for CUDA {cuda}."
    said = "".join(f' torch says: "{warning.message}"' for warning in caught[:1])
    raise StartupError(
        f"{reason}, but torch {torch.__version__} finds no GPU that it can use. {build} {found}{said} "
        "To serve on the CPU, use --device cpu."
    )


def driver_version() -> str | None:
    """From NVML, which comes with the driver and answers even when CUDA cannot start."""
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    if nvml.nvmlInit_v2():
        return None
    version = ctypes.create_string_buffer(80)
    failed = nvml.nvmlSystemGetDriverVersion(version, len(version))
    nvml.nvmlShutdown()
    return None if failed else version.value.decode()
