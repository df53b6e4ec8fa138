"""An actor's standard error, written so that each line reaches the terminal whole.

Under Ray it is a file, which another process reads while it grows. That reader takes whatever is there for a line, and
the kernel shows a write one page at a time. So a line that lay across two pages would now and then come out as two.
"""

import os
import stat
from contextlib import suppress
from typing import TextIO

from kvrelay.core.process.streams import lossy

PAGE_BYTES = 4096
_NEXT_LINE_BYTES = 1024  # Room that a write leaves for the next one's first line. No request's line is longer.
_PADDING = "\r"  # Ray strips it from a line's end, and to JSON it is white space.
# Ray drops any line that has this, as a progress bar's. A client could put it in its request's id.
_PROGRESS_MARK = "__ray_tqdm_magic_token__"


class RayLogStream:
    def __init__(self, stream: TextIO | None) -> None:
        self._stream = lossy(stream)

    def write(self, text: str) -> None:
        """Takes whole lines."""
        text = text.replace(_PROGRESS_MARK, f"\\u005f{_PROGRESS_MARK[1:]}")  # JSON reads that as the same text.
        with suppress(OSError):
            if stat.S_ISREG((file := os.fstat(self._stream.fileno())).st_mode):
                text = _within_pages(text, file.st_size)
        self._stream.write(text)


def _within_pages(text: str, offset: int) -> str:
    """Pads a line to its page's end if the next would not fit there."""
    *lines, unfinished = text.split("\n")
    sizes = [1 + (len(line) if line.isascii() else len(line.encode(errors="backslashreplace"))) for line in lines]
    for index, (size, next_size) in enumerate(zip(sizes, [*sizes[1:], _NEXT_LINE_BYTES], strict=False)):
        offset += size
        if (room := -offset % PAGE_BYTES) < next_size <= PAGE_BYTES:
            lines[index] += _PADDING * room
            offset += room
    return "\n".join([*lines, unfinished])
