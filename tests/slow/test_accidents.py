"""What an operator may do to `kvrelay serve` by accident."""

import os
import pty
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import psutil
import pytest

from kvrelay.benchmarks.harness.random_model import write_checkpoint
from kvrelay.core.ports import bind
from tests.support.clients import Stream, member, survivors, wait_for, wait_for_restart
from tests.support.outputs import unwritable

FLAGS = ["--engine", "sim", "--prefill", "0", "--max-num-seqs", "1", "--drain-timeout-s", "600"]

pytestmark = [pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc"), pytest.mark.timeout(600)]
needs_mounts = pytest.mark.skipif(os.geteuid() != 0, reason="it needs root")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(write_checkpoint(tmp_path_factory.mktemp("model"), {"vocab_size": 256}))


def free_port():
    with bind("127.0.0.1", 0) as listener:
        return listener.getsockname()[1]


@contextmanager
def launch(model, *flags, port=None, output=None, before=()):
    """Does not wait for it. It has a session and a temporary folder of its own, which show what it leaves behind."""
    port = port or free_port()
    with tempfile.TemporaryDirectory(prefix="a", dir="/tmp") as folder, tempfile.NamedTemporaryFile() as log:
        output = log.fileno() if output is None else output
        command = [*before, sys.executable, "-m", "kvrelay", "serve", model, "--port", str(port), *FLAGS, *flags]
        options = {"env": os.environ | {"TMPDIR": folder}, "start_new_session": True}
        process = subprocess.Popen(command, stdin=output, stdout=output, stderr=output, **options)
        server = SimpleNamespace(
            url=f"http://127.0.0.1:{port}", process=process, folder=Path(folder), said=Path(log.name).read_text
        )
        try:
            yield server
        except Exception as error:
            error.add_note(server.said()[-6000:])
            raise
        finally:
            for leftover in processes(server):
                with suppress(psutil.Error):
                    leftover.kill()
            process.wait()


def processes(server, title=""):
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            words = " ".join(process.cmdline())
            if (os.getsid(process.pid) == server.process.pid or f"{server.folder}/" in words) and title in words:
                found.append(process)
    return survivors(found)


def health(server):
    with suppress(httpx.TransportError):
        return httpx.get(f"{server.url}/health", verify=False).status_code


def wait_until_started(server):
    """For when the banner cannot be read."""
    wait_for(lambda: health(server) == 200, 180)
    main = Path(f"/proc/{server.process.pid}/wchan")
    wait_for(lambda: "nanosleep" in main.read_text(), 60)  # Only the supervising loop sleeps.


def assert_drains(server, stop, status=0):
    endless = Stream(server, max_tokens=30_000).read(1)
    queued = Stream(server, sim_output="All of it.")  # It cannot start before the other leaves.
    stop()
    wait_for(lambda: health(server) == 503, 120)
    endless.read(20).close()
    assert queued.read().text == "All of it." and queued.done
    assert server.process.wait(60) == status
    assert_nothing_is_left(server)


def assert_nothing_is_left(server):
    assert not processes(server) and not list(server.folder.glob("kvrelay-*"))


def test_of_two_servers_that_start_together_one_gets_the_port_and_keeps_it_while_its_frontend_restarts(model):
    port = free_port()
    with launch(model, port=port) as one, launch(model, "--api-key", "k", port=port) as other:
        loser = wait_for(lambda: [it for it in (one, other) if it.process.poll() is not None], 120)[0]
        assert loser.process.returncode == 1 and f"Port {port} on 127.0.0.1 is in use" in loser.said()
        winner, key = other if loser is one else one, {"x-api-key": "k"}
        wait_for(lambda: "is ready" in winner.said(), 180)

        old, (controller,) = member(winner, "f0", **key), processes(winner, "ray::Controller")
        for process in (command := psutil.Process(winner.process.pid), controller):
            process.suspend()
        os.kill(old["pid"], signal.SIGKILL)
        wait_for(lambda: health(winner) is None)
        with launch(model, "--frontends", "2", port=port) as third:
            assert third.process.wait(120) == 1 and "is in use" in third.said()
        for process in (controller, command):
            process.resume()
        wait_for_restart(winner, old, **key)
        winner.process.terminate()
        assert winner.process.wait(60) == 0
    with launch(model, port=port) as successor:
        wait_for(lambda: "is ready" in successor.said(), 180)


@pytest.mark.parametrize("kind", ["full disk", "closed pipe", "full pipe"])
def test_with_output_that_cannot_be_written_the_controller_restarts_and_sigterm_drains(model, kind):
    with unwritable(kind) as output, launch(model, "--enable-log-requests", output=output) as server:
        wait_until_started(server)
        worker = member(server, "w0")
        processes(server, "ray::Controller")[0].kill()
        os.kill(worker["pid"], signal.SIGKILL)
        wait_for_restart(server, worker)
        assert_drains(server, server.process.terminate)


def test_a_terminal_that_closes_drains_however_many_hang_ups_it_sends(model):
    screen, terminal = pty.openpty()
    own_terminal = (
        "import fcntl, os, sys, termios; fcntl.ioctl(0, termios.TIOCSCTTY); os.execv(sys.argv[1], sys.argv[1:])"
    )
    with launch(model, output=terminal, before=[sys.executable, "-c", own_terminal]) as server:
        os.close(terminal)
        shown = b""
        while b"is ready" not in shown:
            shown += os.read(screen, 65536)

        def close_terminal():
            os.close(screen)
            wait_for(lambda: health(server) == 503)
            server.process.send_signal(signal.SIGHUP)

        assert_drains(server, close_terminal)


@pytest.mark.parametrize(
    "moment", ["kvrelay-sweeper", "gcs_server", "raylet/raylet", "ray::Controller", "ray::Work", ""]
)
def test_a_hail_of_sigterms_from_any_moment_on_leaves_nothing(model, moment):
    with launch(model) as server:
        wait_for(lambda: processes(server, moment) if moment else "is ready" in server.said(), 180)
        deadline = time.monotonic() + 120
        while server.process.poll() is None and time.monotonic() < deadline:
            server.process.terminate()
            time.sleep(0.002)
        assert server.process.returncode in (0, 130) and "Traceback" not in server.said()
        assert_nothing_is_left(server)


def test_sigkill_while_ray_starts_leaves_nothing(model):
    with launch(model) as server:
        wait_for(lambda: processes(server, "agent.py"), 180)
        server.process.kill()
        wait_for(lambda: not processes(server) and not list(server.folder.glob("kvrelay-*")), 60)


@pytest.mark.parametrize("with_controller", [True, False])
def test_when_rays_folder_is_deleted_it_says_so_drains_and_fails(model, with_controller):
    with launch(model) as server:
        wait_for(lambda: "is ready" in server.said(), 180)

        def delete():
            shutil.rmtree(next(server.folder.glob("kvrelay-*")))
            if not with_controller:
                processes(server, "ray::Controller")[0].kill()

        assert_drains(server, delete, status=1)
        assert f"error: Ray can start no more processes, because its files in {server.folder}" in server.said()


@needs_mounts
def test_a_folder_that_is_full_for_a_moment_ends_nothing_and_one_that_stays_full_ends_in_a_drain(model):
    small = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=16m small "$TMPDIR" && exec "$@"', "sh"]
    with launch(model, before=small) as server:
        wait_for(lambda: "is ready" in server.said(), 180)
        filler = Path(f"/proc/{server.process.pid}/root{server.folder}/filler")

        def fill():
            with pytest.raises(OSError, match="No space"):
                filler.write_bytes(bytes(2**25))

        fill()
        wait_for(lambda: "No space left on device. If that lasts" in server.said())
        filler.unlink()
        wait_for(lambda: "Ray can write in" in server.said())

        assert_drains(server, lambda: (fill(), processes(server, "ray::Controller")[0].kill()), status=1)
        assert "error: Ray can start no processes, because it cannot write in" in server.said()
