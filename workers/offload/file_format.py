"""The file of one cache entry on one rank: a header, and then the entry's blocks as they are in the pool.

    8 bytes    "kvrelay" and a zero
    4 bytes    the format's version, little-endian
    4 bytes    the number of blocks, likewise
    16 bytes   XXH3-128 of the file's name, FINGERPRINT-RANK/HASH-GROUP, and of the blocks
    the rest   zeros, up to 4,096 bytes, so that the blocks lie on pages

The checksum covers the name, so a file of another block, rank or model is a miss, as a damaged or cut one is. It
detects accidents, and is no defence against someone who can write to the folder.
"""

import struct
from collections.abc import Sequence

import xxhash

FORMAT_VERSION = 1
HEADER_BYTES = 4096
_HEADER = struct.Struct("<8sII16s")


def make_header(name: str, blocks: Sequence[bytes | memoryview]) -> bytes:
    checksum = xxhash.xxh3_128(name.encode())
    for block in blocks:
        checksum.update(block)
    return _HEADER.pack(b"kvrelay\0", FORMAT_VERSION, len(blocks), checksum.digest()).ljust(HEADER_BYTES, b"\0")


def is_intact(header: bytes, name: str, blocks: Sequence[bytes | memoryview]) -> bool:
    return header == make_header(name, blocks)
