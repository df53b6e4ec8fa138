"""Who belongs to the cluster: the controller's whole state. Ray keeps a copy, from which its successor carries on."""

import asyncio
import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable

import msgspec
from ray.experimental import internal_kv

from kvrelay.core.wire import FrontendMember, Limits, Link, Member, Membership, Role, Status
from kvrelay.deploy.plan import ClusterSummary


class WorkerEntry(Member):
    num_blocks: int = 0
    places: list[tuple[str, str]] = []  # Each rank's node and device.
    is_new: bool = True  # It has never served.
    leaving: bool = False

    def count_sharers(self, among: Iterable["WorkerEntry"]) -> int:
        """The most ranks that those workers have on any one of this one's devices."""
        ranks = Counter(place for worker in among for place in worker.places)
        return max(ranks[place] for place in self.places)


class FrontendEntry(FrontendMember):
    """One that drains is replaced at once, so for a while two entries have its id."""

    address: str = ""  # Of its heartbeats.


Entry = WorkerEntry | FrontendEntry


class Roster(msgspec.Struct):
    name: str
    identity: str  # Its plan's.
    secret: bytes
    configured: tuple[int, int]  # The pools' sizes in the settings. Those from a resizing hold until these change.
    workers: list[WorkerEntry] = []
    frontends: list[FrontendEntry] = []
    replicas: dict[str, FrontendMember] = {}  # The frontends that Ray Serve runs.
    hired: int = 0  # No two workers ever have the same id.
    gpu_share: float = 0.0  # What each device of a worker takes.
    limits: Limits | None = None
    settled: dict[str, str] = {}  # What `auto` came to in each setting. A restarted worker must not choose again.
    weights: dict[str, str] = {}  # The digest of each file that the first workers loaded.
    summary: ClusterSummary | None = None
    links: list[Link] = []
    warnings: dict[str, str] = {}  # By subject.
    unfit: str | None = None
    closing: bool = False

    @property
    def membership(self) -> Membership:
        frontends = [*self.frontends, *self.replicas.values()]
        warning = " ".join(dict.fromkeys(self.warnings.values())) or None
        return Membership(list(self.workers), frontends, self.limits, self.links, warning, self.unfit, self.closing)

    def hire(self, role: Role, devices: int) -> WorkerEntry:
        self.workers.append(entry := WorkerEntry(f"w{self.hired}", role, devices=devices))
        self.hired += 1
        return entry

    def save(self) -> None:
        internal_kv._internal_kv_put(_key(self.name), msgspec.msgpack.encode(self), overwrite=True)

    @staticmethod
    def load(name: str, identity: str) -> "Roster | None":
        """None unless a cluster of that identity has started, and has not ended."""
        try:
            roster = msgspec.msgpack.decode(internal_kv._internal_kv_get(_key(name)) or b"", type=Roster)
        except msgspec.DecodeError:  # There is none, or another version wrote it.
            return None
        return roster if roster.identity == identity else None

    @staticmethod
    def exists(name: str) -> bool:
        return bool(internal_kv._internal_kv_exists(_key(name)))

    @staticmethod
    def delete(name: str) -> None:
        internal_kv._internal_kv_del(_key(name))


class Board:
    """The roster as the controller's tasks share it, with each worker's last status."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.statuses: dict[str, Status] = {}
        self.heard_at: dict[str, float] = {}  # When each of those came.
        self.failures: list[tuple[str, str]] = []  # Of the latest workers that could not join: the id and the reason.
        self._changed = asyncio.Event()  # Set, and replaced by a new one, at each change.
        self.publish()

    def publish(self) -> None:
        self.roster.save()
        self.version = secrets.token_hex(8)  # Unlike a count, no later controller repeats it.
        self._changed.set()
        self._changed = asyncio.Event()

    def hear(self, worker: str, status: Status) -> None:
        self.statuses[worker], self.heard_at[worker] = status, time.monotonic()

    def forget(self, worker: str) -> None:
        self.statuses.pop(worker, None)
        self.heard_at.pop(worker, None)

    def warn(self, subject: str, warning: str | None) -> bool:
        """Sets or clears one, and says whether that is news."""
        if is_news := self.roster.warnings.get(subject) != warning:
            self.roster.warnings.pop(subject, None)
            self.roster.warnings |= {subject: warning} if warning else {}
            self.publish()
        return is_news

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self._changed.wait()

    async def changed_from(self, version: str) -> None:
        await self.until(lambda: self.version != version)


def is_serving(entry: Entry) -> bool:
    return entry.state in ("ready", "draining")


def _key(name: str) -> bytes:
    return f"kvrelay/{name}/roster".encode()
