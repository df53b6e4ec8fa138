"""Keeps clients' connections below the limit on open files, because ZeroMQ aborts a process that has none left."""

import logging
import time
from collections import OrderedDict
from typing import Protocol

import psutil

from kvrelay.core.process.open_files import raise_open_file_limit
from kvrelay.core.protocol.membership import Membership

logger = logging.getLogger(__name__)

_SPARE_FILES = 128  # For grammar processes, imports, members that restart, and connections that are being accepted.
_FILES_PER_MEMBER = 5  # Three ZeroMQ sockets and a connection, and another connection while that one is replaced.
_LEAST_CONNECTIONS = 16
_READERS_GRACE_S = 10.0  # Closing an idle connection loses nothing, and closing one with an unread reply does.


class Connection(Protocol):
    def shed(self) -> None:
        """Its file is closed within a few turns of the event loop."""


class ConnectionLimit:
    """At the limit, the connection that has kept the server waiting longest makes way for a new one."""

    def __init__(self) -> None:
        self._files = raise_open_file_limit()
        self._own_files = psutil.Process().num_fds() + _SPARE_FILES
        self._most = max(self._files - self._own_files, _LEAST_CONNECTIONS)
        self._open: dict[Connection, None] = {}
        # Each from the oldest on, with the time at which it began to wait.
        self._idle: OrderedDict[Connection, float] = OrderedDict()
        self._unread: OrderedDict[Connection, float] = OrderedDict()
        self._has_warned = False

    def reserve_for(self, membership: Membership) -> bool:
        """Call it before sockets are opened to new members. If True, they must wait for connections to close."""
        members = sum(len(it.targets) for it in membership.workers) + len(membership.frontends)
        self._most = max(self._files - self._own_files - _FILES_PER_MEMBER * members, _LEAST_CONNECTIONS)
        is_over = len(self._open) > self._most
        self._make_room()
        return is_over

    def add(self, connection: Connection) -> None:
        """It is shed itself if all others are being served."""
        self._open[connection] = None
        self._make_room()
        self.note_idle(connection)

    def note_idle(self, connection: Connection) -> None:
        """The server waits for a request, or for more of one."""
        self._note(connection, self._idle, time.monotonic())

    def note_unread(self, connection: Connection) -> None:
        self._note(connection, self._unread, time.monotonic() + _READERS_GRACE_S)

    def note_busy(self, connection: Connection) -> None:
        self._idle.pop(connection, None)
        self._unread.pop(connection, None)

    def remove(self, connection: Connection) -> None:
        self._open.pop(connection, None)
        self.note_busy(connection)

    def _note(self, connection: Connection, waiting: OrderedDict[Connection, float], since: float) -> None:
        self.note_busy(connection)
        if connection in self._open:
            waiting[connection] = since

    def _make_room(self) -> None:
        while len(self._open) > self._most:
            oldest = [next(iter(waiting.items())) for waiting in (self._idle, self._unread) if waiting]
            connection = min(oldest, key=lambda entry: entry[1])[0] if oldest else next(reversed(self._open))
            self.remove(connection)
            connection.shed()
            if not self._has_warned:
                self._has_warned = True
                logger.warning(
                    "The limit of %d open files leaves room for %d connections, and all are taken. Idle ones are "
                    "closed to make way for new ones. To hold more, raise the hard limit (ulimit -Hn).",
                    self._files,
                    self._most,
                )
