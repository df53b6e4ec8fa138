"""Measures the links that KV blocks take. UCX may fall back to TCP and say nothing, so only the speed tells."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace
from ray.exceptions import RayError

from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol.membership import Link, Role
from kvrelay.core.protocol.wire import Peer
from kvrelay.deploy.autoscaling.resizing import ROLES
from kvrelay.deploy.runtime.launcher import Launcher, describe
from kvrelay.deploy.runtime.roster import Board, WorkerEntry

logger = logging.getLogger(__name__)

_PROBE_TIMEOUT_S = 30.0
_NOTICE_S = 1.0  # For the supervisor to notice a death, which is no fault of the link.
_RETRY_S = 60.0  # A link may have seemed slow only because it was busy.


class End(NamedTuple):
    """A worker in one role, until it restarts."""

    id: str
    restarts: int
    role: Role
    nodes: frozenset[str]
    worker_set: int = 0

    @classmethod
    def of(cls, worker: WorkerEntry) -> "End":
        nodes = frozenset([worker.node, *(node for node, _ in worker.places)])
        return cls(worker.id, worker.restarts, worker.role, nodes, worker.worker_set)


class Pair(NamedTuple):
    source: End
    target: End

    @property
    def nodes(self) -> frozenset[str]:
        return self.source.nodes | self.target.nodes

    @property
    def crosses_nodes(self) -> bool:
        return len(self.nodes) > 1


class Links:
    def __init__(self, launcher: Launcher, board: Board) -> None:
        self._launcher = launcher
        self._board = board
        self._measuring = asyncio.Lock()  # Two reads at once on a node would share a link.
        # Keep the last controller's measurements: each Serve config brings a new one, and a busy link may seem slow.
        ends = {end.id: end for end in self._ready()}
        self._known = {
            Pair(ends[link.source], ends[link.target]): link
            for link in board.roster.links
            if link.source in ends and link.target in ends
            if (ends[link.source].role, ends[link.target].role) == ("prefill", "decode")
        }
        self._due: set[Pair] = set()
        self._checked: set[End] = set()  # These need no new link, even if their partners leave.

    async def follow(self) -> None:
        """Measures the links of each worker that a restart or a resizing brings."""
        retry_at = time.monotonic() + _RETRY_S
        while True:
            serial = self._board.serial
            await self.measure()
            with suppress(TimeoutError):
                async with asyncio.timeout(retry_at - time.monotonic()):
                    await self._board.changed_from(serial)
            if time.monotonic() >= retry_at:
                await self.retry_slow()
                retry_at = time.monotonic() + _RETRY_S

    async def retry_slow(self) -> None:
        self._due |= {pair for pair, link in self._known.items() if may_mend(link)}
        await self.measure()

    async def measure(self, *, again: bool = False) -> None:
        roster = self._board.roster
        async with self._measuring:
            if again:
                self._due, self._checked = set(self._known), set()
            await self._update()
            # Judged anew, since the limit may have been changed.
            self._known = {pair: self._judged(pair, link) for pair, link in self._known.items()}
            links, config, number = list(self._known.values()), roster.config, roster.current_set
            on_gpus = roster.sets[number].device == "cuda"
            warning = warning_for(links, speed_matters=config.require_fast_transfer or on_gpus)
            unfit = self.problem(number, config) if config.require_fast_transfer else None
            if (links, unfit) != (roster.links, roster.unfit):
                roster.links, roster.unfit = links, unfit
                self._board.publish()
            if self._board.warn("links", warning) and warning:
                logger.error("%s", warning)

    def problem(self, worker_set: int, config: ServeConfig) -> str | None:
        """Why that set's measured links would not do for `--require-fast-transfer`, with those settings."""
        own = [(pair, link) for pair, link in self._known.items() if pair.source.worker_set == worker_set]
        return warning_for([self._judged(pair, link, config) for pair, link in own], speed_matters=True)

    def _judged(self, pair: Pair, link: Link, config: ServeConfig | None = None) -> Link:
        if not link.gb_per_s:
            return link
        roster, number = self._board.roster, pair.source.worker_set
        config = config or roster.launch_of(number).config
        parallel = min(map(config.devices_of, ROLES))  # Ranks read side by side, which would hide slow links.
        on_gpu = roster.sets[number].device == "cuda"
        return replace(link, problem=judge(config, link.transport, link.gb_per_s / parallel, on_gpu=on_gpu))

    async def _update(self) -> None:
        """Goes on until nothing is left to measure, so that a worker lost meanwhile leaves no gap."""
        while True:
            ready = self._ready()
            for pair in [pair for pair in self._known if not set(pair) <= ready.keys()]:
                if may_mend(self._known.pop(pair)):  # The fault may lie with the end that stays.
                    self._checked -= set(pair)
            self._checked &= ready.keys()
            due, self._due = [pair for pair in self._known if pair in self._due], set()
            wanted = due
            for number in {end.worker_set for end in ready}:  # No block ever crosses from one set to another.
                known = [pair for pair in self._known if pair.source.worker_set == number]
                wanted += new_pairs([end for end in ready if end.worker_set == number], known, self._checked)
            if not wanted:
                self._checked.update(end for pair in self._known for end in pair)
                return
            for batch in batches(wanted):
                links = await asyncio.gather(*(self._probe(pair) for pair in batch))
                self._known |= {pair: link for pair, link in zip(batch, links, strict=True) if link}

    async def _probe(self, pair: Pair) -> Link | None:
        """None only if one of the two has gone."""
        if not set(pair) <= (ready := self._ready()).keys():
            return None
        source, target = ready[pair.source], ready[pair.target]
        transport = str(self._board.roster.sets[source.worker_set].transport)
        try:
            speed = await self._read(source, target)
        except (RayError, TimeoutError, LookupError) as error:
            await asyncio.sleep(_NOTICE_S)
            if not set(pair) <= self._ready().keys():
                return None
            reason = f"no answer in {_PROBE_TIMEOUT_S:g} s" if type(error) is TimeoutError else describe(error)
            return Link(source.id, target.id, transport, 0, f"cannot be read ({reason})")
        return Link(source.id, target.id, transport, max(round(speed / 1e9, 3), 0.001))

    async def _read(self, source: WorkerEntry, target: WorkerEntry) -> float:
        giver, taker = self._launcher.find(source), self._launcher.find(target)
        if giver is None or taker is None:
            raise LookupError("a worker's process was not found")
        peer, blocks = Peer(source.id, source.address), source.num_blocks
        async with asyncio.timeout(_PROBE_TIMEOUT_S):
            return float(await taker.probe.remote(peer, await giver.endpoint.remote(), blocks))

    def _ready(self) -> dict[End, WorkerEntry]:
        roster = self._board.roster
        linked = {n for n, it in roster.sets.items() if it.transport and roster.launch_of(n).config.abilities.moves_kv}
        return {End.of(it): it for it in roster.workers if it.worker_set in linked and it.state == "ready"}


