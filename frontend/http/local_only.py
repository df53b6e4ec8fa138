"""Keeps web pages out of a server that has no key and relies on listening on loopback.

A browser sends any page's requests there. Such a request has the page's Origin or, if the page's own name has been
pointed at 127.0.0.1 (DNS rebinding), that name as its Host.
"""

import re
from collections.abc import Iterable
from functools import lru_cache

from kvrelay.core.config import ServeConfig
from kvrelay.core.ports import is_loopback

_HOST = re.compile(r"(\[.*\]|[^:]*)(?::\d*)?")


class LocalOnly:
    def __init__(self, config: ServeConfig) -> None:
        self._hosts = set((config.allowed_hosts or "").split(",")) - {""}
        self._origins = set((config.allowed_origins or "").split(",")) - {""}
        self._origins |= {f"http://{name}:{config.port}" for name in ("localhost", "127.0.0.1", "[::1]")}
        self._judge = lru_cache(64)(self._find_problem)

    def problem(self, headers: Iterable[tuple[bytes, bytes]]) -> str | None:
        host = origin = b""  # A browser always sends a Host, so a request with none is let in.
        for name, value in headers:
            if name == b"host":
                host = value
            elif name == b"origin":
                origin = value
        return self._judge(host, origin)

    def _find_problem(self, raw_host: bytes, raw_origin: bytes) -> str | None:
        host, origin = (raw.decode("latin-1").strip().lower() for raw in (raw_host, raw_origin))
        name = parts[1].removesuffix(".") if (parts := _HOST.fullmatch(host)) else host
        if host and not _is_local(name) and self._hosts.isdisjoint(["*", host, name]):
            return (
                f"This server has no API key, so it answers only to local names, and not to {host[:200]!r}. "
                "Add that to --allowed-hosts, or set --api-key."
            )
        if origin and origin not in (f"http://{host}", f"https://{host}") and self._origins.isdisjoint(["*", origin]):
            return f"Web pages from {origin[:200]!r} may not use this server. Add that to --allowed-origins."
        return None


def _is_local(name: str) -> bool:
    """Browsers resolve every name under .localhost to loopback, without asking DNS."""
    return is_loopback(name.strip("[]")) or name in ("0.0.0.0", "[::]") or name.endswith(".localhost")
