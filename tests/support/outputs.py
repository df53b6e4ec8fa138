"""Places to which a process's output cannot be written."""

import os
import pty
import socket
from contextlib import ExitStack, contextmanager, suppress

KINDS = ["full disk", "closed pipe", "full pipe", "full socket", "closed terminal"]


@contextmanager
def unwritable(kind):
    """Yields a file descriptor."""
    with ExitStack() as stack:
        if kind == "full disk":
            reader, writer = None, os.open("/dev/full", os.O_WRONLY)
        elif "socket" in kind:
            reader, writer = (end.detach() for end in socket.socketpair())
        else:
            reader, writer = pty.openpty() if "terminal" in kind else os.pipe()
        stack.callback(os.close, writer)
        if "closed" in kind:
            os.close(reader)
        elif reader is not None:
            stack.callback(os.close, reader)
            os.set_blocking(writer, False)
            with suppress(BlockingIOError):
                while True:
                    os.write(writer, b"." * 4096)
            os.set_blocking(writer, True)
        yield writer
