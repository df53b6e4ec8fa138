"""Who belongs to the cluster: the controller's whole state. Ray keeps a copy, from which its successor carries on."""

import msgspec
import ray
from ray.experimental import internal_kv

from kvrelay.core.wire import FrontendMember, Limits, Member, Membership


class WorkerEntry(Member):
    num_blocks: int = 0


class FrontendEntry(FrontendMember):
    """One that drains is replaced at once, so for a while two entries have its id."""

    address: str = ""  # Of its heartbeats.


Entry = WorkerEntry | FrontendEntry


class Roster(msgspec.Struct):
    workers: list[WorkerEntry]
    frontends: list[FrontendEntry]
    limits: Limits | None = None
    settled: dict[str, str] = {}  # What `auto` came to in each setting. A restarted worker must not choose again.
    closing: bool = False

    @property
    def membership(self) -> Membership:
        return Membership(list(self.workers), list(self.frontends), self.limits)

    def save(self) -> None:
        internal_kv._internal_kv_put(_key(), msgspec.msgpack.encode(self), overwrite=True)

    @staticmethod
    def load() -> "Roster":
        return msgspec.msgpack.decode(internal_kv._internal_kv_get(_key()), type=Roster)


def is_serving(entry: Entry) -> bool:
    return entry.state in ("ready", "draining")


def _key() -> bytes:
    return f"kvrelay/{ray.get_runtime_context().namespace}/roster".encode()
