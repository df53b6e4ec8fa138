"""The actor that places workers and frontends, watches them, and publishes who is alive.

It is on no request's path.
"""

import asyncio
import logging
import math
import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.exceptions import RayActorError, RayError, RayTaskError

from kvrelay.core.errors import StartupError
from kvrelay.core.wire import Limits, Member, Membership
from kvrelay.deploy.actors import FrontendActor, Placement, WorkerActor
from kvrelay.deploy.plan import ClusterPlan, ClusterSummary

logger = logging.getLogger(__name__)


class Controller:
    def __init__(self, plan: ClusterPlan, scratch: Path) -> None:
        self._plan = plan
        self._scratch = scratch
        self._stage = "Starting the workers"
        self._membership = Membership([Member(f"w{index}", role) for index, role in enumerate(plan.roles)], [])
        self._workers: list[Any] = []
        self._frontends: dict[str, Any] = {}

    async def stage(self) -> str:
        return self._stage

    async def start(self) -> ClusterSummary | StartupError:
        """The user's mistakes are returned and not raised, because Ray would wrap them in a traceback."""
        try:
            return await self._start()
        except StartupError as error:
            return error
        except RayTaskError as error:  # Not foreseen, such as a driver's or a compiler's failure.
            cause = " ".join(str(error.cause).split())[-600:]
            place = next((line.strip() for line in reversed(error.traceback_str.splitlines()) if 'File "' in line), "")
            return StartupError(f"{self._stage} failed: {type(error.cause).__name__}: {cause} ({place})")
        except RayActorError:
            return StartupError(
                f"A process died while the cluster started ({self._stage.lower()}). "
                "The usual cause is too little memory: try fewer workers or a smaller model."
            )

    async def watch(self) -> str:
        """Marks the dead as lost. Returns, with the reason, when the cluster can no longer serve."""
        membership = self._membership
        runs = {_future(w.run.remote()): m.id for w, m in zip(self._workers, membership.workers, strict=True)}
        runs |= {_future(frontend.run.remote()): name for name, frontend in self._frontends.items()}
        await self._publish()
        while self._frontends and any(m.role == "decode" and m.state != "lost" for m in membership.workers):
            ended, _ = await asyncio.wait(runs, return_when=asyncio.FIRST_COMPLETED)
            for run in ended:
                self._lose(runs.pop(run), run.exception())
            await self._publish()
        return "No decode worker is left." if self._frontends else "No frontend is left."

    async def wait_until_connected(self) -> None:
        await _gather(frontend.wait_until_connected.remote() for frontend in self._frontends.values())

    async def drain(self) -> None:
        await asyncio.gather(*(f.drain.remote() for f in self._frontends.values()), return_exceptions=True)

    async def _start(self) -> ClusterSummary:
        plan, membership = self._plan, self._membership
        worker_class = ray.remote(num_cpus=0, num_gpus=self._gpu_share())(WorkerActor)
        workers = self._workers = [worker_class.remote() for _ in plan.roles]
        frontends: list[Any] = [ray.remote(num_cpus=0)(FrontendActor).remote() for _ in range(plan.config.frontends)]
        created = [worker.create.remote(plan, i, self._scratch, _count_cores()) for i, worker in enumerate(workers)]
        opened = await _gather(frontend.start.remote(plan, i) for i, frontend in enumerate(frontends))
        membership.frontends = [member for member, _ in opened]
        self._frontends = {member.id: actor for member, actor in zip(membership.frontends, frontends, strict=True)}
        await self._publish()

        placements: list[Placement] = await _gather(created)
        for member, placement in zip(membership.workers, placements, strict=True):
            member.node, member.pid, member.device = placement.node, placement.pid, placement.device
        on_device = Counter((p.node, p.device) for p in placements)
        sharers = [on_device[p.node, p.device] for p in placements]
        await _gather(worker.check_room.remote(count) for worker, count in zip(workers, sharers, strict=True))

        self._stage = f"Loading the weights on {len(workers)} worker(s)"
        # CPU workers take turns, each with every core, since loading times two weight layouts to pick the faster.
        for group in [[worker] for worker in workers] if placements[0].device == "cpu" else [workers]:
            await _gather(worker.load.remote() for worker in group)
        self._stage = "Preparing the KV pools"
        pools = await _gather(worker.plan_pool.remote(count) for worker, count in zip(workers, sharers, strict=True))
        started = await _gather(worker.start.remote(size) for worker, (size, _) in zip(workers, pools, strict=True))
        transports = {transport for _, transport in started}
        if len(transports) > 1:
            raise StartupError("NIXL works on some workers and not on others. Use --transfer tcp.")

        for member, (address, _) in zip(membership.workers, started, strict=True):
            member.address, member.state = address, "ready"
        membership.limits = Limits(min(limits.max_model_len for _, limits in pools), pools[0][1].vocab_size)
        await self._publish()
        return ClusterSummary(
            device=placements[0].device.partition(":")[0],
            dtype=placements[0].dtype,
            transport=transports.pop(),
            kv_blocks=min(size for size, _ in pools),
            max_model_len=membership.limits.max_model_len,
            family=opened[0][1],
        )

    def _gpu_share(self) -> float:
        """A GPU each if there are enough. Otherwise workers share them as evenly as they can."""
        config = self._plan.config
        gpus = 0 if config.device == "cpu" or config.engine == "sim" else ray.cluster_resources().get("GPU", 0)
        return math.floor(1e4 / math.ceil(len(self._plan.roles) / gpus)) / 1e4 if gpus else 0

    def _lose(self, name: str, error: BaseException | None) -> None:
        if error is not None:  # A frontend that was drained ends without one.
            logger.error("%s was lost: %s", name, "its process died" if isinstance(error, RayActorError) else error)
        self._frontends.pop(name, None)
        self._membership.frontends = [member for member in self._membership.frontends if member.id != name]
        for member, actor in zip(self._membership.workers, self._workers, strict=True):
            if member.id == name:
                member.state = "lost"
                ray.kill(actor)  # Its death is what ends the reads that peers still have open on it.

    async def _publish(self) -> None:
        calls = [frontend.set_membership.remote(self._membership) for frontend in self._frontends.values()]
        await asyncio.gather(*calls, return_exceptions=True)  # `watch` deals with a frontend that has died.


def _future(call: Any) -> asyncio.Future[Any]:
    return asyncio.wrap_future(call.future())


async def _gather(calls: Iterable[Any]) -> list[Any]:
    try:
        return await asyncio.gather(*calls)
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, StartupError):
            raise StartupError(str(error.cause)) from None
        raise


def _count_cores() -> int:
    """Physical cores, within the container's quota (which Ray reads) and this process's affinity."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    return int(max(1, min(psutil.cpu_count(logical=False) or 1, ray.cluster_resources().get("CPU", 1), allowed)))
