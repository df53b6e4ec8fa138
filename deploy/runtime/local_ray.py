"""A private Ray on this machine, which listens only on loopback, contacts nobody, and leaves nothing behind."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import msgspec
import psutil

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.process.liveness import is_alive
from kvrelay.deploy.runtime.connection import prepare_driver
from kvrelay.deploy.runtime.log_space import free_old_lines

_FOLDER_PREFIX = "kvrelay-"
_ACCESS_FILE = "access.json"
_FULL_FOR_S = 30.0  # Ray recovers when there is room again, so a folder that is full for a moment ends nothing.
_REAPING_S = 0.5
_DYING_S = 10.0

# Ray reads these when it is imported, and its processes inherit them.
_ENVIRONMENT = {
    "GRPC_VERBOSITY": "ERROR",  # Or a frontend on Serve prints each handshake that fails with a collector of traces.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this is what binds Ray to loopback.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",  # At Ray's 15, any busy program starves the workers and the frontend.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # See `node.py`.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_kill_worker_timeout_milliseconds": "200",  # From `ray.kill` to SIGKILL. A frozen actor needs that.
    # Ray is only the control plane. Without these it starts 50% more slowly, and idles at 27% of a core.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_memory_monitor_refresh_ms": "0",  # It would kill a worker because some other program grew.
}

# Cleans up if we are killed: Ray's main processes and actors then die, but the raylet's agents and the folder stay.
# It reads the id of the raylet's process group from its input, and waits for our death to close that input.
_SWEEPER = """trap '' HUP INT TERM; read group && { read _; kill -s KILL -- "-$group"; }; sleep 1; rm -rf -- "$1" """


class LocalRay:
    def __init__(self, vital: dict[str, "subprocess.Popen[bytes]"], session: Path) -> None:
        self._vital = vital
        self._session = session
        self._full_since: float | None = None

    def dead_process(self) -> str | None:
        return next((name for name, process in self._vital.items() if process.poll() is not None), None)

    def trim_logs(self) -> None:
        free_old_lines(self._session / "logs")

    def why_nothing_starts(self, warn: Callable[[str], None]) -> str | None:
        """A new process finds the raylet by a socket in the session's folder, and dies if it cannot log there."""
        folder, advice = self._session.parents[1], "Set TMPDIR to a short path that has room and that nothing cleans."
        if not (self._session / "sockets/raylet").exists():
            return f"Ray can start no more processes, because its files in {folder} were deleted. {advice}"
        try:
            with tempfile.TemporaryFile(buffering=0, dir=self._session / "logs") as probe:
                probe.write(bytes(4096))
        except OSError as error:
            problem = f"Ray can start no processes, because it cannot write in {folder}: {error.strerror}."
            if self._full_since is None:
                self._full_since = time.monotonic()
                warn(f"{problem} If that lasts for {_FULL_FOR_S:g} s, the cluster stops.")
            return f"{problem} {advice}" if time.monotonic() - self._full_since >= _FULL_FOR_S else None
        if self._full_since is not None:
            self._full_since = None
            warn(f"Ray can write in {folder} again.")
        return None


class Access(msgspec.Struct):
    """What lets this user's other commands join a private Ray. It lies in a folder that only the user can read."""

    name: str
    port: int
    pid: int
    address: str
    token: str
    host: str = "127.0.0.1"  # With `port`, the API's address.

    def adopt_credentials(self) -> str:
        """Call it before Ray is imported. Returns the address."""
        os.environ.update(_ENVIRONMENT, RAY_AUTH_TOKEN=self.token)
        return self.address


def find_private_rays() -> Iterator[Access]:
    for file in Path(_short_temp_dir()).glob(f"{_FOLDER_PREFIX}*/{_ACCESS_FILE}"):
        with suppress(OSError, msgspec.DecodeError):
            if file.stat().st_uid == os.getuid():
                access = msgspec.json.decode(file.read_bytes(), type=Access)
                if psutil.pid_exists(access.pid):
                    yield access


