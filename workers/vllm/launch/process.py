"""vLLM's processes on one node. They are a process group, which ends when this process does, however that ends."""

import logging
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from itertools import chain
from math import inf
from pathlib import Path

import psutil

from kvrelay.workers.vllm.launch.child_log import ChildLog

logger = logging.getLogger(__name__)

# Starts a watchdog, and becomes the command. The watchdog reads the paths that it is to delete from our pipe, and acts
# at the pipe's end, which even SIGKILL brings. It is orphaned at once, as Ray kills an exiting actor's children.
_GUARDED = """exec 3<&0 0</dev/null
watch() {
    trap '' HUP INT TERM
    while IFS= read -r path <&3; do set -- "$@" "$path"; done
    kill -TERM 0; kill -CONT 0; rm -rf -- "$@"; sleep 1; kill -KILL 0
}
(exec >/dev/null 2>&1; watch "$0" &)
exec "$@" 3<&-"""
_ENTRY_POINTS = """[vllm.general_plugins]
kvrelay = kvrelay.workers.vllm.child.loopback:install
kvrelay_loras = kvrelay.workers.vllm.child.loras:install
"""
_OUR_PACKAGES = ("kvrelay", "llguidance")  # The child gets these from our environment, and the rest from its own.


class VllmProcess:
    def __init__(
        self, command: list[str], environment: dict[str, str], links: dict[str, Path], timeout_s: float
    ) -> None:
        """It runs in a new private folder that has those links."""
        self.log = ChildLog()
        self._timeout_s = timeout_s
        self._stopped_since = inf
        self._family: list[psutil.Process] = []
        self._is_serving = False
        self._prints_all = "VLLM_LOGGING_LEVEL" in environment
        # Its sockets' paths must be short.
        self.folder = folder = Path(tempfile.mkdtemp(prefix="kvrelay-vllm-", dir="/tmp"))
        for name, target in (links | {name: _folder_of(name) for name in _OUR_PACKAGES}).items():
            (folder / name).symlink_to(target)
        (record := folder / "kvrelay_child-0.dist-info").mkdir()
        (record / "METADATA").write_text("Metadata-Version: 2.1\nName: kvrelay-child\nVersion: 0\n")
        (record / "entry_points.txt").write_text(_ENTRY_POINTS)
        python_path = os.pathsep.join(filter(None, [str(folder), environment.get("PYTHONPATH")]))
        self._process = subprocess.Popen(
            ["sh", "-c", _GUARDED, str(folder), *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env=environment | {"PYTHONPATH": python_path, "VLLM_RPC_BASE_PATH": str(folder)},
            process_group=0,
            errors="replace",
        )
        self._reader = threading.Thread(target=self._read, name="vllm log", daemon=True)
        self._reader.start()

    def mark_serving(self) -> None:
        """From now on, its warnings and errors go to our log. Those of a start that fails are put in one message."""
        self._is_serving = True
        self.log.mark_serving()
        self._family = self._find_family()
        assert self._process.stdin is not None
        print(*_shared_memory_of(self._family), sep="\n", file=self._process.stdin, flush=True)

    def problem(self) -> str | None:
        """Why it cannot serve, if that is so. Call it about once a second."""
        if (code := self._process.poll()) is not None:
            self._reader.join(1)  # For its last lines. Other processes of the group may keep the pipe open.
            if code < 0:
                hint = ", which usually means that memory ran out" if code == -signal.SIGKILL else ""
                return f"it was killed by {signal.Signals(-code).name}{hint}"
            return self.log.cause() or f"it exited with code {code}"
        now = time.monotonic()
        self._stopped_since = min(self._stopped_since, now) if self._has_stopped_process() else inf
        if now - self._stopped_since > self._timeout_s:
            return f"one of its processes was frozen for {self._timeout_s:g} s"
        return None

    def close(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()
        self._process.wait()

    def _find_family(self) -> list[psutil.Process]:
        """This reads the state of every process on the machine, so it is not done again once vLLM serves."""
        with suppress(psutil.Error):
            front = psutil.Process(self._process.pid)
            return [front, *front.children(recursive=True)]
        return []

    def _has_stopped_process(self) -> bool:
        for process in self._family or self._find_family():
            with suppress(psutil.Error):
                if process.status() == psutil.STATUS_STOPPED:
                    return True
        return False

    def _read(self) -> None:
        assert self._process.stdout is not None
        with self._process.stdout as lines:
            for printed in lines:
                level, text = self.log.take(printed)
                if text and (self._prints_all or (self._is_serving and level not in ("DEBUG", "INFO"))):
                    logger.log(logging.ERROR if level in ("ERROR", "CRITICAL") else logging.WARNING, "vLLM: %s", text)


def _shared_memory_of(family: list[psutil.Process]) -> Iterator[Path]:
    """The files that they have made for each other. They would outlast a SIGKILL, and keep their RAM."""
    inodes = set()
    for process in family:
        with suppress(OSError):
            maps = Path(f"/proc/{process.pid}/maps").read_text(errors="replace").splitlines()
            inodes |= {int(line.split()[4]) for line in maps if " /dev/shm/" in line}
    for file in chain(*map(Path("/dev/shm").glob, ("psm_*", "sem.mp-*", "vllm_*"))):
        with suppress(OSError):
            if file.stat().st_ino in inodes:
                yield file


def _folder_of(package: str) -> Path:
    spec = find_spec(package)
    assert spec is not None and spec.origin is not None
    return Path(spec.origin).parent
