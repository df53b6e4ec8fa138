"""A file of keys or tenants, which each frontend reads again when it changes."""

import json
import logging
import stat
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from kvrelay.core.errors import StartupError

T = TypeVar("T")

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)

_MAX_BYTES = 2**20


class WatchedFile(Generic[T]):
    def __init__(self, flag: str, path: str, parse: Callable[[str], T], holds: str) -> None:
        """`parse` raises a `ValueError` that quotes no key. A file that is bad at the start raises `StartupError`."""
        self._flag, self._path, self._parse, self._holds = flag, Path(path), parse, holds
        self._content: bytes | None = self._read()
        self.value = self._value_of(self._content)
        self.problem: str | None = None  # Why the file as it is now is not in use.

    def reread(self) -> bool:
        """Returns whether `value` is new. It compares the content, as a new key may change neither size nor time."""
        before, self._content = self._content, None
        try:
            self._content = self._read()
            if self._content == before:
                return False
            self.value, self.problem = self._value_of(self._content), None
        except StartupError as error:
            if str(error) != self.problem:
                logger.warning("%s Its earlier %s stay in use.", error, self._holds)
            self.problem = str(error)
            return False
        logger.info("Read the %s in %s.", self._holds, self._path)
        return True

    def _read(self) -> bytes:
        try:
            if not stat.S_ISREG((status := self._path.stat()).st_mode):  # A pipe would block the event loop.
                raise self._refusal("it is not a regular file")
            if status.st_size > _MAX_BYTES:
                raise self._refusal("it is larger than 1 MiB")
            return self._path.read_bytes()
        except OSError as error:
            raise self._refusal(str(error.strerror)) from None

    def _value_of(self, content: bytes) -> T:
        try:
            return self._parse(content.decode(json.detect_encoding(content)))
        except UnicodeError:
            raise self._refusal("it is not UTF-8 or UTF-16 text") from None
        except ValueError as error:
            raise self._refusal(str(error)) from None

    def _refusal(self, reason: str) -> StartupError:
        return StartupError(f"Cannot use {self._flag} {self._path}: {reason}{'.' * (reason[-1] != '?')}")
