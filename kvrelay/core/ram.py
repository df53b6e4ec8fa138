"""This machine's memory, as far as its container may use it."""

from contextlib import suppress
from pathlib import Path

import psutil


def free_ram() -> int:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # No container limit: no such files, or the word "max".
        group = Path("/sys/fs/cgroup")
        stats = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        free = min(free, int((group / "memory.max").read_text()) - int(stats["anon"]))
    return free


def own_bytes(pid: int) -> int:
    """What a second process like it would add: not the files that both would map. 0 if it is gone."""
    with suppress(psutil.Error):
        memory = psutil.Process(pid).memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))
    return 0


def gib(size: float) -> str:
    return f"{size / 2**30:,.2f} GiB"
