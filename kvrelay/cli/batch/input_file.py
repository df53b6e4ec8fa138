"""A batch's input. One pass finds each line's place and id, and a line is read again when it is sent."""

import codecs
import hashlib
import io
import json
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from kvrelay.cli.batch.requests import BadLineError, CustomId, Request, parse_request
from kvrelay.core.errors import StartupError

_MARK_BAD_BYTES = "kvrelay.mark"  # Like surrogateescape, which fails on UTF-16.
codecs.register_error(_MARK_BAD_BYTES, lambda error: ("\udc80", error.end))
_LINES_PER_REPORT = 256


class Line(msgspec.Struct, gc=False):
    number: int
    position: int  # For `seek`.
    size: int
    # A line repeats an earlier one if it has the same custom_id, or for want of one the same text.
    repeat: int  # How many such lines come before it.
    first_number: int  # The number of the first of them.
    id: bytes  # A digest of the text and `repeat`. It outlasts a change of the line's place or the file's encoding.
    prefix_key: bytes | None  # None for a bad line.


class InputFile:
    def __init__(self, path: Path, model: str | None) -> None:
        """`model` replaces each line's own."""
        self.path = path
        self._model = model
        self._models: set[str | None] = set()
        with self._reading():
            self.stat = path.stat()
            if not stat.S_ISREG(self.stat.st_mode):
                kind = "a folder" if path.is_dir() else "not a regular file, and its lines are read twice"
                raise StartupError(f"Cannot read {path}: it is {kind}.")
            raw = path.open("rb")
            self._text = io.TextIOWrapper(raw, json.detect_encoding(os.pread(raw.fileno(), 4, 0)), _MARK_BAD_BYTES)

    def close(self) -> None:
        self._text.close()

    @property
    def only_model(self) -> str | None:
        """After `scan`: the model, if all requests name the same one."""
        return next(iter(self._models)) if len(self._models) == 1 else None

    def scan(self, on_progress: Callable[[float], None]) -> dict[bytes, Line]:
        """All lines but the blank ones, by id and in order. `on_progress` gets the share that has been read."""
        lines: dict[bytes, Line] = {}
        latest: dict[CustomId | bytes, Line] = {}
        for number, position, text in self._numbered(on_progress):
            try:
                request = parse_request(text, self._model)
                custom_id: CustomId | None = request.custom_id
                prefix_key = request.prefix_key()
                if len(self._models) < 2:
                    self._models.add(request.model)
            except BadLineError as error:
                custom_id, prefix_key = error.custom_id, None
            name = _digest(text, 0) if custom_id is None else custom_id
            repeat, first = (earlier.repeat + 1, earlier.first_number) if (earlier := latest.get(name)) else (0, number)
            prefix_key = None if repeat else prefix_key
            line = Line(number, position, len(text), repeat, first, _digest(text, repeat), prefix_key)
            lines[line.id] = latest[name] = line
        return lines

    def read(self, line: Line) -> Request:
        """Raises `BadLineError` for a bad line."""
        with self._reading():
            self._text.seek(line.position)
            text = _trimmed(self._text.readline())
        if _digest(text, line.repeat) != line.id:
            raise StartupError(f"{self.path} was changed during the run, at or before line {line.number}.")
        request = parse_request(text, self._model)
        if line.repeat:
            problem = f"has the same custom_id as line {line.first_number}, and was not sent."
            raise BadLineError("duplicate_custom_id", problem, request.custom_id)
        return request

    def _numbered(self, on_progress: Callable[[float], None]) -> Iterator[tuple[int, int, str]]:
        number = 0
        while True:
            with self._reading():
                position, text = self._text.tell(), self._text.readline()
            if not text:
                return
            if (number := number + 1) % _LINES_PER_REPORT == 0:
                on_progress(min(1, self._text.buffer.tell() / max(1, self.stat.st_size)))
            if text := _trimmed(text):
                yield number, position, text

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StartupError(f"Cannot read {self.path}: {error.strerror}.") from None


def _trimmed(text: str) -> str:
    """Files that were joined have a byte order mark where each began, and `copy` on Windows ends them with Ctrl-Z."""
    return text.strip("\ufeff\x1a").strip()


def _digest(text: str, repeat: int) -> bytes:
    return hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=16, salt=repeat.to_bytes(8)).digest()
