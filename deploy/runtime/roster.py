"""Who belongs to the cluster: the controller's whole state. Ray keeps a copy, from which its successor carries on."""

import asyncio
import pickle
import time
from collections import Counter
from collections.abc import Callable, Container, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Literal

import msgspec

from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol.membership import FrontendMember, Limits, Link, Member, Membership, Role, Version
from kvrelay.core.protocol.wire import Status
from kvrelay.deploy.launch.launch_config import LaunchConfig
from kvrelay.deploy.launch.setting_scopes import cluster_identity
from kvrelay.deploy.runtime.health import POLL_S
from kvrelay.deploy.runtime.node import Placement
from kvrelay.deploy.runtime.ray_internals import store_delete, store_get, store_put
from kvrelay.deploy.runtime.updates import FrontendStatus, Update

_KEY = "kvrelay/{}/roster"  # In Ray's key-value store, by the cluster's name.


class WorkerEntry(Member):
    num_blocks: int = 0
    places: list[tuple[str, str]] = []  # Each rank's node and device.
    is_new: bool = True  # It adds to its pool and has never served, so it is dropped if it cannot start.
    leaving: bool = False
    is_evicted: bool = False  # Its node is being removed, and another worker has its place in the pool.

    @property
    def is_staying(self) -> bool:
        return not (self.leaving or self.is_evicted)

    def count_sharers(self, among: Iterable["WorkerEntry"]) -> int:
        """The most ranks that those workers have on any one of this one's devices."""
        ranks = Counter(place for worker in among for place in worker.places)
        return max(ranks[place] for place in self.places)

    def dismiss(self) -> None:
        """It drains and leaves, once the roster is published."""
        self.leaving, self.next_role = True, None
        self.state = "draining" if is_serving(self) else self.state


class FrontendEntry(FrontendMember):
    """One that drains is replaced at once, so for a while two entries have its id."""

    address: str = ""  # Of its heartbeats.


Entry = WorkerEntry | FrontendEntry


class VersionEntry(msgspec.Struct, dict=True):
    worker_set: int
    pickled_launch: bytes  # Whoever can write to Ray's store can run any code there anyway.
    family: dict[str, str | None] = {}  # What the frontends chose for it: the template, the parsers and the extension.

    @cached_property
    def launch(self) -> LaunchConfig:
        launch: LaunchConfig = pickle.loads(self.pickled_launch)
        return launch


class WorkerSet(msgspec.Struct):
    """What the workers of one model and one group of settings share. Its first workers fill most of it in."""

    version: int  # The one whose frontend settings its requests get.
    gpu_share: float  # What each device of a worker takes.
    is_open: bool = False  # It takes new requests.
    limits: Limits | None = None
    device: str = ""
    dtype: str = ""
    transport: str | None = None
    weights: dict[str, str] = {}  # The digest of each file that the first workers loaded.
    load_s: float = 0.0  # How long the latest of them took to load.

    @property
    def settled(self) -> dict[str, str]:
        """What `auto` came to in each setting. A later worker must not choose again."""
        if self.device not in ("cpu", "cuda"):  # No worker has started, or its engine uses no device.
            return {}
        return {"device": self.device} | ({"transfer": self.transport} if self.transport else {})

    def settle(self, first: Placement, transport: str | None) -> None:
        self.device, self.transport = first.device.partition(":")[0], transport
        # An engine in another process has chosen its dtype only once it has loaded.
        self.dtype = (self.limits.kv_format if self.limits else {}).get("dtype", first.dtype)


class Change(msgspec.Struct):
    """A move to another version."""

    number: int  # Its way back keeps it, and so does a repeat of the same command.
    kind: Literal["apply", "undo", "rollback"]  # The last is the way back from one that has failed.
    target: int
    sizes: tuple[int, int]  # Of the pools, at its end.
    sizes_before: tuple[int, int]
    devices: int  # In use before it began. About as many keep serving during it.
    allow_downtime: bool
    declared: str | None = None  # What `Roster.declared` becomes at its end.
    cause: str = ""  # Of a rollback.
    # Committed: its version is current, and the pools are still to be resized. Stopped: it can go neither on nor back.
    phase: Literal["rolling", "committed", "stopped"] = "rolling"
    stage: str = ""


class Previous(msgspec.Struct):
    """What an undo goes back to."""

    version: VersionEntry
    sizes: tuple[int, int]
    weights: dict[str, str]


