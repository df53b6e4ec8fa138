"""Ray nodes in network namespaces of their own, joined by a bridge and by nothing else."""

import ctypes
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil
import pytest
from huggingface_hub.constants import HF_HOME

from tests.support.clients import wait_for

needs_namespaces = pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0 or not shutil.which("ip"), reason="it needs root and iproute2"
)

HEAD = "10.77.0.1"
ADDRESS = f"{HEAD}:6379"


def _ip(command):
    return subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True).stdout


def command(name):
    return str(Path(sys.executable).with_name(name))


class Nodes:
    """The first is the head. Each other has its own process ids too, so that it can vanish whole."""

    def __init__(self, stack):
        self._stack = stack
        self._prefix = f"kvrelay-{secrets.token_hex(3)}-"
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="n", dir="/tmp")))
        self._processes = {}
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")  # Or a head asks the cloud's metadata address.

    def add(self, *flags, hidden=None):
        """Starts one with those flags of `ray start`, and returns its address. It finds the folder `hidden` empty."""
        number = len(self._processes) + 1
        space, head, address = f"{self._prefix}{number}", f"{self._prefix}1", f"10.77.0.{number}"
        _ip(f"netns add {space}")
        self._stack.callback(_ip, f"netns del {space}")
        if number == 1:
            _ip(f"-n {space} link add eth0 type bridge")
        else:
            _ip(f"-n {space} link add eth0 type veth peer name port{number} netns {head}")
            _ip(f"-n {head} link set port{number} master eth0 up")
        for step in (
            f"addr add {address}/24 dev eth0",
            "link set eth0 up",
            "link set lo up",
            "route add default dev eth0",
        ):
            _ip(f"-n {space} {step}")

        apart = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"] if number > 1 else []
        if hidden:  # `ip netns exec` gives it mounts of its own.
            apart += ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(hidden)]
        role = (
            ["--address", ADDRESS] if number > 1 else ["--head", "--disable-usage-stats", f"--temp-dir={self.folder}"]
        )
        start = [command("ray"), "start", "--block", "--node-ip-address", address, "--object-store-memory=100000000"]
        log = self.folder / f"{number}.log"
        env = os.environ | {"HOME": str(self.folder), "HF_HOME": HF_HOME}
        with log.open("w") as output:
            process = psutil.Popen(
                ["ip", "netns", "exec", space, *apart, *start, *role, *flags], stdout=output, stderr=output, env=env
            )
        self._processes[address] = process
        self._stack.callback(_kill_tree, process)
        wait_for(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None, 120)
        assert process.poll() is None, log.read_text()
        if number == 1:
            self._stack.enter_context(_inside(space))
        return address

    def lose(self, address):
        """The cable goes first, so that no peer is told."""
        _ip(f"link set port{address.rpartition('.')[2]} down")
        _kill_tree(self._processes[address])

    def terminate(self, address):
        """SIGTERM to its `ray start`, as Kubernetes sends to a pod that is deleted."""
        self._processes[address].children()[0].terminate()

    def bytes_sent(self, address):
        lines = _ip(f"-s link show port{address.rpartition('.')[2]}").splitlines()
        return int(lines[next(at for at, line in enumerate(lines) if "RX:" in line) + 1].split()[0])

    def process_names(self):
        names = []
        for process in (
            child for root in self._processes.values() if root.poll() is None for child in root.children(True)
        ):
            with suppress(psutil.Error):
                names += process.cmdline()[:1]
        return names


@contextmanager
def ray_nodes(**variables):
    """From the first `add` on, this thread and what it starts are on the head."""
    environment = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_worker_prestart": "0",
        "RAY_worker_niceness": "0",
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "UCX_TLS": "tcp",  # Or UCX finds that the nodes share their memory.
    }
    with mock.patch.dict(os.environ, environment | variables), ExitStack() as stack:
        os.environ.pop("UCX_NET_DEVICES", None)  # A worker in an earlier test's process has set it to loopback.
        yield Nodes(stack)


@contextmanager
def _inside(space):
    def enter(file):
        assert ctypes.CDLL(None).setns(file.fileno(), 0) == 0

    with Path("/proc/thread-self/ns/net").open() as outside, Path("/run/netns", space).open() as inside:
        enter(inside)
        try:
            yield
        finally:
            enter(outside)


def _kill_tree(root):
    if root.poll() is None:
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()
        root.wait()
