"""One rank's files in a store, each a cache entry. Nothing is synced or renamed, since a torn file is only a miss."""

import errno
import fcntl
import logging
import mmap
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from kvrelay.workers.engine.tiers.copies import File
from kvrelay.workers.offload.disk_folder import DiskFolder, open_private
from kvrelay.workers.offload.file_format import HEADER_BYTES, is_intact, make_header

logger = logging.getLogger(__name__)

_FILE_NAME = re.compile(r"([0-9a-f]{32})-(0|[1-9][0-9]{0,3})")
_FOLDER_NAME = re.compile(r"[0-9a-f]{32}-([0-9]{1,4})")
_PAGE_BYTES = 4096
_MOST_BUFFERS = 128  # In one system call.
_NAME_BYTES = 128  # What a file takes in its folder, with room to spare.


_Buffers = list[memoryview | mmap.mmap]


class _Found(NamedTuple):
    written_ns: int
    path: Path
    size: int


class BlockFiles:
    """One thread writes and deletes, and any may read. Blocks whose size is in whole pages must lie on pages."""

    def __init__(
        self, folder: DiskFolder, store: str, fingerprint: str, rank: tuple[int, int], block_bytes: int, bound: int
    ) -> None:
        """`rank` is its index and their number, and `bound` is this rank's share of the bytes."""
        self.num_blocks = bound // _space(HEADER_BYTES + block_bytes)
        self._folder, self._parts = folder, (store, f"{fingerprint}-{rank[0]}")
        self._path = folder.make(*self._parts)
        self._rank = rank
        self._block_bytes = block_bytes
        self._room = bound
        self._others: deque[_Found] = deque()  # Of other models or settings, oldest first. They go as room is needed.
        self._has_warned = False

    def scan(self, sizes: Sequence[int]) -> list[tuple[File, int]]:
        """Call it first. Returns the entries from earlier runs, oldest first, each with its number of blocks.

        `sizes` has that number for each group of layers.
        """
        own: deque[tuple[_Found, File]] = deque()
        for found in sorted(self._list()):
            self._room -= _space(found.size)
            block_hash, group = found.path.name.split("-")
            if found.path.parent != self._path:
                self._others.append(found)
            elif int(group) < len(sizes) and found.size == HEADER_BYTES + sizes[int(group)] * self._block_bytes:
                own.append((found, File(bytes.fromhex(block_hash), int(group))))
            else:
                self._delete(found.path)
        self._make_room(0)
        while self._room < 0 and own:  # The bound has been lowered.
            self._delete(own.popleft()[0].path)
        return [(file, sizes[file.group]) for _, file in own]

    def read(self, file: File, blocks: Sequence[memoryview]) -> bool:
        """False if it is a miss. `blocks` may then hold anything."""
        with mmap.mmap(-1, HEADER_BYTES) as header:
            try:
                self._transfer(self._path / _name(file), os.O_RDONLY, os.readv, [header, *blocks])
            except OSError:
                return False
            return is_intact(header.read(), f"{self._path.name}/{_name(file)}", blocks)

    def write(self, file: File, blocks: Sequence[memoryview]) -> bool:
        self._delete(path := self._path / _name(file))
        self._make_room(space := _space(HEADER_BYTES + len(blocks) * self._block_bytes))
        try:
            if not self._path.is_dir():  # Someone has cleared the cache.
                self._folder.make(*self._parts)
            with mmap.mmap(-1, HEADER_BYTES) as header:
                header.write(make_header(f"{self._path.name}/{path.name}", blocks))
                self._transfer(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, os.writev, [header, *blocks])
        except OSError as error:
            with suppress(OSError):
                path.unlink()
            if self._others:  # The file system may be full.
                self._delete(self._others.popleft().path)
            if not self._has_warned:
                logger.warning(
                    "The disk tier cannot write to %s: %s. This costs only hits.", self._path, error.strerror
                )
            self._has_warned = True
            return False
        self._room -= space
        return True

    def touch(self, files: Sequence[File]) -> None:
        now = time.time_ns()
        for index, file in enumerate(files):
            with suppress(OSError):
                os.utime(self._path / _name(file), ns=(now, now + index), follow_symlinks=False)

    def drop(self, file: File) -> None:
        self._delete(self._path / _name(file))

    def _transfer(self, path: Path, flags: int, call: Callable[[int, _Buffers], int], buffers: _Buffers) -> None:
        """Goes past the page cache where it can. Filling that costs many times the CPU, which the steps would lack."""
        descriptor = open_private(str(path), flags)
        try:
            if self._block_bytes % _PAGE_BYTES == 0:
                with suppress(AttributeError, OSError):  # Not every system has it, or every file system.
                    fcntl.fcntl(descriptor, fcntl.F_SETFL, os.O_DIRECT | os.O_NONBLOCK)
            for start in range(0, len(buffers), _MOST_BUFFERS):
                part = buffers[start : start + _MOST_BUFFERS]
                if call(descriptor, part) != sum(map(len, part)):
                    raise OSError(errno.ENOSPC, "Only a part of the file is there")
        finally:
            os.close(descriptor)

    def _list(self) -> Iterator[_Found]:
        """Its own files, and its share of those that a worker with another fingerprint has left in the store."""
        index, count = self._rank
        for folder in self._path.parent.iterdir():
            if (name := _FOLDER_NAME.fullmatch(folder.name)) and int(name[1]) % count == index:
                with suppress(OSError), os.scandir(folder) as entries:
                    for entry in entries:
                        if _FILE_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                            yield _Found((facts := entry.stat()).st_mtime_ns, folder / entry.name, facts.st_size)

    def _make_room(self, space: int) -> None:
        """The books keep its own files within the bound, and know nothing of the others."""
        while self._room < space and self._others:
            self._delete(self._others.popleft().path)

    def _delete(self, path: Path) -> None:
        with suppress(OSError):
            size = path.lstat().st_size
            path.unlink()
            self._room += _space(size)


def _name(file: File) -> str:
    return f"{file.block_hash.hex()}-{file.group}"


def _space(size: int) -> int:
    return -(-size // _PAGE_BYTES) * _PAGE_BYTES + _NAME_BYTES
