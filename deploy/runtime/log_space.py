"""Bounds the disk that a private Ray's copies of the actors' logs take. The terminal has had their lines.

Ray never trims them, and with --access-log they would fill the temporary folder. Its own rotation drops the lines that
it has not yet passed on, so the files keep their lengths here, and only their old parts become holes.
"""

import mmap
from contextlib import suppress
from pathlib import Path

_KEPT_BYTES = 2**25


def free_old_lines(folder: Path) -> None:
    """Does nothing on a system or a file system that cannot make holes."""
    if (remove := getattr(mmap, "MADV_REMOVE", None)) is None:
        return
    with suppress(OSError):
        for path in folder.glob("worker-*.err"):
            if (file := path.stat()).st_blocks * 512 > 2 * _KEPT_BYTES and file.st_size > 2 * _KEPT_BYTES:
                old_bytes = (file.st_size - _KEPT_BYTES) // mmap.PAGESIZE * mmap.PAGESIZE
                with path.open("r+b") as log, mmap.mmap(log.fileno(), old_bytes) as old:
                    old.madvise(remove)
