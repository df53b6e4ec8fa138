"""Runs another project's server on a free port, to be measured beside ours."""

import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from kvrelay.benchmarks.harness.client.endpoint import fetch
from kvrelay.benchmarks.harness.client.stream import ReplyError
from kvrelay.benchmarks.harness.server import Server

_EXIT_S = 10  # For it to free its shared memory.


@contextmanager
def serve_peer(name: str, command: list[str], variables: Mapping[str, str], timeout_s: float) -> Iterator[Server]:
    """The command must take `--port`, and the server must answer at /health."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.NamedTemporaryFile(suffix=".log") as output:
        url, log, started = f"http://127.0.0.1:{port}", Path(output.name), time.monotonic()
        process = subprocess.Popen(
            [*command, "--port", str(port)],
            stdout=output,
            stderr=output,
            env={**os.environ, **variables},
            process_group=0,
        )
        try:
            while not _is_healthy(url):
                if process.poll() is not None or time.monotonic() - started > timeout_s:
                    raise RuntimeError(f"{name} did not become ready.")
                time.sleep(0.1)
            yield Server(url, process, log, time.monotonic() - started)
        except Exception as error:
            error.add_note(f"The log of {name}:\n{log.read_text()[-4000:]}")
            raise
        finally:
            with suppress(psutil.Error):
                family = [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
                process.terminate()
                for member in psutil.wait_procs(family, _EXIT_S)[1]:
                    with suppress(psutil.Error):
                        member.kill()
            process.wait()


def _is_healthy(url: str) -> bool:
    try:
        with suppress(ValueError):  # The answer need not be JSON.
            fetch(url, "../health", timeout_s=5)
    except ReplyError:
        return False
    return True