def new_pairs(ends: Sequence[End], known: Collection[Pair], checked: Collection[End]) -> list[Pair]:
    """Gives each unchecked worker one link between nodes and one within its own, where it can have them.

    The two take different paths, so neither tells of the other. The partner is the one with the fewest such links.
    """
    chosen = []
    for crosses in (True, False):
        uses = Counter(end for pair in known if pair.crosses_nodes == crosses for end in pair)
        for end in ends:
            if uses[end] or (end in checked and uses):  # When the last link of a kind goes, another takes its place.
                continue
            partners = (it for it in ends if it.role != end.role and (len(it.nodes | end.nodes) > 1) == crosses)
            if partner := min(partners, key=uses.__getitem__, default=None):
                chosen.append(Pair(end, partner) if end.role == "prefill" else Pair(partner, end))
                uses.update((end, partner))
    return chosen


def batches(pairs: Sequence[Pair]) -> Iterator[list[Pair]]:
    """No two pairs of a batch share a node, so they can be measured side by side."""
    while pairs:
        busy: set[str] = set()
        batch, later = [], []
        for pair in pairs:
            if busy.isdisjoint(pair.nodes):
                busy |= pair.nodes
                batch.append(pair)
            else:
                later.append(pair)
        yield batch
        pairs = later


def judge(config: ServeConfig, transport: str, gb_per_s: float, *, on_gpu: bool) -> str | None:
    """What is wrong with a link. Between CPUs, a slow one is no sign of a fallback unless the user says so."""
    if transport == "tcp":
        return "uses the TCP transport"
    if (on_gpu or "fast_transfer_gb_per_s" in config.model_fields_set) and gb_per_s < config.fast_transfer_gb_per_s:
        return f"is slower than {config.fast_transfer_gb_per_s:g} GB/s, so NIXL has probably fallen back to TCP"
    return None


def may_mend(link: Link) -> bool:
    """Whether it is worth measuring again. The TCP transport stays what it is."""
    return bool(link.problem) and not (link.transport == "tcp" and link.gb_per_s)


def warning_for(links: list[Link], *, speed_matters: bool) -> str | None:
    if not (bad := [link for link in links if link.problem and (speed_matters or not link.gb_per_s)]):
        return None
    return (
        f"KV blocks move slowly on {len(bad)} of {len(links)} measured link(s). "
        f"The one from {bad[0].source} to {bad[0].target} {bad[0].problem}. Run `kvrelay doctor`."
    )
