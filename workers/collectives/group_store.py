"""The key-value store through which gloo and NCCL exchange their addresses.

Each rank has a copy, and entries travel over the group's own sockets. torch's `TCPStore` would be one more
port with no authentication, and it looks its peers up in the DNS.
"""

import threading
from collections.abc import Callable
from datetime import timedelta

from torch.distributed import Store  # type: ignore[attr-defined]

from kvrelay.core.protocol.wire import Tagged
from kvrelay.workers.collectives.group_errors import GroupBrokenError

# How far one rank may be behind the others. A lost rank is noticed by its sockets, long before this.
PATIENCE = timedelta(minutes=10)


class Stored(Tagged):
    """An entry of the store through which the collectives find each other."""

    key: str
    value: bytes


class GroupStore(Store):
    def __init__(self, publish: Callable[[Stored], None]) -> None:
        super().__init__()
        self._publish = publish
        self._entries: dict[str, bytes] = {}
        self._changed = threading.Condition()
        self._closed = False

    def take(self, entry: Stored) -> None:
        with self._changed:
            self._entries[entry.key] = entry.value
            self._changed.notify_all()

    def close(self) -> None:
        """Ends every wait."""
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def set(self, key: str, value: str | bytes) -> None:
        entry = Stored(key, value.encode() if isinstance(value, str) else value)
        self.take(entry)
        self._publish(entry)

    def get(self, key: str) -> bytes:
        self.wait([key])
        return self._entries[key]

    def check(self, keys: list[str]) -> bool:
        return all(key in self._entries for key in keys)

    def wait(self, keys: list[str], timeout: timedelta = PATIENCE) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self.check(keys), timeout.total_seconds())
        if not self.check(keys):
            raise GroupBrokenError("Not every rank joined the collectives.")

    def clone(self) -> "GroupStore":
        return self
