"""Measures the links that KV blocks take. UCX may fall back to TCP and say nothing, so only the speed tells."""

import asyncio
import logging
from collections.abc import Sequence
from itertools import cycle, islice, product

from ray.exceptions import RayError

from kvrelay.core.config import ServeConfig
from kvrelay.core.wire import Link, Peer
from kvrelay.deploy.launcher import Launcher, describe
from kvrelay.deploy.resizing import ROLES
from kvrelay.deploy.roster import Board, WorkerEntry

logger = logging.getLogger(__name__)

_PROBE_TIMEOUT_S = 30.0
_RETRY_S = 60.0  # A link may have seemed slow only because it was busy.


class Links:
    def __init__(self, launcher: Launcher, board: Board) -> None:
        self._launcher = launcher
        self._board = board
        self._config = launcher.plan.config
        self._known: dict[tuple[str, str], Link] = {}  # By the two workers' addresses, which a restart changes.
        self._measuring = asyncio.Lock()  # Two reads at once would share a link.

    async def follow(self) -> None:
        """Measures each link that a restart or a resizing brings."""
        while True:
            version = self._board.version
            await self.measure()
            try:
                await asyncio.wait_for(self._board.changed_from(version), _RETRY_S)
            except TimeoutError:
                self._known = {ends: link for ends, link in self._known.items() if not may_mend(link)}

    async def measure(self, *, again: bool = False) -> None:
        roster = self._board.roster
        assert roster.summary is not None
        if (transport := roster.summary.transport) in (None, "sim"):
            return
        async with self._measuring:
            known, self._known = {} if again else self._known, {}
            for source, target in pairs(roster.workers):
                ends = source.address, target.address
                if link := known.get(ends) or await self._probe(source, target, str(transport)):
                    self._known[ends] = link
            links = list(self._known.values())
            warning = warning_for(
                links, speed_matters=self._config.require_fast_transfer or roster.summary.device == "cuda"
            )
            unfit = warning if self._config.require_fast_transfer else None
            if (links, unfit) != (roster.links, roster.unfit):
                roster.links, roster.unfit = links, unfit
                self._board.publish()
            if self._board.warn("links", warning) and warning:
                logger.error("%s", warning)

    async def _probe(self, source: WorkerEntry, target: WorkerEntry, transport: str) -> Link | None:
        """None if there is nothing to say: a worker has been lost, or has no block to spare."""
        giver, taker, ends = self._launcher.find(source), self._launcher.find(target), (source.address, target.address)
        if giver is None or taker is None:
            return None
        try:
            async with asyncio.timeout(_PROBE_TIMEOUT_S):
                endpoint = await giver.endpoint.remote()
                speed = await taker.probe.remote(Peer(source.id, ends[0]), endpoint, source.num_blocks)
        except (RayError, TimeoutError) as error:
            await asyncio.sleep(1)  # For the supervisor to notice a death, which is no fault of the link.
            if (source.state, target.state, source.address, target.address) != ("ready", "ready", *ends):
                return None
            reason = describe(error) if isinstance(error, RayError) else f"no answer in {_PROBE_TIMEOUT_S:g} s"
            return Link(source.id, target.id, transport, 0, f"cannot be read ({reason})")
        if speed is None:
            return None
        lanes = min(source.devices, target.devices)  # So many slow links side by side would add up to a fast one.
        problem = judge(self._config, transport, speed / lanes / 1e9, on_gpu=target.device.startswith("cuda"))
        return Link(source.id, target.id, transport, round(speed / 1e9, 3), problem)


def pairs(workers: Sequence[WorkerEntry]) -> list[tuple[WorkerEntry, WorkerEntry]]:
    """Not all of them: one for each two nodes, and enough more to take in every worker."""
    sources, targets = ([it for it in workers if it.role == role and it.state == "ready"] for role in ROLES)
    by_nodes = {(source.node, target.node): (source, target) for source, target in product(sources, targets)}
    by_worker = islice(zip(cycle(sources), cycle(targets)), max(len(sources), len(targets)))
    return list(
        {(source.id, target.id): (source, target) for source, target in (*by_worker, *by_nodes.values())}.values()
    )


def judge(config: ServeConfig, transport: str, gb_per_s: float, *, on_gpu: bool) -> str | None:
    """What is wrong with a link. Between CPUs, a slow one is no sign of a fallback unless the user says so."""
    if transport == "tcp":
        return "uses the TCP transport"
    if (on_gpu or "fast_transfer_gb_per_s" in config.model_fields_set) and gb_per_s < config.fast_transfer_gb_per_s:
        return f"is slower than {config.fast_transfer_gb_per_s:g} GB/s, so NIXL has probably fallen back to TCP"
    return None


def may_mend(link: Link) -> bool:
    """Whether it is worth measuring again, which costs cached blocks. The TCP transport stays what it is."""
    return bool(link.problem) and not (link.transport == "tcp" and link.gb_per_s)


def warning_for(links: list[Link], *, speed_matters: bool) -> str | None:
    if not (bad := [link for link in links if link.problem and (speed_matters or not link.gb_per_s)]):
        return None
    return (
        f"KV blocks move slowly on {len(bad)} of {len(links)} measured link(s). "
        f"The one from {bad[0].source} to {bad[0].target} {bad[0].problem}. Run `kvrelay doctor`."
    )
