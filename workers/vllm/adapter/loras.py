"""LoRA adapters: which of them have their files on all of vLLM's nodes, and which a scheduler is likely to hold."""

from collections import deque
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass
from typing import Literal

from kvrelay.core.protocol import wire
from kvrelay.workers.vllm.messages import Placed, PlaceLora, RemoveLora


@dataclass(slots=True)
class Placement:
    asked_at: float
    used_at: float
    num_awaited: int  # The nodes that have not answered.
    has_failed: bool = False

    @property
    def state(self) -> Literal["placing", "placed", "failed"]:
        return "placing" if self.num_awaited else "failed" if self.has_failed else "placed"


class LoraStore:
    """A worker's data-parallel ranks share one. `keep_s` must outlast any step, which may have an aborted job."""

    def __init__(self, num_slots: int, num_nodes: int, keep_s: float, clock: Callable[[], float]) -> None:
        self.orders: deque[PlaceLora | RemoveLora] = deque()  # To be sent to every node.
        self.num_slots = num_slots
        self.loads = wire.Transfers()
        self._num_nodes = num_nodes
        self._keep_s = keep_s
        self._clock = clock
        self._placements: dict[
            str, Placement
        ] = {}  # By digest. One that fails leaves, so the next request tries again.

    def place(self, adapter: wire.Adapter) -> Placement:
        now = self._clock()
        if (placement := self._placements.get(adapter.digest)) is None:
            placement = self._placements[adapter.digest] = Placement(now, now, self._num_nodes)
            self.orders.append(PlaceLora(adapter))
        placement.used_at = now
        return placement

    def take(self, answer: Placed) -> None:
        placement = self._placements[answer.digest]
        placement.num_awaited -= 1
        placement.has_failed |= answer.has_failed
        if placement.state == "placed":
            placement.used_at = self._clock()
            self.loads.done += 1
            self.loads.seconds += placement.used_at - placement.asked_at
        elif placement.state == "failed":
            self.loads.failed += 1
            self._remove(answer.digest)

    def keep_only(self, wanted: Iterable[str]) -> None:
        """Takes the digests of all the worker's requests. The others' files go once they have been unused for long."""
        now = self._clock()
        for digest in self._placements.keys() & wanted:
            self._placements[digest].used_at = now
        for digest, placement in list(self._placements.items()):
            if placement.state == "placed" and now - placement.used_at > self._keep_s:
                self._remove(digest)

    def _remove(self, digest: str) -> None:
        del self._placements[digest]
        self.orders.append(RemoveLora(digest))


class LoraSlots:
    """vLLM does not tell what its slots hold. It evicts the adapter that was used least recently, and so does this."""

    def __init__(self, store: LoraStore) -> None:
        self._store = store
        self._resident: dict[str, None] = {}  # The most recent is last.

    def use(self, digest: str) -> None:
        self._resident.pop(digest, None)
        self._resident[digest] = None
        if len(self._resident) > self._store.num_slots:
            del self._resident[next(iter(self._resident))]

    def status(self, running: Iterable[str]) -> wire.AdapterStatus:
        """Takes the digests of the jobs that vLLM has begun."""
        in_use, slots = dict.fromkeys(running), self._store.num_slots
        for digest in in_use:
            self.use(digest)
        return wire.AdapterStatus(slots, list(self._resident), min(len(in_use), slots), copy(self._store.loads))
