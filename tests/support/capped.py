"""`sim_cluster` in a process of its own, on uvloop as in production, with caps on its memory and its open files."""

import asyncio
import json
import logging
import resource
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import psutil

from tests.support.paths import ROOT

MEMORY_CAP = 3 * 2**30


@contextmanager
def capped_cluster(folder, log, open_files=None, **flags):
    """Yields its `url`, `port` and `process`. `open_files` is the soft and the hard limit."""
    command = [sys.executable, "-m", __name__, json.dumps([str(folder), open_files, flags])]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        log.open("w") as errors,
        subprocess.Popen(command, cwd=ROOT, stderr=errors, **pipes) as it,
    ):
        try:
            port = int(it.stdout.readline() or 0)
            assert port, log.read_text()
            yield SimpleNamespace(url=f"http://127.0.0.1:{port}", port=port, process=psutil.Process(it.pid), log=log)
        finally:
            it.kill()


@contextmanager
def growth(server):
    """Its `mib` is how far the resident memory of the server and its children rose above that at the start."""

    def resident():
        total = 0
        for process in (server.process, *server.process.children()):
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    def follow():
        while not done.wait(0.02):
            grown.mib = max(grown.mib, (resident() - start) // 2**20)

    start, grown, done = resident(), SimpleNamespace(mib=0), threading.Event()
    (thread := threading.Thread(target=follow)).start()
    try:
        yield grown
    finally:
        done.set()
        thread.join()


def cpu_s(server):
    return sum(server.process.cpu_times()[:2])


def send(server, path, body, headers=""):
    """A connection that has sent a request, and has read nothing. `body` is an object, or its bytes."""
    data = body if isinstance(body, bytes) else json.dumps(body, separators=(",", ":")).encode()
    connection = socket.create_connection(("127.0.0.1", server.port), timeout=120)
    with suppress(ConnectionError):  # It may be refused before it is whole.
        connection.sendall(head(path, len(data), headers) + data)
    return connection


def head(path, length, headers=""):
    return f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {length}\r\n{headers}\r\n".encode()


def status(connection):
    """Waits for the reply to begin, and takes none of it. None if the connection was dropped."""
    with suppress(ConnectionError, IndexError):
        return int(connection.recv(16, socket.MSG_PEEK).split()[1])


if __name__ == "__main__":
    folder, open_files, flags = json.loads(sys.argv[1])
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY_CAP, MEMORY_CAP))
    if open_files:
        resource.setrlimit(resource.RLIMIT_NOFILE, open_files)
    logging.basicConfig()

    import uvloop

    from tests.support.threads import sim_cluster

    asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
    with sim_cluster(folder, **flags) as cluster:
        print(cluster.port, flush=True)
        sys.stdin.read()  # Until its parent has gone.
