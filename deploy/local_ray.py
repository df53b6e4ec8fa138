"""A private Ray on this machine, which listens only on loopback, contacts nobody, and leaves nothing behind."""

import logging
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partialmethod
from pathlib import Path
from typing import Any
from unittest import mock

import msgspec
import psutil

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.deploy.connection import prepare_driver

_FOLDER_PREFIX = "kvrelay-"
_ACCESS_FILE = "access.json"

# Ray reads these when it is imported, and its processes inherit them.
_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this is what binds Ray to loopback.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",  # At Ray's 15, any busy program starves the workers and the frontend.
    "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1",  # See `node.py`.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
    "RAY_kill_worker_timeout_milliseconds": "200",  # From `ray.kill` to SIGKILL. A frozen actor needs that.
    # Ray is only the control plane. Without these it takes half as long again to start, and idles at 27%.
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_raylet_report_resources_period_milliseconds": "1000",
    "RAY_memory_monitor_refresh_ms": "0",  # It would kill a worker because some other program grew.
    "HF_HUB_OFFLINE": "1",  # The model's files are on disk before Ray starts.
}

# If we are killed, Ray's own processes and actors die, but the agents in the raylet's group stay, as does the folder.
_SWEEPER = 'read _; kill -s KILL -- "-$1" 2>/dev/null; sleep 1; rm -rf -- "$2"'


@dataclass(frozen=True, slots=True)
class LocalRay:
    vital: dict[str, "subprocess.Popen[bytes]"]

    def dead_process(self) -> str | None:
        return next((name for name, process in self.vital.items() if process.poll() is not None), None)


class Access(msgspec.Struct):
    """What lets this user's other commands join a private Ray. It lies in a folder that only the user can read."""

    name: str
    port: int
    pid: int
    address: str
    token: str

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
    prepare_driver(config.log_format)
    import ray
    from ray._private.node import Node
    from ray._private.services import ConsolePopen

    scratch = Path(tempfile.mkdtemp(prefix=_FOLDER_PREFIX, dir=_short_temp_dir()))
    others = set(psutil.Process().children(recursive=True))
    sweeper = None
    try:
        # In our process group, a SIGTERM or hang-up meant for us would kill Ray in the middle of the drain.
        own_group = partialmethod(ConsolePopen.__init__, process_group=0)
        # Even with no dashboard and no usage statistics, Ray's API server asks the cloud metadata
        # address what machine this is. Nothing here needs that server, or the autoscaler's monitor.
        with (
            mock.patch.object(Node, "start_api_server"),
            mock.patch.object(Node, "start_monitor"),
            mock.patch.object(ConsolePopen, "__init__", own_group),
        ):
            try:
                ray.init(
                    address="local",
                    include_dashboard=False,
                    object_store_memory=100 * 2**20,
                    logging_level=logging.ERROR,
                    _temp_dir=str(scratch / "r"),  # Ray opens its own folder to every user. Ours stays closed.
                )
            except Exception as error:  # Ray raises the base class, as when a busy machine makes it time out.
                raise StartupError(f"Ray could not start: {' '.join(str(error).split())}") from error
        node: Any = ray._private.worker._global_node
        vital = {name: node.all_processes[name][0].process for name in ("raylet", "gcs_server")}
        sweeper = subprocess.Popen(  # Its input closes when we die.
            ["sh", "-c", _SWEEPER, "kvrelay-sweeper", str(vital["raylet"].pid), scratch],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        access = Access(config.name, config.port, os.getpid(), node.gcs_address, os.environ["RAY_AUTH_TOKEN"])
        (scratch / _ACCESS_FILE).write_bytes(msgspec.json.encode(access))
        yield LocalRay(vital)
    finally:
        ours = set(psutil.Process().children(recursive=True)) - others
        if sweeper:
            sweeper.kill()
        ray.shutdown()
        for process in ours:
            with suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(ours, timeout=0.5)
        shutil.rmtree(scratch, ignore_errors=True)


def _short_temp_dir() -> str:
    """Ray puts Unix sockets about 85 characters below it, and their paths may have only 103."""
    folder = tempfile.gettempdir()
    return folder if len(folder) <= 15 else "/tmp"
