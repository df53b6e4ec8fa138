"""Finds the RDMA cards that NIXL cannot see. UCX then moves the blocks over TCP, and says nothing.

NIXL's wheel brings a libibverbs of its own, with a driver for mlx5 alone. The system's drivers register with the
system's libibverbs, except EFA's if it has the same private ABI as the wheel's. So the library itself is asked.
"""

import ctypes
import os
from contextlib import suppress
from pathlib import Path

DEVICES = Path("/dev/infiniband")


def cards(devices: Path = DEVICES) -> dict[str, str]:
    """Each card's kernel driver, by its name. A container's sysfs also lists the cards that it was not given."""
    sysfs = Path(os.environ.get("SYSFS_PATH", "/sys"))  # As libibverbs does.
    found = {}
    for device in sorted(devices.glob("uverbs*")):
        folder = sysfs / "class/infiniband_verbs" / device.name
        driver = folder / "device/driver"
        with suppress(OSError):
            found[(folder / "ibdev").read_text().strip()] = driver.resolve().name if driver.exists() else "software"
    return found


def cards_that_nixl_misses() -> dict[str, str]:
    """Empty in a process that has not started UCX."""
    if not (present := cards()):
        return {}
    mapped = (line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines())
    module = next((path for path in mapped if "/libuct_ib.so" in path and Path(path).exists()), None)
    if module is None:
        return {}
    seen = _list_devices(ctypes.CDLL(module))  # Its symbols include those of the libibverbs that it is linked with.
    return {name: driver for name, driver in present.items() if name not in seen}


def _list_devices(verbs: ctypes.CDLL) -> set[str]:
    verbs.ibv_get_device_list.restype = ctypes.POINTER(ctypes.c_void_p)
    verbs.ibv_get_device_name.restype = ctypes.c_char_p
    count = ctypes.c_int()
    if not (devices := verbs.ibv_get_device_list(ctypes.byref(count))):
        return set()
    names = {verbs.ibv_get_device_name(ctypes.c_void_p(device)).decode() for device in devices[: count.value]}
    verbs.ibv_free_device_list(devices)
    return names
