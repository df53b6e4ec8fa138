"""Fast digests of files' content. They detect an accidental difference, and are no defence against forgery."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import xxhash

_PIECE_BYTES = 2**27  # What one thread reads, so that a single large file is also read in parallel.
_READ_BYTES = 2**20


@dataclass(frozen=True, slots=True)
class Stamp:
    """No program can set ctime, so every write shows."""

    size: int
    mtime_ns: int
    ctime_ns: int
    inode: int = field(compare=False)  # Some network file systems renumber a file that has not changed.


def digest_bytes(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def digest_files(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """Reads every byte, since a file may change and keep its size and its time."""
    with ThreadPoolExecutor(thread_name_prefix="digest") as threads:
        pieces = {
            name: threads.map(partial(_digest_piece, file), range(0, file.stat().st_size, _PIECE_BYTES))
            for name in names
            for file in [folder / name]
        }
        return {name: digest_bytes(b"".join(digests)) for name, digests in pieces.items()}


def stamp(file: Path) -> Stamp | None:
    """None if the file cannot be opened."""
    try:
        with file.open("rb") as opened:  # Only opening makes NFS ask its server.
            facts = os.fstat(opened.fileno())
    except OSError:
        return None
    return Stamp(facts.st_size, facts.st_mtime_ns, facts.st_ctime_ns, facts.st_ino)


def _digest_piece(file: Path, start: int) -> bytes:
    digest, buffer = xxhash.xxh3_128(), memoryview(bytearray(_READ_BYTES))
    with file.open("rb") as opened:
        opened.seek(start)
        for _ in range(_PIECE_BYTES // _READ_BYTES):
            if not (count := opened.readinto(buffer)):
                break
            digest.update(buffer[:count])
    return digest.digest()
