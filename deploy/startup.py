"""A cluster's first start. Workers go through it in step, since those on one device size their pools together."""

from asyncio import gather
from collections import Counter
from typing import Any

from ray.exceptions import RayActorError, RayTaskError

from kvrelay.core.errors import StartupError
from kvrelay.core.wire import Limits
from kvrelay.deploy.actors import Placement
from kvrelay.deploy.launcher import Launcher, describe
from kvrelay.deploy.plan import ClusterSummary
from kvrelay.deploy.roster import FrontendEntry, Roster, WorkerEntry


class Startup:
    def __init__(self, launcher: Launcher) -> None:
        plan = launcher.plan
        self.stage = "Starting the workers"
        self.roster = Roster(
            [WorkerEntry(f"w{index}", role) for index, role in enumerate(plan.roles)],
            [FrontendEntry(f"f{index}", "", 0) for index in range(plan.config.frontends)],
        )
        self._launcher = launcher

    async def run(self) -> ClusterSummary:
        try:
            return await self._run()
        except RayTaskError as error:
            foreseen = isinstance(error.cause, StartupError)  # A driver's or a compiler's failure is not.
            raise StartupError(describe(error) if foreseen else f"{self.stage} failed: {describe(error)}") from None
        except RayActorError:
            raise StartupError(
                f"A process died while the cluster started ({self.stage.lower()}). "
                "The usual cause is too little memory: try fewer workers or a smaller model."
            ) from None

    async def _run(self) -> ClusterSummary:
        launcher, roster = self._launcher, self.roster
        workers = [launcher.spawn(entry) for entry in roster.workers]
        frontends = [launcher.spawn(entry) for entry in roster.frontends]
        creating = (launcher.create_worker(*pair, roster) for pair in zip(workers, roster.workers, strict=True))
        placements, families = await gather(
            gather(*creating), gather(*map(self._open_frontend, frontends, roster.frontends))
        )
        await self._publish(frontends)
        limits, transport = await self._start_workers(workers, placements)
        device = placements[0].device.partition(":")[0]
        roster.limits = limits
        if launcher.plan.config.engine != "sim":
            roster.settled = {"device": device} | ({"transfer": transport} if transport else {})
        await self._publish(frontends)
        return ClusterSummary(
            device=device,
            dtype=placements[0].dtype,
            transport=transport,
            kv_blocks=min(entry.num_blocks for entry in roster.workers),
            max_model_len=limits.max_model_len,
            family=families[0],
        )

    async def _open_frontend(self, actor: Any, entry: FrontendEntry) -> dict[str, str | None]:
        entry.node, entry.pid = await actor.locate.remote()
        entry.address, family = await actor.start.remote(self._launcher.plan, self.roster.membership)
        entry.state = "ready"
        return dict(family)

    async def _start_workers(self, workers: list[Any], placements: list[Placement]) -> tuple[Limits, str | None]:
        on_device = Counter((p.node, p.device) for p in placements)
        sharing = [(worker, on_device[p.node, p.device]) for worker, p in zip(workers, placements, strict=True)]
        await gather(*(worker.check_room.remote(sharers) for worker, sharers in sharing))

        self.stage = f"Loading the weights on {len(workers)} worker(s)"
        # CPU workers take turns, each with every core, since loading times two weight layouts to pick the faster.
        for group in [[worker] for worker in workers] if placements[0].device == "cpu" else [workers]:
            await gather(*(worker.load.remote() for worker in group))
        self.stage = "Preparing the KV pools"
        pools = await gather(*(worker.plan_pool.remote(sharers) for worker, sharers in sharing))
        started = await gather(*(worker.start.remote(size) for worker, (size, _) in zip(workers, pools, strict=True)))
        transports = {transport for _, transport in started}
        if len(transports) > 1:
            raise StartupError("NIXL works on some workers and not on others. Use --transfer tcp.")
        for entry, (size, _), (address, _) in zip(self.roster.workers, pools, started, strict=True):
            entry.num_blocks, entry.address, entry.state = size, address, "ready"
        return Limits(min(limits.max_model_len for _, limits in pools), pools[0][1].vocab_size), transports.pop()

    async def _publish(self, frontends: list[Any]) -> None:
        await gather(*(frontend.set_membership.remote(self.roster.membership) for frontend in frontends))
