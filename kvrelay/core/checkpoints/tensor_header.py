"""Where each tensor lies in a safetensors file. The library gives neither that nor, without torch, bfloat16."""

import math
from collections.abc import Callable
from typing import Annotated

import msgspec
import numpy as np

FLOAT_BYTES = {"F16": 2, "BF16": 2, "F32": 4, "F64": 8}
_EXPONENTS = {"F16": 0x1F << 10, "BF16": 0xFF << 7, "F32": 0xFF << 23, "F64": 0x7FF << 52}
_MOST_HEADER_BYTES = 100_000_000  # The format's own limit.

ReadBytes = Callable[[int, int], bytes]  # From an offset and a count.
_Count = Annotated[int, msgspec.Meta(ge=0)]


class StoredTensor(msgspec.Struct, frozen=True):
    dtype: str
    shape: tuple[_Count, ...]
    data_offsets: tuple[_Count, _Count]  # From `read_header`, they count from the start of the file.


def read_header(read: ReadBytes, file_bytes: int) -> dict[str, StoredTensor]:
    """Raises ValueError, with words that follow the file's name."""
    first = 8 + int.from_bytes(read(0, 8), "little")
    if first > _MOST_HEADER_BYTES:
        is_pointer = read(0, 23) == b"version https://git-lfs"
        raise ValueError("is a Git LFS pointer. Run git lfs pull" if is_pointer else "is not a safetensors file")
    if first > file_bytes:
        raise ValueError("is cut short")
    try:
        entries = msgspec.json.decode(read(8, first - 8), type=dict[str, msgspec.Raw])
        entries.pop("__metadata__", None)
        listed = {name: msgspec.json.decode(entry, type=StoredTensor) for name, entry in entries.items()}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"has a broken header ({error})") from None
    tensors = {}
    for name, tensor in listed.items():
        start, end = tensor.data_offsets
        if tensor.dtype in FLOAT_BYTES and end - start != math.prod(tensor.shape) * FLOAT_BYTES[tensor.dtype]:
            raise ValueError(f"has a broken header (the bytes of {name} do not match its shape)")
        if first + end > file_bytes:
            raise ValueError("is cut short")
        tensors[name] = StoredTensor(tensor.dtype, tensor.shape, (first + start, first + end))
    return tensors


def is_finite(tensor: StoredTensor, read: ReadBytes) -> bool:
    """NaN and the infinities have every bit of the exponent set."""
    (start, end), size, exponent = tensor.data_offsets, FLOAT_BYTES[tensor.dtype], _EXPONENTS[tensor.dtype]
    content = read(start, end - start)
    return not (np.frombuffer(content, f"<u{size}", len(content) // size) & exponent == exponent).any()