class Roster(msgspec.Struct):
    name: str
    identity: str
    secret: bytes
    declared: str  # Digest of the last `serve` command's or Serve config's settings. `apply` lasts until they change.
    workers: list[WorkerEntry] = []
    frontends: list[FrontendEntry] = []
    replicas: dict[str, FrontendMember] = {}  # The frontends that Ray Serve runs.
    hired: int = 0  # Counts every worker ever added, so that no id is used twice.
    versions: dict[int, VersionEntry] = {}
    sets: dict[int, WorkerSet] = {}  # By the number of the version that began each.
    current: int = 0  # The version in force. It stays so until a change is committed.
    next_version: int = 0
    change: Change | None = None
    previous: Previous | None = None
    changes: int = 0  # The number of the last one.
    failure: str | None = None  # Why it failed.
    links: list[Link] = []
    warnings: dict[str, str] = {}  # By subject.
    unfit: str | None = None
    closing: bool = False
    serial: int = 0

    @property
    def launch(self) -> LaunchConfig:
        return self.versions[self.current].launch

    @property
    def config(self) -> ServeConfig:
        return self.launch.config

    @property
    def current_set(self) -> int:
        return self.versions[self.current].worker_set

    @property
    def target(self) -> int:
        return self.change.target if self.change else self.current

    @property
    def launches(self) -> list[LaunchConfig]:
        """The target version's, and the current version's."""
        return [self.versions[self.target].launch, self.launch]

    @property
    def membership(self) -> Membership:
        versions = []
        for number in sorted(self.versions, key=lambda it: (it != self.current, it == self.target, it)):
            workers = self.sets[worker_set := self.versions[number].worker_set]
            versions.append(Version(number, worker_set, workers.limits, workers.is_open and workers.version == number))
        return Membership(
            list(self.workers),
            [*self.frontends, *self.replicas.values()],
            versions,
            self.links,
            " ".join(dict.fromkeys(self.warnings.values())) or None,
            self.unfit,
            self.closing,
            self.change.stage if self.change else None,
            self.serial,
        )

    @property
    def progress(self) -> list[str]:
        """A sentence on the first worker that has told how far it has loaded, if any has."""
        return [f"{it.id}: {it.progress}." for it in self.workers if it.progress][:1]

    def update_for(self, status: FrontendStatus | None) -> Update:
        known = status.known if status else ()
        return Update(self.membership, {key: it.launch for key, it in self.versions.items() if key not in known})

    def launch_of(self, worker_set: int) -> LaunchConfig:
        return self.versions[self.sets[worker_set].version].launch

    def workers_of(self, worker_set: int) -> list[WorkerEntry]:
        return [entry for entry in self.workers if entry.worker_set == worker_set]

    def add_version(self, launch: LaunchConfig, worker_set: int | None = None, gpu_share: float = 0) -> int:
        """With no `worker_set`, it begins a new one."""
        number, self.next_version = self.next_version, self.next_version + 1
        if worker_set is None:
            self.sets[worker_set := number] = WorkerSet(number, gpu_share)
        self.versions[number] = VersionEntry(worker_set, pickle.dumps(replace(launch, secret=self.secret)))
        return number

    def drop_unused_versions(self) -> None:
        used = {self.current, self.target}
        sets = {self.versions[number].worker_set for number in used} | {it.worker_set for it in self.workers}
        used |= {self.sets[number].version for number in sets}
        self.versions = {number: self.versions[number] for number in sorted(used)}
        self.sets = {number: self.sets[number] for number in sorted(sets)}

    def new_worker(self, role: Role, worker_set: int) -> WorkerEntry:
        """It is not in the roster yet."""
        self.hired += 1
        devices = self.launch_of(worker_set).config.devices_of(role)
        return WorkerEntry(f"w{self.hired - 1}", role, devices=devices, worker_set=worker_set)

    def save(self) -> None:
        store_put(_KEY.format(self.name), msgspec.msgpack.encode(self), overwrite=True)

    @staticmethod
    def load(config: ServeConfig) -> "Roster | None":
        """None unless a cluster that can move to those settings has started, and has not ended."""
        try:
            roster = msgspec.msgpack.decode(store_get(_KEY.format(config.name)) or b"", type=Roster)
        except msgspec.DecodeError:  # There is none, or another release wrote it.
            return None
        return roster if roster.identity == cluster_identity(config) else None

    @staticmethod
    def exists(name: str) -> bool:
        return bool(store_get(_KEY.format(name)))

    @staticmethod
    def delete(name: str) -> None:
        store_delete(_KEY.format(name))


class Board:
    """The roster as the controller's tasks share it, with what each worker and frontend last said."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.statuses: dict[str, Status] = {}
        self.heard_at: dict[str, float] = {}  # When each of those came.
        self.frontend_statuses: dict[tuple[str, int], FrontendStatus] = {}  # By id and restarts.
        self.failures: list[tuple[str, str]] = []  # Of the latest workers that could not join: the id and the reason.
        self._changed = asyncio.Event()  # Set, and replaced by a new one, at each change.
        self.publish()

    @property
    def serial(self) -> int:
        return self.roster.serial

    def publish(self) -> None:
        self.roster.serial += 1
        self.roster.save()
        self._changed.set()
        self._changed = asyncio.Event()

    def hear(self, worker: str, status: Status) -> None:
        self.statuses[worker], self.heard_at[worker] = status, time.monotonic()

    def forget(self, worker: str) -> None:
        self.statuses.pop(worker, None)
        self.heard_at.pop(worker, None)

    def why_not_joined(self, workers: Container[str]) -> str:
        return ". ".join(sorted({reason for name, reason in self.failures if name in workers}))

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

    async def changed_from(self, serial: int) -> None:
        await self.until(lambda: self.serial != serial)

    async def update_due(self, serial: int, at_latest_s: float | None = None) -> None:
        """For a frontend that was last sent that membership. During a change, its answers are needed often."""
        with suppress(TimeoutError):
            async with asyncio.timeout(POLL_S if self.roster.change else at_latest_s):
                await self.changed_from(serial)


def is_serving(entry: Entry) -> bool:
    return entry.state in ("ready", "draining")
