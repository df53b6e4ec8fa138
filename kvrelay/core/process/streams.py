"""Standard output and error that never raise and never block. What cannot be written is dropped."""

import atexit
import io
import os
import queue
import select
import stat
import sys
import threading
from contextlib import suppress
from typing import TextIO

_MAX_WAITING_BYTES = 2**22
_EXIT_WAIT_S = 2.0  # How long the exit waits for a slow reader.


class _Backlog:
    """The unwritten output for one pipe, socket or terminal. Its reader may stall, so a thread does the writing."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        # A signal's handler may log, so both must be reentrant.
        self._queue = queue.SimpleQueue[bytes | threading.Event]()  # noqa: TID251  (No `get` has a timeout.)
        self._lock = threading.RLock()
        self._waiting_bytes = 0
        threading.Thread(target=self._run, name="output", daemon=True).start()
        atexit.register(self._finish)

    def put(self, data: bytes) -> None:
        with self._lock:
            if self._waiting_bytes < _MAX_WAITING_BYTES:
                self._waiting_bytes += len(data)
                self._queue.put(data)

    def _run(self) -> None:
        while True:
            if isinstance(data := self._queue.get(), threading.Event):
                data.set()
                continue
            _write(self._fd, data)
            with self._lock:
                self._waiting_bytes -= len(data)

    def _finish(self) -> None:
        self._queue.put(written := threading.Event())
        written.wait(_EXIT_WAIT_S)


# By device and inode, so that output and errors that go to one place keep their order.
_backlogs: dict[tuple[int, int], _Backlog] = {}


class _Sink(io.RawIOBase):
    def __init__(self, fd: int) -> None:
        self._fd, self.name = fd, fd
        self._backlog: _Backlog | None = None
        if not stat.S_ISREG((file := os.fstat(fd)).st_mode):
            place = file.st_dev, file.st_ino
            self._backlog = _backlogs[place] = _backlogs.get(place) or _Backlog(fd)

    def write(self, data: bytes) -> int:  # type: ignore[override]
        if self._backlog:
            self._backlog.put(bytes(data))
        else:
            _write(self._fd, data)
        return len(data)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fd

    def isatty(self) -> bool:
        return os.isatty(self._fd)


def lossy(stream: TextIO | None) -> TextIO:
    """A stream to the same place. None is what Python has for one that was closed when the process started."""
    # /dev/null then takes the lowest free number, which would otherwise go to a socket.
    fd = stream.fileno() if stream else os.open(os.devnull, os.O_WRONLY)
    encoding = stream.encoding if stream else None
    return io.TextIOWrapper(_Sink(fd), encoding, "backslashreplace", write_through=True)


def make_output_lossy() -> None:
    """For all that this process prints, which includes the actors' lines that Ray forwards."""
    for fd in 1, 2:
        # Ray's C++ writes here directly. Opened anew (on Linux), it is non-blocking for us, and not for the shell.
        with suppress(OSError):
            if os.isatty(fd) or stat.S_ISFIFO(os.fstat(fd).st_mode):
                os.dup2(own := os.open(f"/proc/self/fd/{fd}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY), fd)
                os.close(own)
    sys.stdout, sys.stderr = lossy(sys.__stdout__), lossy(sys.__stderr__)


def _write(fd: int, data: bytes) -> None:
    with suppress(OSError):
        while data:
            try:
                data = data[os.write(fd, data) :]
            except BlockingIOError:
                select.select([], [fd], [])
