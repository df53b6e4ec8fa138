"""The worker's and the frontend's actors: thin shells, through which no token and no request passes.

Each imports its part when it starts, so that only a worker of the torch engine loads torch. Ray builds an
actor on the main thread, which can take signals, and runs its methods on others.
"""

import asyncio
import gc
import logging
import os
import signal
import threading
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import ray
import uvloop

from kvrelay.core.logs import log_as
from kvrelay.core.wire import Limits, Membership
from kvrelay.deploy.health import beat
from kvrelay.deploy.plan import ClusterPlan

if TYPE_CHECKING:
    from kvrelay.workers.stages import Stages

logger = logging.getLogger(__name__)

T = TypeVar("T")
Phase = Literal["running", "draining", "drained", "failed"]

# The controller kills an actor that has ended, which Ray takes quietly. If no controller does, it exits by itself.
_LINGER_S = 2.0


@dataclass(frozen=True, slots=True)
class Placement:
    node: str
    pid: int
    device: str  # "cpu", "sim", or "cuda:N" as the machine numbers it.
    dtype: str


class _Shell:
    def __init__(self, name: str) -> None:
        log_as(name)
        self._name = name
        self._phase: Phase = "running"
        self._phase_changed = threading.Condition()
        self._begin_drain: Callable[[], object] | None = None  # Set once it serves.
        signal.signal(signal.SIGTERM, self._terminate)

    def locate(self) -> tuple[str, int]:
        return ray.util.get_node_ip_address(), os.getpid()

    def pulse(self, known: Phase, wait_s: float) -> Phase:
        """Returns after that time, or as soon as the phase is another. Its failure tells of a death at once."""
        with self._phase_changed:
            self._phase_changed.wait_for(lambda: self._phase != known, wait_s)
            return self._phase

    def _terminate(self, *_: object) -> None:
        if self._begin_drain is None:
            os._exit(0)
        if self._phase == "running":
            self._enter("draining")
            self._begin_drain()

    def _serve(self, work: Callable[[], object], begin_drain: Callable[[], object]) -> None:
        def run() -> None:
            try:
                work()
            except BaseException:
                logger.exception("It has failed, and will be restarted.")
                self._enter("failed")
            else:
                if self._phase == "running":  # The whole cluster is stopping.
                    return
                self._enter("drained")
            time.sleep(_LINGER_S)
            os._exit(self._phase == "failed")  # A thread that is stuck in a step would hold up any gentler exit.

        self._begin_drain = begin_drain
        _settle()
        threading.Thread(target=run, name="serve", daemon=True).start()

    def _enter(self, phase: Phase) -> None:
        with self._phase_changed:
            self._phase = phase
            self._phase_changed.notify_all()


class WorkerActor(_Shell):
    """Its methods are a worker's `Stages`."""

    def create(self, plan: ClusterPlan, index: int, scratch: Path, num_cores: int) -> Placement:
        gc.disable()  # Imports make a million objects that all stay, and collecting among them is wasted.
        self._worker = _create_worker(plan, index, scratch, num_cores)
        self._plan = plan
        _settle()
        device = self._worker.device_name
        if device == "cuda":
            device = f"cuda:{next(iter(ray.get_gpu_ids()), 0)}"
        return Placement(*self.locate(), device, self._worker.dtype_name)

    def check_room(self, sharers: int) -> None:
        self._worker.check_room(sharers)

    def load(self) -> None:
        self._worker.load()

    def plan_pool(self, sharers: int) -> tuple[int, Limits]:
        return self._worker.plan_pool(sharers)

    def start(self, num_blocks: int) -> tuple[str, str | None]:
        """Begins to serve. Returns its address and its transport's name."""
        worker = self._worker
        worker.start(num_blocks, ray.util.get_node_ip_address(), self._plan.secret)
        self._serve(worker.loop.run, partial(worker.loop.drain, self._plan.config.drain_timeout_s))
        return worker.loop.address, worker.transport.name if worker.transport else None


class FrontendActor(_Shell):
    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._starting = threading.Lock()
        self._started: tuple[str, dict[str, str | None]] | None = None

    def start(self, plan: ClusterPlan, membership: Membership) -> tuple[str, dict[str, str | None]]:
        """Begins to serve. Returns the address of its heartbeats, and what was chosen for the model.

        A new controller calls it again if the last one died before it had the answer.
        """
        with self._starting:
            self._started = self._started or self._open(plan, membership)
            return self._started

    def _open(self, plan: ClusterPlan, membership: Membership) -> tuple[str, dict[str, str | None]]:
        from kvrelay.frontend.replica import Replica
        from kvrelay.frontend.server import FrontendServer

        async def open_server() -> tuple[FrontendServer, str]:
            node = ray.util.get_node_ip_address()
            replica = Replica(self._name, node, plan.config, plan.checkpoint, plan.tokenizer_folder, plan.secret)
            replica.set_membership(membership)
            server = FrontendServer(replica)
            return server, beat(ray.util.get_node_ip_address(), plan.secret)

        self._loop = uvloop.new_event_loop()
        threading.Thread(target=self._loop.run_forever, name="http", daemon=True).start()
        server, address = self._on_loop(open_server())
        self._server = server
        self._serve(
            lambda: self._on_loop(asyncio.wait_for(server.serving, None)),
            lambda: asyncio.run_coroutine_threadsafe(server.drain(), self._loop),
        )
        return address, server.replica.family

    def set_membership(self, membership: Membership) -> None:
        self._loop.call_soon_threadsafe(self._server.replica.set_membership, membership)

    def wait_until_connected(self) -> None:
        self._on_loop(self._server.wait_until_connected())

    def finish_requests(self) -> None:
        self._on_loop(self._server.replica.finish_requests())

    def drain(self) -> None:
        self._on_loop(self._server.drain())

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


def _create_worker(plan: ClusterPlan, index: int, scratch: Path, num_cores: int) -> "Stages":
    if plan.config.engine == "sim":
        from kvrelay.workers.sim.worker import SimWorker

        return SimWorker(plan.config, plan.checkpoint, plan.tokenizer_folder)
    from kvrelay.workers.cores import CoreShare
    from kvrelay.workers.worker import Worker

    cores = CoreShare(scratch / "cores", index, len(plan.roles), num_cores)
    return Worker(plan.config, plan.checkpoint, cores, plan.tokenizer_folder)


def _settle() -> None:
    """Hides start-up's objects from the collector, whose full passes would otherwise pause every stream."""
    gc.freeze()
    gc.enable()
