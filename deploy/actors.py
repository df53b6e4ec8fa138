"""The worker's and the frontend's actors: thin shells, through which no token and no request passes.

Each imports its part when it starts, so that only a worker of the torch engine loads torch.
"""

import asyncio
import gc
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import ray

from kvrelay.core.wire import FrontendMember, Limits, Membership
from kvrelay.deploy.plan import ClusterPlan

if TYPE_CHECKING:
    from kvrelay.workers.stages import Stages


@dataclass(frozen=True, slots=True)
class Placement:
    node: str
    pid: int
    device: str  # "cpu", "sim", or "cuda:N" as the machine numbers it.
    dtype: str


class WorkerActor:
    """Its methods are a worker's `Stages`."""

    def create(self, plan: ClusterPlan, index: int, scratch: Path, num_cores: int) -> Placement:
        _log_as(f"w{index}")
        gc.disable()  # Imports make a million objects that all stay, and collecting among them is wasted.
        self._worker = _create_worker(plan, index, scratch, num_cores)
        self._secret = plan.secret
        self._node = ray.util.get_node_ip_address()
        _settle()
        device = self._worker.device_name
        if device == "cuda":
            device = f"cuda:{next(iter(ray.get_gpu_ids()), 0)}"
        return Placement(self._node, os.getpid(), device, self._worker.dtype_name)

    def check_room(self, sharers: int) -> None:
        self._worker.check_room(sharers)

    def load(self) -> None:
        self._worker.load()

    def plan_pool(self, sharers: int) -> tuple[int, Limits]:
        return self._worker.plan_pool(sharers)

    def start(self, num_blocks: int) -> tuple[str, str | None]:
        """Returns its address and its transport's name."""
        worker = self._worker
        worker.start(num_blocks, self._node, self._secret)
        _settle()
        return worker.loop.address, worker.transport.name if worker.transport else None

    def run(self) -> None:
        """Ends only if the worker fails."""
        self._worker.loop.run()


class FrontendActor:
    async def start(self, plan: ClusterPlan, index: int) -> tuple[FrontendMember, dict[str, str | None]]:
        """Also returns what was chosen for the model."""
        _log_as(f"f{index}")
        from kvrelay.frontend.server import FrontendServer

        self._server = FrontendServer(plan.config, plan.checkpoint, plan.tokenizer_folder, plan.secret)
        _settle()
        member = FrontendMember(f"f{index}", ray.util.get_node_ip_address(), os.getpid())
        return member, self._server.family

    async def set_membership(self, membership: Membership) -> None:
        self._server.set_membership(membership)

    async def wait_until_connected(self) -> None:
        await self._server.wait_until_connected()

    async def run(self) -> None:
        await asyncio.shield(self._server.serving)

    async def drain(self) -> None:
        await self._server.drain()


def _create_worker(plan: ClusterPlan, index: int, scratch: Path, num_cores: int) -> "Stages":
    if plan.config.engine == "sim":
        from kvrelay.workers.sim.worker import SimWorker

        return SimWorker(plan.config, plan.checkpoint, plan.tokenizer_folder)
    from kvrelay.workers.cores import CoreShare
    from kvrelay.workers.worker import Worker

    cores = CoreShare(scratch / "cores", index, len(plan.roles), num_cores)
    return Worker(plan.config, plan.checkpoint, cores, plan.tokenizer_folder)


def _log_as(name: str) -> None:
    logging.basicConfig(format=f"%(levelname)s {name}: %(message)s")


def _settle() -> None:
    """Hides start-up's objects from the collector, whose full passes would otherwise pause every stream."""
    gc.freeze()
    gc.enable()
