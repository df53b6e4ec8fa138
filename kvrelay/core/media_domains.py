"""The entries of --allowed-media-domains, and the URLs that each allows."""

import re
from typing import NamedTuple

from yarl import URL

_NAME = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")


class Domain(NamedTuple):
    host: str
    port: int | None  # None: the scheme's own.
    is_parent: bool  # It stands for the names below `host`, and not for `host`.

    @classmethod
    def parse(cls, entry: str) -> "Domain":
        """Raises ValueError, with a text for the operator."""
        name = entry.removeprefix("*.")
        try:
            url = URL(f"http://{name}")
            domain = cls(host_of(url), url.explicit_port, name != entry)
        except ValueError:
            domain = None
        if domain is None or re.search(r"[/@?#\s]", name) or not (_NAME.fullmatch(domain.host) or ":" in domain.host):
            raise ValueError(f"{entry!r} is not a host like example.com, example.com:8080 or *.example.com")
        if domain.is_parent and not re.search(r"\.[a-z][a-z0-9-]*$", domain.host):
            raise ValueError(f"{entry!r} allows too much: a wildcard needs a domain after it, like *.example.com")
        return domain

    def allows(self, url: URL) -> bool:
        host = host_of(url)
        is_named = host.endswith(f".{self.host}") and _NAME.fullmatch(host) if self.is_parent else host == self.host
        return bool(is_named) and (url.is_default_port() if self.port is None else url.port == self.port)


def host_of(url: URL) -> str:
    return (url.raw_host or "").lower()
