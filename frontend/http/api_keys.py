"""The keys that clients may send: those of --api-key, and those that --api-key-file holds just now."""

import hashlib
import hmac
import json
import logging
import re
import stat
import time
from collections.abc import Callable
from pathlib import Path

import msgspec

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)

_REREAD_S = 1.0
_MAX_BYTES = 2**20
# Anything else is more likely a note, YAML or CSV, and a heading that is taken for a key would be easy to guess.
_BARE_KEY = re.compile(r"(?![\"'\[{])[!-~]+")


class ApiKeys:
    """A request makes it read the file, at most once a second. So it needs no task, and nothing has to close it."""

    def __init__(self, config: ServeConfig, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._file = Path(config.api_key_file) if config.api_key_file else None
        self._given = config.api_keys
        self._content = _read(self._file) if self._file else b""
        self._take(_parse(self._content, self._file) if self._file else [])
        self._read_at = clock()
        self._problem: str | None = None

    def accepts(self, *offered: bytes) -> bool:
        if self._file and (now := self._clock()) - self._read_at >= _REREAD_S:
            self._read_at = now
            self._reread(self._file)
        # Digests are compared, so that the time does not tell the key's length either.
        return any(hmac.compare_digest(it, known) for it in map(_digest, offered) for known in self._digests)

    def _reread(self, file: Path) -> None:
        """It compares the content, since a new key can leave the size and the time stamp as they were."""
        try:
            if (content := _read(file)) != self._content or self._problem:
                self._take(keys := _parse(content, file))
                self._content, self._problem = content, None
                logger.info("Read %d API key(s) from %s.", len(keys), file)
        except StartupError as error:
            if str(error) != self._problem:
                logger.warning("%s Its earlier keys stay in use.", error)
            self._problem = str(error)

    def _take(self, keys: list[str]) -> None:
        self._digests = [_digest(key.encode()) for key in {*self._given, *keys}]


def _read(file: Path) -> bytes:
    try:
        if not stat.S_ISREG((status := file.stat()).st_mode):  # A pipe would block the event loop.
            raise _refusal(file, "it is not a regular file")
        if status.st_size > _MAX_BYTES:
            raise _refusal(file, "it is larger than 1 MiB")
        return file.read_bytes()
    except OSError as error:
        raise _refusal(file, str(error.strerror)) from None


def _parse(content: bytes, file: Path) -> list[str]:
    """No message quotes the file. No key is empty, since that is what a request without one offers."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeError:
        raise _refusal(file, "it is not UTF-8 or UTF-16 text") from None
    if text.lstrip().startswith("["):
        try:
            keys = [key.strip() for key in msgspec.json.decode(text.strip(), type=list[str])]
        except ValueError:
            raise _refusal(file, 'it starts with [, but is not a JSON list like ["A", "B"]') from None
        if not all(keys):
            raise _refusal(file, "a key in its list is empty")
    else:
        keys = []
        for number, line in enumerate(map(str.strip, text.splitlines()), 1):
            if line and not line.startswith("#"):
                if not _BARE_KEY.fullmatch(line):
                    rule = "in ASCII, with no blanks or quotes. Put any other key in a JSON list"
                    raise _refusal(file, f"line {number} should be one key, {rule}")
                keys.append(line)
    if not keys:
        raise _refusal(file, "it holds only comments, which start with #" if "#" in text else "it holds no key")
    return keys


def _refusal(file: Path, reason: str) -> StartupError:
    return StartupError(f"Cannot use --api-key-file {file}: {reason}.")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
