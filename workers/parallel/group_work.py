"""Work beside the steps that every rank does for its own shard. It has ended once the last rank's part has."""

import threading
from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from kvrelay.workers.engine.scheduling.adapter_slots import AdapterLoad, AdapterLoader, LoadEnded
from kvrelay.workers.engine.tiers.copies import Copier, Copy, CopyEnded
from kvrelay.workers.parallel import messages
from kvrelay.workers.parallel.mailbox import Mailbox

T = TypeVar("T")


class _GroupWork(Generic[T]):
    def __init__(self, mailbox: Mailbox[messages.Message], size: int) -> None:
        self._mailbox = mailbox
        self._size = size
        self._open: dict[int, tuple[Callable[[list[T]], None], list[T]]] = {}
        self._lock = threading.Lock()

    def end_part(self, key: int, result: T) -> None:
        ended, parts = self._open[key]
        with self._lock:
            parts.append(result)
            is_last = len(parts) == self._size
        if is_last:
            del self._open[key]
            ended(parts)

    def _begin(self, key: int, order: messages.Message, ended: Callable[[list[T]], None]) -> Callable[[T], None]:
        """Returns what ends this rank's own part."""
        self._open[key] = ended, []
        self._mailbox.send(order)
        return partial(self.end_part, key)


class GroupCopier(_GroupWork[list[int]]):
    """One `Copier` for all the ranks. A file that fails on any of them has failed."""

    def __init__(self, own: Copier, mailbox: Mailbox[messages.Message], size: int) -> None:
        super().__init__(mailbox, size)
        self._own = own

    def copy(self, copy: Copy, ended: CopyEnded) -> None:
        def end(parts: list[list[int]]) -> None:
            ended([index for part in parts for index in part])

        self._own.copy(copy, self._begin(copy.id, messages.CopyBlocks(copy), end))


class GroupLoader(_GroupWork[str | None]):
    """Likewise, one `AdapterLoader`."""

    def __init__(self, own: AdapterLoader, mailbox: Mailbox[messages.Message], size: int) -> None:
        super().__init__(mailbox, size)
        self._own = own

    def load(self, load: AdapterLoad, ended: LoadEnded) -> None:
        def end(errors: list[str | None]) -> None:
            ended(next(filter(None, errors), None))

        self._own.load(load, self._begin(load.slot, messages.LoadAdapter(load), end))