@contextmanager
def local_ray(config: ServeConfig) -> Iterator[LocalRay]:
    assert "ray" not in sys.modules, "Ray was imported before it could be confined to loopback"
    # A token in the environment keeps Ray from writing one into the user's home.
    os.environ.update(_ENVIRONMENT, RAY_AUTH_TOKEN=secrets.token_hex(32))
    os.environ["HF_HUB_OFFLINE"] = "1"  # The commands fetch the model's files, and Ray's processes only read them.
    prepare_driver(config.log_format)
    import ray

    with ExitStack() as stack:
        try:
            scratch, sweeper = stack.enter_context(_swept_folder())
            stack.callback(_stop_ray, set(psutil.Process().children(recursive=True)))
            # Ray opens its own folder to every user, so that lies inside ours, which stays closed.
            vital, context = _start_ray(scratch / "r", sweeper), ray.get_runtime_context()
            token = os.environ["RAY_AUTH_TOKEN"]
            access = Access(config.name, config.port, os.getpid(), context.gcs_address, token, config.host)
            (scratch / _ACCESS_FILE).write_bytes(msgspec.json.encode(access))
        except Exception as error:  # Ray raises the base class, as when a busy machine makes it time out.
            raise StartupError(f"Ray could not start: {' '.join(str(error).split())}") from error
        yield LocalRay(vital, Path(context.get_temp_dir(), context.get_session_name()))


@contextmanager
def _swept_folder() -> Iterator[tuple[Path, IO[bytes]]]:
    """Yields a new folder, and the sweeper's input."""
    scratch = Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=_short_temp_dir()))
    command, quiet = ["sh", "-c", _SWEEPER, "kvrelay-sweeper", str(scratch)], subprocess.DEVNULL
    with subprocess.Popen(command, 0, stdin=subprocess.PIPE, stderr=quiet, start_new_session=True) as sweeper:
        assert sweeper.stdin is not None
        try:
            yield scratch, sweeper.stdin
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
            sweeper.kill()


def _start_ray(folder: Path, sweeper: IO[bytes]) -> dict[str, "subprocess.Popen[bytes]"]:
    """Returns the processes that Ray cannot run without, by name."""
    from kvrelay.deploy.runtime.ray_internals import start_private

    started: dict[str, subprocess.Popen[bytes]] = {}  # By program.

    def in_own_group(command: list[str], **options: Any) -> "subprocess.Popen[bytes]":
        """In our process group, a SIGTERM or hang-up meant for us would kill Ray in the middle of the drain."""
        started[program := Path(command[0]).name] = process = subprocess.Popen(command, process_group=0, **options)
        if program == "raylet":
            sweeper.write(b"%d\n" % process.pid)
        return process

    start_private(folder, in_own_group)
    return {name: started[name] for name in ("raylet", "gcs_server")}


def _stop_ray(others: set[psutil.Process]) -> None:
    """Ends all of our descendants but `others`."""
    from kvrelay.deploy.runtime.ray_internals import disconnect

    us = psutil.Process()
    children, ours = set(us.children()) - others, set(us.children(recursive=True)) - others
    try:
        disconnect()
    finally:
        for child in children:
            with suppress(psutil.Error):
                child.suspend()
        ours |= set(us.children(recursive=True)) - others
        for process in ours:
            with suppress(psutil.Error):
                process.kill()
        _wait_for_end(list(ours))


def _wait_for_end(processes: list[psutil.Process]) -> None:
    """A killed process needs the CPU to die. Zombies get only a moment, since a container may have no reaper."""
    deadline = time.monotonic() + _DYING_S
    while processes and time.monotonic() < deadline:
        _, left = psutil.wait_procs(processes, timeout=_REAPING_S)
        processes = list(filter(is_alive, left))


def _short_temp_dir() -> str:
    """Ray puts Unix sockets about 85 characters below it, and their paths may have only 103."""
    folder = tempfile.gettempdir()
    return folder if len(folder) <= 15 else "/tmp"
