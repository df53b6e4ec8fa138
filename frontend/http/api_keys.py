"""The keys that clients may send, and whose they are: --api-key, --api-key-file and --tenants-file, as they are now."""

import re
import time
from collections.abc import Callable

import msgspec

from kvrelay.core.config import ServeConfig
from kvrelay.core.tenants import KEY_HOLDER, Tenant, key_digest, parse_tenants
from kvrelay.frontend.http.watched_file import WatchedFile

_REREAD_S = 1.0
_REREAD_FOR_UNKNOWN_S = 0.02  # So that a new key works at once, and so does one that a half-written file lacked.
# Anything else is more likely a note, YAML or CSV, and a heading that is taken for a key would be easy to guess.
_BARE_KEY = re.compile(r"(?![\"'\[{])[!-~]+")


class ApiKeys:
    """Requests make it read the files. So it needs no task, and nothing has to close it."""

    def __init__(self, config: ServeConfig, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._given = config.api_keys
        keys, tenants = config.api_key_file, config.tenants_file
        self._key_file = WatchedFile("--api-key-file", keys, _parse_keys, "keys") if keys else None
        self._tenants_file = WatchedFile("--tenants-file", tenants, parse_tenants, "tenants") if tenants else None
        self._files = [file for file in (self._key_file, self._tenants_file) if file]
        self._read_at = clock()
        self._index()

    @property
    def problem(self) -> str | None:
        """Why a file, as it is now, is not in use."""
        self._reread(_REREAD_S)
        return next((file.problem for file in self._files if file.problem), None)

    @property
    def tenants(self) -> dict[str, Tenant]:
        """By name. Empty without a tenants file."""
        self._reread(_REREAD_S)
        return self._tenants

    def owner(self, *offered: bytes) -> Tenant | None:
        """Of the first key that is known. Digests are looked up, so the time tells nothing of any key."""
        digests = [key_digest(key) for key in offered if key]
        for older_than_s in (_REREAD_S, _REREAD_FOR_UNKNOWN_S):
            self._reread(older_than_s)
            for digest in digests:
                if owner := self._owners.get(digest):
                    return owner
        return None

    def _reread(self, older_than_s: float) -> None:
        if self._files and (now := self._clock()) - self._read_at >= older_than_s:
            self._read_at = now
            if sum(file.reread() for file in self._files):
                self._index()

    def _index(self) -> None:
        keys = [*self._given, *(self._key_file.value if self._key_file else ())]
        self._owners = {key_digest(key.encode()): KEY_HOLDER for key in keys}
        self._tenants: dict[str, Tenant] = {}
        if self._tenants_file:
            self._owners |= self._tenants_file.value.by_digest  # A key that is in both has its tenant's rights alone.
            self._tenants = self._tenants_file.value.by_name | ({KEY_HOLDER.name: KEY_HOLDER} if keys else {})


def _parse_keys(text: str) -> list[str]:
    if text.lstrip().startswith("["):
        try:
            keys = [key.strip() for key in msgspec.json.decode(text.strip(), type=list[str])]
        except ValueError:
            raise ValueError('it starts with [, but is not a JSON list like ["A", "B"]') from None
        if not all(keys):
            raise ValueError("a key in its list is empty")
    else:
        keys = []
        for number, line in enumerate(map(str.strip, text.splitlines()), 1):
            if line and not line.startswith("#"):
                if not _BARE_KEY.fullmatch(line):
                    rule = "in ASCII, with no blanks or quotes. Put any other key in a JSON list"
                    raise ValueError(f"line {number} should be one key, {rule}")
                keys.append(line)
    if not keys:
        raise ValueError("it holds only comments, which start with #" if "#" in text else "it holds no key")
    return keys
