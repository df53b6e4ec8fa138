"""The folder of `--kv-disk-dir`, which any number of workers and clusters may share.

    kvrelay-UID/v1/                 only its owner may enter, and nothing outside it is touched
        key                         of the block hashes, so that they are the same after a restart
        store-CLUSTER-NUMBER/       one worker's files, which it holds by `lock` while it runs
            FINGERPRINT-RANK/       a file for each cache entry, HASH-GROUP, as in `file_format.py`

A worker takes over a store of its cluster's `--name` that no other holds. So a cluster has as many as it has had
workers at once.
"""

import errno
import fcntl
import logging
import os
import secrets
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from kvrelay.core.errors import StartupError
from kvrelay.workers.offload.file_format import FORMAT_VERSION

logger = logging.getLogger(__name__)

_KEY_BYTES = 40  # The time at which it was made, and 32 random bytes. So the oldest of several sorts first.
_PASSING_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EIO)


class DiskFolder:
    def __init__(self, folder: str) -> None:
        self._top = Path(folder, f"kvrelay-{os.getuid()}")
        self.path = self._top / f"v{FORMAT_VERSION}"
        self._lock: BinaryIO | None = None

    @contextmanager
    def opening(self) -> Iterator[None]:
        """For start-up. A full or failing disk skips the rest of the block, and a wrong folder stops the start."""
        try:
            yield
        except OSError as error:
            cause = f"--kv-disk-dir {self._top.parent} cannot be used: {error.strerror}"
            if error.errno not in _PASSING_ERRORS:
                raise StartupError(f"{cause}.") from None
            logger.warning("%s. This worker has no disk tier.", cause)

    def make(self, *parts: str) -> Path:
        """Makes that folder inside this one, if it is not there."""
        self._top.parent.mkdir(parents=True, exist_ok=True)
        self._top.mkdir(0o700, exist_ok=True)
        if not stat.S_ISDIR((facts := self._top.lstat()).st_mode) or facts.st_uid != os.getuid():
            raise PermissionError(errno.EACCES, f"{self._top.name} in it is a link, or belongs to another user")
        if facts.st_mode & 0o077:  # Kubernetes opens a volume's files to the pod's group at each mount.
            self._top.chmod(0o700)
        folder = self._top
        for part in (self.path.name, *parts):
            (folder := folder / part).mkdir(0o700, exist_ok=True)
        return folder

    def key(self, offered: bytes = b"") -> bytes:
        """The folder's key, which is made if there is none. An older one that is `offered` replaces it.

        A cluster takes the oldest key of its nodes' folders and offers that to all, so it finds the same one again.
        """
        file, key = self.make() / "key", b""
        with open(self.path / "key.lock", "wb", opener=open_private) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            with suppress(FileNotFoundError), open(file, "rb", opener=open_private) as reader:
                key = reader.read(_KEY_BYTES + 1)
            known = [it for it in (key, offered) if len(it) == _KEY_BYTES]
            if (oldest := min(known, default=time.time_ns().to_bytes(8) + secrets.token_bytes(32))) != key:
                with open(file, "wb", opener=open_private) as writer:
                    writer.write(oldest)
                    os.fsync(writer.fileno())
        return oldest

    def claim_store(self, cluster: str, fingerprint: str) -> str:
        """Returns the name of a store that is now this process's. It prefers one with files that it can use."""

        def last_used(store: Path) -> int:
            with suppress(OSError):
                return (store / f"{fingerprint}-0").stat().st_mtime_ns
            return 0

        stores = [
            it for it in self.path.glob(f"store-{cluster}-{'[0-9a-f]' * 16}") if not it.is_symlink() and it.is_dir()
        ]
        names = [it.name for it in sorted(stores, key=last_used, reverse=True)]
        while True:  # Another worker may take a new store before its maker has.
            name = names.pop(0) if names else f"store-{cluster}-{secrets.token_hex(8)}"
            lock = open(self.make(name) / "lock", "wb", opener=open_private)  # noqa: SIM115  It is held until `close`.
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._lock = lock
                return name
            lock.close()

    def close(self) -> None:
        if self._lock:
            self._lock.close()


def open_private(path: str, flags: int) -> int:
    """An `opener` that follows no link, waits for no pipe, and creates files for their owner alone."""
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
