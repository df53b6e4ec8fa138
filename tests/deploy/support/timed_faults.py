"""Makes a fault land where a test means it to, however late the test or its victim gets the CPU."""

import os
from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.clients import wait_for


class Brake:
    """Keeps a request from running past the point at which a test wants it. Start the server with `env`."""

    def __init__(self, folder):
        self._file = folder / "brake"
        path = [str(Path(__file__).with_name("braked")), os.environ.get("PYTHONPATH")]
        self.env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, path)), "BRAKE_FILE": str(self._file)}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.release()

    def apply(self, position):
        """Each step that takes a sequence past that many tokens, its prompt included, waits 2 s or until `release`."""
        (draft := self._file.with_suffix(".new")).write_text(str(position))
        draft.rename(self._file)
        return self

    def release(self):
        self._file.unlink(missing_ok=True)


def freeze(process):
    """Returns when every thread has stopped. The others run on until the one that takes the signal gets the CPU."""

    def has_stopped():
        with suppress(psutil.NoSuchProcess):  # A thread has just ended.
            return all(psutil.Process(it.id).status() == psutil.STATUS_STOPPED for it in process.threads())

    process.suspend()
    wait_for(has_stopped)
