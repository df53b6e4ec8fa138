"""UCX between the workers of one machine, with no TCP port: every user of the machine could read the pool through one.

This is safe only where a reader copies the blocks by itself, by cross-memory attach (CMA). Otherwise the peer writes
them into the reader's queue in shared memory, and a peer that is killed halfway blocks that queue for good.
"""

import ctypes
import os
import time
from contextlib import suppress
from math import inf
from pathlib import Path

import psutil

# UCX's POSIX shared memory is closed to other users. Its System V kind is open to the group.
_TRANSPORTS = "^tcp,sysv,xpmem,knem"
_SETTLED_S = 1.0  # After a peer's death, for a copy from it that is under way.


def close_port(*, on_gpu: bool) -> bool:
    """Call it before UCX starts. False if the port must stay, on loopback, or if the user has set UCX_TLS."""
    os.environ.setdefault("UCX_NET_DEVICES", "lo")  # UCX otherwise listens on every interface.
    if on_gpu or not _can_read_peers_memory() or os.environ.setdefault("UCX_TLS", _TRANSPORTS) != _TRANSPORTS:
        return False
    os.environ.setdefault("UCX_MM_ERROR_HANDLING", "y")  # NIXL takes only transports that report a dead peer.
    return True


class PeerProcess:
    """A first read waits for the peer's greeting, and with no connection to break, UCX never learns of its death."""

    def __init__(self, pid: int) -> None:
        self._process = psutil.Process(pid)
        self._dead_since = inf

    def is_gone(self) -> bool:
        """From then on, nothing more can arrive from it."""
        with suppress(psutil.NoSuchProcess):
            if self._process.is_running() and self._process.status() != psutil.STATUS_ZOMBIE:
                return False
        self._dead_since = min(self._dead_since, now := time.monotonic())
        return now - self._dead_since >= _SETTLED_S


def _can_read_peers_memory() -> bool:
    """Yama or a seccomp filter may forbid that, and UCX then silently goes without."""
    with suppress(OSError):
        if int(Path("/proc/sys/kernel/yama/ptrace_scope").read_text()) > 1:
            return False
    byte = ctypes.create_string_buffer(1)
    vector, one, no_flags = (ctypes.c_size_t * 2)(ctypes.addressof(byte), 1), ctypes.c_ulong(1), ctypes.c_ulong(0)
    return bool(ctypes.CDLL(None).process_vm_writev(os.getpid(), vector, one, vector, one, no_flags) == 1)
