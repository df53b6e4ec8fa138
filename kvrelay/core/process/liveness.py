"""Whether another process still runs."""

from contextlib import suppress

import psutil


def is_alive(process: psutil.Process) -> bool:
    """psutil's own `is_running` is also true of a zombie."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
