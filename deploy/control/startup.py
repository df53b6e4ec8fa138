"""A cluster's first start. Workers go through it in step, since those on one device size their pools together."""

import asyncio
import time
from asyncio import gather
from collections.abc import Iterable
from typing import Any

from ray.exceptions import RayActorError, RayError, RayTaskError

from kvrelay.core.errors import StartupError
from kvrelay.core.protocol.membership import Limits
from kvrelay.deploy.control.adapter_staging import copy_adapters
from kvrelay.deploy.control.load_progress import follow_progress
from kvrelay.deploy.control.worker_limits import common_limits
from kvrelay.deploy.launch.launch_config import LaunchConfig
from kvrelay.deploy.launch.setting_scopes import cluster_identity, settings_digest
from kvrelay.deploy.runtime.health import race
from kvrelay.deploy.runtime.launcher import Launcher, describe
from kvrelay.deploy.runtime.node import Placement
from kvrelay.deploy.runtime.placement import choose_gpu_share
from kvrelay.deploy.runtime.roster import FrontendEntry, Roster
from kvrelay.deploy.runtime.updates import load_model


class Startup:
    def __init__(self, launch: LaunchConfig) -> None:
        config = launch.config
        self.stage = "Starting the workers"
        self.roster = roster = Roster(config.name, cluster_identity(config), launch.secret, settings_digest(config))
        roster.add_version(launch, gpu_share=choose_gpu_share(config))
        roster.workers = [roster.new_worker(role, roster.current_set) for role in launch.roles]
        if not config.uses_serve:
            roster.frontends = [FrontendEntry(f"f{index}", "", 0) for index in range(config.frontends)]
        self._launcher = Launcher(roster)
        self._frontends: list[Any] = []

    async def run(self) -> None:
        """Fills the roster in."""
        try:
            await self._run()
        except RayActorError:
            raise StartupError(
                f"A process died while the cluster started ({self.stage.lower()}). "
                "The usual cause is too little memory: try fewer workers or a smaller model."
            ) from None
        except RayError as error:
            # A driver's or a compiler's failure is not foreseen.
            foreseen = isinstance(error, RayTaskError) and isinstance(error.cause, StartupError)
            raise StartupError(describe(error) if foreseen else f"{self.stage} failed: {describe(error)}") from None

    async def _run(self) -> None:
        launcher, roster = self._launcher, self.roster
        places, worker_set = launcher.places(roster.current_set), roster.sets[roster.current_set]
        await places.check_frontends()
        frontends = self._frontends = [launcher.spawn(entry)[0] for entry in roster.frontends]
        await places.reserve(roster.workers, roster.config.placement_timeout_s, self._wait_for_nodes)
        self.stage = "Starting the workers"
        groups = [launcher.spawn(entry) for entry in roster.workers]
        creating = map(launcher.create_worker, groups, roster.workers)
        opening = list(map(self._open_frontend, frontends, roster.frontends)) or [self._try_family()]
        placements, families = await gather(gather(*creating), gather(*opening))
        await copy_adapters((actor for ranks in groups for actor in ranks), roster.launch.adapters)
        await gather(*(frontend.update.remote(roster.update_for(None)) for frontend in frontends))
        worker_set.limits, transport = await self._start_workers(groups, placements)
        worker_set.settle(placements[0][0], transport)
        worker_set.is_open, roster.versions[roster.current].family = True, families[0]

    def _wait_for_nodes(self, shortage: str) -> None:
        self.stage = f"Waiting for nodes. {shortage}"

    async def _open_frontend(self, actor: Any, entry: FrontendEntry) -> dict[str, str | None]:
        await self._launcher.locate([actor], entry)
        started = await actor.start.remote(self.roster.update_for(None))
        entry.address, entry.peer_address, entry.limits_address, family = started
        entry.state = "ready"
        return dict(family)

    async def _try_family(self) -> dict[str, str | None]:
        """What Serve's frontends will choose. A bad template gets a plain error here, not one in Serve's logs."""
        return (await asyncio.to_thread(load_model, self.roster.launch)).family.summary

    async def _start_workers(
        self, groups: list[list[Any]], placements: list[list[Placement]]
    ) -> tuple[Limits, str | None]:
        workers = [ranks[0] for ranks in groups]
        entries, firsts = self.roster.workers, [ranks[0] for ranks in placements]
        sharing = [(worker, entry.count_sharers(entries)) for worker, entry in zip(workers, entries, strict=True)]
        await gather(*(worker.check_room.remote(sharers) for worker, sharers in sharing))

        self.stage = f"Loading the weights on {len(workers)} worker(s)"
        # A node's native CPU workers take turns, each with every core, since loading times two layouts to pick the
        # faster. Another engine's take turns on a GPU, since each measures the free memory while it loads.
        is_native = self.roster.config.abilities.is_native
        queues: dict[object, list[str]] = {}
        for entry, at in zip(entries, firsts, strict=True):
            takes_turns = at.device == "cpu" if is_native else at.device.startswith("cuda")
            queues.setdefault((at.node, at.device) if takes_turns else entry.id, []).append(entry.id)
        unloaded = {entry.id: worker for entry, worker in zip(entries, workers, strict=True)}
        await race(self._load(groups, queues.values(), unloaded), self._show_progress(unloaded))
        self.stage = "Preparing the KV pools"
        pools = await gather(*(worker.size_pool.remote(sharers) for worker, sharers in sharing))
        limits, may_hand_off = pools[0][1], self.roster.config.may_hand_off
        for entry, (_, own) in zip(entries, pools, strict=True):
            limits = common_limits(limits, own, f"The {entry.role} worker {entry.id}", may_hand_off=may_hand_off)
        limits.hash_key = min(filter(None, (own.hash_key for _, own in pools)), default=b"")  # The oldest.
        shared = limits.hash_key, self.roster.sets[self.roster.current_set].weights
        started = await gather(*(it.start.remote(size, *shared) for it, (size, _) in zip(workers, pools, strict=True)))
        transports = {transport for _, transport in started}
        if len(transports) > 1:
            raise StartupError("NIXL works on some workers and not on others. Use --transfer tcp.")
        for entry, (size, _), (addresses, _) in zip(entries, pools, started, strict=True):
            entry.address, *entry.further_addresses = addresses
            entry.num_blocks, entry.state, entry.is_new = size, "ready", False
        return limits, transports.pop()

    async def _load(self, groups: list[list[Any]], queues: Iterable[list[str]], unloaded: dict[str, Any]) -> None:
        async def in_turn(names: list[str]) -> None:
            for name in names:
                began = time.monotonic()
                await unloaded[name].load.remote()
                del unloaded[name]
                self.roster.sets[self.roster.current_set].load_s = time.monotonic() - began

        async with self._launcher.loading([actor for ranks in groups for actor in ranks], self.roster.current_set):
            await gather(*map(in_turn, queues))

    async def _show_progress(self, unloaded: dict[str, Any]) -> None:
        """In the stage, and through the frontends, which answer /status already."""
        roster, stage = self.roster, self.stage
        try:
            async for worker, text in follow_progress(unloaded):
                for entry in roster.workers:
                    entry.progress = text if entry.id == worker else None
                self.stage = " ".join([f"{stage}.", *roster.progress])
                update = roster.update_for(None)
                await gather(*(frontend.update.remote(update) for frontend in self._frontends), return_exceptions=True)
        finally:
            self.stage = stage  # An error quotes it.
            for entry in roster.workers:
                entry.progress = None
