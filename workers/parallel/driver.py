"""The driver rank's side of a tensor-parallel group: gives the followers their orders, and notices when one is lost."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from itertools import count
from math import inf
from typing import Any

from kvrelay.kvtransfer.handoff import Read
from kvrelay.kvtransfer.transport import ReadEnded
from kvrelay.workers.collectives.group_errors import CAUSE_WAIT_S, GroupBrokenError
from kvrelay.workers.collectives.group_store import GroupStore, Stored
from kvrelay.workers.engine.scheduling.adapter_slots import AdapterLoader
from kvrelay.workers.engine.tiers.copies import Copier
from kvrelay.workers.parallel import messages
from kvrelay.workers.parallel.group_work import GroupCopier, GroupLoader
from kvrelay.workers.parallel.mailbox import Lost, Mailbox
from kvrelay.workers.parallel.messages import Done, Message, Order

_JOIN_TIMEOUT_S = 60  # A follower has made its imports before it is given the address.
_POLL_S = 0.2  # How soon the thread sees that the group is over.


class Driver:
    def __init__(self, size: int, host: str, secret: bytes, timeout_s: float) -> None:
        self._size = size
        self._timeout_s = timeout_s
        self._mailbox = Mailbox(host, secret, timeout_s, messages.decoder)
        self.host, self.address = host, self._mailbox.address
        self.store = GroupStore(self._mailbox.send)
        self.broken: Future[GroupBrokenError] = Future()  # Its result is the first cause.
        self._changed = threading.Condition()
        self._replies: dict[int, Done] = {}
        self._transports: dict[int, FollowerTransport] = {}
        self._copier: GroupCopier | None = None
        self._loader: GroupLoader | None = None
        self._close_by = inf
        self._thread = threading.Thread(target=self._listen, name="group", daemon=True)
        self._thread.start()

    def wait_for_followers(self) -> None:
        if not self._wait(lambda: len(self._mailbox.ranks) == self._size - 1, _JOIN_TIMEOUT_S):
            raise GroupBrokenError(f"Not all of the worker's {self._size} ranks started within {_JOIN_TIMEOUT_S} s.")

    def order(self, order: Order) -> None:
        """Follow it with `collect`, unless it is a step."""
        self._mailbox.send(order)

    def collect(self) -> list[Done]:
        """Waits until every follower has carried out the last order."""
        self._wait(lambda: len(self._replies) == self._size - 1)
        return [self._replies.pop(rank) for rank in range(1, self._size)]

    def wait_for(self, work: Future[Any]) -> None:
        """Raises if the group breaks first, as the work may then be stuck in a collective."""
        work.add_done_callback(self._notify)
        self._wait(work.done)

    def raise_if_broken(self) -> None:
        """Call it when this rank's work has failed. If another rank was the cause, this raises that clearer error."""
        self._wait(lambda: False, CAUSE_WAIT_S)

    def transport_of(self, started: Done) -> "FollowerTransport":
        self._transports[started.rank] = FollowerTransport(self._mailbox, started)
        return self._transports[started.rank]

    def copier_with(self, own: Copier) -> Copier:
        self._copier = GroupCopier(own, self._mailbox, self._size)
        return self._copier

    def loader_with(self, own: AdapterLoader) -> AdapterLoader:
        self._loader = GroupLoader(own, self._mailbox, self._size)
        return self._loader

    def fail(self, error: GroupBrokenError) -> None:
        """Ends the group, so that every follower's `run` raises."""
        with self._changed:
            if not self.broken.done():
                self.broken.set_result(error)
            self._changed.notify_all()

    def close(self) -> None:
        self._close_by = time.monotonic() + self._timeout_s
        if not self.broken.done():
            self._mailbox.send(messages.Close())
        self._thread.join()

    def _wait(self, condition: Callable[[], bool], timeout_s: float | None = None) -> bool:
        with self._changed:
            met = self._changed.wait_for(lambda: self.broken.done() or condition(), timeout_s)
        if self.broken.done():
            raise self.broken.result()
        return met

    def _notify(self, *_: object) -> None:
        with self._changed:
            self._changed.notify_all()

    def _listen(self) -> None:
        mailbox = self._mailbox
        try:
            # The followers hang up first. Otherwise one might see the driver go before it has read `Close`.
            while not self.broken.done() and time.monotonic() < self._close_by:
                if self._close_by < inf and not mailbox.ranks:
                    break
                self._take(mailbox.receive(_POLL_S))
        except Exception as error:  # With nobody listening, the group would hang.
            self.fail(error if isinstance(error, GroupBrokenError) else GroupBrokenError(repr(error)))
        finally:
            self.store.close()
            mailbox.close()

    def _take(self, message: Message | Lost | None) -> None:
        match message:
            case Done(rank):
                self._replies[rank] = message
                self._notify()
            case messages.Pulled(rank, read_id, error):
                self._transports[rank].end(read_id, error)
            case messages.Copied(copy_id, failed) if self._copier:
                self._copier.end_part(copy_id, failed)
            case messages.Loaded(slot, error) if self._loader:
                self._loader.end_part(slot, error)
            case Stored():
                self.store.take(message)
                self._mailbox.send(message)
            case messages.Join(rank, size, address):
                if size != self._size or not 0 < rank < size or rank in self._mailbox.ranks:
                    raise GroupBrokenError(f"Rank {rank} of {size} has no place in this worker of {self._size}.")
                self._mailbox.connect(rank, address)
                self._notify()
            case messages.Failed(rank, reason):
                raise GroupBrokenError(f"Rank {rank} of {self._size} failed: {reason}")
            case Lost(rank) if self._close_by == inf:
                reason = f"has died, or was silent for {self._timeout_s:g} s"
                raise GroupBrokenError(f"Rank {rank} of {self._size} {reason}.")


class FollowerTransport:
    """A follower's `Transport`, as the driver uses it. If the follower is lost, its reads end only with `close`."""

    def __init__(self, mailbox: Mailbox[Message], started: Done) -> None:
        self.name, self.endpoint = started.transport, started.endpoint
        self._mailbox = mailbox
        self._rank = started.rank
        self._open: dict[int, ReadEnded] = {}
        self._read_ids = count()

    def read(self, read: Read, ended: ReadEnded) -> None:
        read = replace(read, id=next(self._read_ids))  # The parts of one read share its id.
        self._open[read.id] = ended
        self._mailbox.send(messages.Pull(read), self._rank)

    def end(self, read_id: int, error: str | None) -> None:
        if ended := self._open.pop(read_id, None):
            ended(error)

    def forget(self, endpoint: bytes) -> None:
        self._mailbox.send(messages.Forget(endpoint), self._rank)

    def close(self) -> None:
        for read_id in list(self._open):
            self.end(read_id, "the transport was closed")
