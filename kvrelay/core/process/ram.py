"""This machine's memory, as far as this process's control groups let it be used."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

# Version 2's names, and then version 1's. A group has only one version's.
_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")
_HELD_STATS = ("anon", "shmem"), ("total_rss", "total_shmem")  # Unlike cached files, these cannot be reclaimed.


def free_ram(proc: Path = Path("/proc/self")) -> int:
    """The least that the machine, the process's own group or any group above it has left."""
    rooms = (limit - held for group in _memory_groups(proc) for limit, held in _limits(group))
    return max(0, min([psutil.virtual_memory().available, *rooms]))


def total_ram(proc: Path = Path("/proc/self")) -> int:
    """The least that the machine, the process's own group or any group above it allows."""
    limits = (limit for group in _memory_groups(proc) for limit, _ in _limits(group))
    return min([psutil.virtual_memory().total, *limits])


def own_bytes(pid: int) -> int:
    """The resident memory of the process and its descendants, without mapped files, which others share. 0 if gone."""
    total = 0
    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            memory = process.memory_info()
            total += int(memory.rss - getattr(memory, "shared", 0))
    return total


def gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"


def _memory_groups(proc: Path) -> Iterator[Path]:
    """The folders of the process's group and its ancestors, as far up as they are mounted."""
    paths = {}  # By the type of file system.
    for line in _read(proc / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _read(proc / "mountinfo").split("\n"):
        mount, _, source = (part.split(" ") for part in line.partition(" - "))
        if (own := paths.get(source[0])) is None or (source[0] == "cgroup" and "memory" not in source[-1].split(",")):
            continue
        # A container with no cgroup namespace sees the host's name for its group, and that group at the mount point.
        root, point = PurePosixPath(_unescaped(mount[3])), Path(_unescaped(mount[4]))
        if own.is_relative_to(root) and ".." not in (below := own.relative_to(root)).parts:
            yield from (point / group for group in (below, *below.parents))
        elif root.name == "..":  # Mounted from above the namespace, which hides the names in between.
            yield point


def _limits(group: Path) -> list[tuple[int, int]]:
    """Each of the group's limits, with what the group holds."""
    stats = {name: int(value) for name, value in re.findall(r"(\w+) (\d+)", _read(group / "memory.stat"))}
    held = max(sum(stats.get(name, 0) for name in names) for names in _HELD_STATS)
    limits = [int(text) for name in _LIMIT_FILES if (text := _read(group / name).strip()).isdecimal()]  # Or "max".
    if "hierarchical_memory_limit" in stats:  # Version 1 also gives the limit of ancestors that are not mounted.
        limits.append(stats["hierarchical_memory_limit"])
    return [(limit, held) for limit in limits]


def _read(file: Path) -> str:
    with suppress(OSError):
        return os.fsdecode(file.read_bytes())
    return ""


def _unescaped(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)
