"""The Ray actors of workers, their further ranks and frontends. No token or request passes through them.

Each imports its part when it starts, so that only a worker of the torch engine loads torch. Ray builds an
actor on the main thread, which can take signals, and runs its methods on others.
"""

import asyncio
import gc
import logging
import os
import signal
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import uvloop

from kvrelay.core.checkpoints.digests import Stamp
from kvrelay.core.process import background
from kvrelay.core.process.logs import log_as
from kvrelay.core.protocol.membership import Limits, Role
from kvrelay.core.protocol.wire import Adapter, Peer
from kvrelay.deploy.launch.launch_config import LaunchConfig
from kvrelay.deploy.runtime import node
from kvrelay.deploy.runtime.adapter_copies import AdapterCopies
from kvrelay.deploy.runtime.diagnostics import diagnose
from kvrelay.deploy.runtime.health import beat
from kvrelay.deploy.runtime.pinned_weights import WeightFiles, stamp_weights
from kvrelay.deploy.runtime.updates import FrontendStatus, Loader, Update
from kvrelay.workers.collectives.group_errors import GroupBrokenError
from kvrelay.workers.tensors.shard import Shard

if TYPE_CHECKING:
    from kvrelay.workers.startup.cores import CoreShare
    from kvrelay.workers.startup.interface import FollowerInterface, WorkerInterface, WorkerSetup

logger = logging.getLogger(__name__)

T = TypeVar("T")
_Opened = tuple[str, str, str, dict[str, str | None]]
Phase = Literal["running", "draining", "drained", "failed"]

# The controller kills an actor that has ended, which Ray takes quietly. If no controller does, it exits by itself.
_LINGER_S = 2.0
_PROBE_S = 60.0  # So that a read which never ends does not keep one of the threads.


class _Shell:
    def __init__(self, name: str, log_format: str) -> None:
        log_as(name, log_format)
        self._name = name
        self._phase: Phase = "running"
        self._cause = ""  # Of its failure.
        self._phase_changed = threading.Condition()
        self._begin_drain: Callable[[], object] | None = None  # Set once it serves.
        signal.signal(signal.SIGTERM, lambda *_: self.leave())

    def locate(self) -> tuple[str, int]:
        return node.address(), os.getpid()

    def pulse(self, known: Phase, wait_s: float) -> Phase:
        """Returns when the phase changes, or after that time. If the actor dies, the open call fails at once."""
        with self._phase_changed:
            self._phase_changed.wait_for(lambda: self._phase != known, wait_s)
            return self._phase

    def cause(self) -> str:
        return self._cause

    def leave(self) -> None:
        """Drains and ends, as on SIGTERM."""
        if self._begin_drain is None:
            os._exit(0)
        if self._phase == "running":
            self._enter("draining")
            self._begin_drain()

    def _serve(self, work: Callable[[], object], begin_drain: Callable[[], object]) -> None:
        def run() -> None:
            try:
                work()
            except GroupBrokenError as error:
                logger.error("%s", error)
                self._fail(str(error))
            except BaseException as error:
                logger.exception("It has failed, and will be restarted.")
                self._fail(f"it failed with {type(error).__name__}, and its log says why")
            else:
                if self._phase != "running":  # Otherwise the whole cluster is stopping.
                    self._end("drained")

        self._begin_drain = begin_drain
        freeze_heap()
        background.failure.add_done_callback(lambda failure: self._fail(failure.result()))
        threading.Thread(target=run, name="serve", daemon=True).start()

    def _fail(self, cause: str) -> None:
        self._cause = self._cause or cause
        self._end("failed")

    def _end(self, phase: Phase) -> None:
        self._enter(phase)
        # A thread that is stuck in a step would hold up any gentler exit.
        threading.Timer(_LINGER_S, os._exit, [phase == "failed"]).start()

    def _enter(self, phase: Phase) -> None:
        with self._phase_changed:
            self._phase = phase
            self._phase_changed.notify_all()


class _RankShell(_Shell):
    """What every rank of a worker does with its node's files."""

    _launch: LaunchConfig  # With the node's paths.
    _adapters: AdapterCopies

    def node_id(self) -> str:
        return node.node_id()

    def hash_weights(self, names: list[str]) -> WeightFiles:
        launch = self._renew_copies()
        return WeightFiles.read(launch.checkpoint, launch.model_files.folder, node.address(), names, launch.draft)

    def stamp_weights(self) -> dict[str, Stamp | None]:
        return stamp_weights(self._launch.checkpoint, self._launch.draft_checkpoint)

    def copy_adapters(self, adapters: list[Adapter]) -> list[str]:
        return self._adapters.make(adapters)

    def keep_adapters(self, digests: set[str]) -> None:
        self._adapters.keep_only(digests)

    @contextmanager
    def _settling_in(self, launch: LaunchConfig, role: Role, shard: Shard, ranks_here: int) -> "Iterator[WorkerSetup]":
        with _importing():
            self._adapters = AdapterCopies(node.scratch() / "adapters" / launch.config.name, node.address())
            for problem in self._adapters.make(launch.adapters):  # It can still serve the model, and the others.
                logger.warning("%s", problem)
            self._launch = launch = node.settle_in(launch, with_weights=True, shard=shard)
            from kvrelay.workers.startup.interface import WorkerSetup

            def find_tokenizer() -> Path:
                return self._renew_copies().tokenizer_folder

            with node.naming_originals(launch):
                if launch.is_draft_unchecked and shard.rank == 0:
                    launch.check_draft_tokenizer()
                cores = _claim_devices(launch, ranks_here) if launch.config.abilities.is_native else None
                place = node.address(), node.count_cores(), node.own_gpu(), node.gpu_share()
                setup = launch.config, launch.checkpoint, find_tokenizer, role, shard, *place, cores, node.ram_share()
                yield WorkerSetup(*setup, launch.draft_checkpoint, self._adapters.find)

    def _renew_copies(self) -> LaunchConfig:
        """Copies the files again before a later read, in case a cleaner of temporary files has removed them."""
        return self._launch.copy_files(node.scratch(), node.address(), with_weights=True)


class WorkerActor(_RankShell):
    """A worker's driver rank. It passes the controller's calls on to the `WorkerInterface`, which drives all ranks."""

    def create(self, launch: LaunchConfig, role: Role, shard: Shard, ranks_here: int) -> node.Placement:
        abilities = launch.config.abilities
        with self._settling_in(launch, role, shard, ranks_here) as setup:
            worker_type: type[WorkerInterface] = resolve_name(abilities.worker)
            self._worker = worker = worker_type.create(setup)
        has_followers = abilities.has_rank_actors and shard.size > 1
        self._group_address = worker.open_group(node.address(), launch.secret) if has_followers else ""
        return _placement(worker.device_name, worker.dtype_name)

    def group_address(self) -> str:
        return self._group_address

    def check_room(self, sharers: int) -> None:
        self._worker.check_room(sharers)

    def load(self) -> None:
        with node.naming_originals(self._launch):
            self._worker.load()

    def progress(self) -> str:
        return self._worker.progress

    def size_pool(self, sharers: int, untouched: int = 0) -> tuple[int, Limits]:
        return self._worker.size_pool(sharers, untouched)

    def start(self, num_blocks: int, hash_key: bytes, weights: dict[str, str]) -> tuple[list[str], str | None]:
        """Begins to serve, with its set's key and digests. Returns its addresses and its transport's name."""
        from kvrelay.workers.startup.interface import SetIdentity

        worker, digest = self._worker, f"{self._launch.model_files.digest} {sorted(weights.items())}"
        if draft := self._launch.draft:  # Its weights are among those.
            digest += f" {draft.files.digest}"
        worker.start(num_blocks, node.address(), self._launch.secret, SetIdentity(hash_key, digest))
        self._serve(worker.loop.run, partial(worker.loop.drain, self._launch.config.drain_timeout_s))
        return worker.loop.addresses, worker.transport_name

    def endpoint(self) -> bytes:
        assert self._worker.transport is not None
        return self._worker.transport.endpoint

    def probe(self, peer: Peer, endpoint: bytes, peer_blocks: int) -> float:
        """The bytes a second at which it reads that pool."""
        from kvrelay.workers.loop.worker_loop import WorkerLoop

        assert isinstance(self._worker.loop, WorkerLoop)
        return self._worker.loop.probe(peer, endpoint, peer_blocks).result(_PROBE_S)

    def diagnose(self) -> dict[str, str]:
        return diagnose(self._worker, self._launch.config)


class RankActor(_RankShell):
    """A further rank. After `follow`, the driver rank's orders reach it over the group's own sockets."""

    def create(self, launch: LaunchConfig, role: Role, shard: Shard, ranks_here: int) -> node.Placement:
        with self._settling_in(launch, role, shard, ranks_here) as setup:
            follower_type: type[FollowerInterface] = resolve_name(launch.config.abilities.follower)
            self._follower = follower_type.create(setup)
        self._at = _placement(self._follower.device_name, self._follower.dtype_name)
        return self._at

    def follow(self, address: str) -> None:
        def work() -> None:
            with suppress(Exception):  # It has told the driver rank why, or else that rank is the cause.
                self._follower.run(address, node.address(), self._launch.secret)
            self._enter("drained")  # However the group ended, this process must end too.

        # It has nothing of its own to drain. The controller sees its phase, and drains the worker.
        self._serve(work, lambda: None)

    def diagnose(self) -> dict[str, str]:
        return diagnose(self._follower, self._launch.config) | {"node": self._at.node, "device": self._at.device}


class FrontendActor(_Shell):
    def __init__(self, name: str, log_format: str) -> None:
        super().__init__(name, log_format)
        self._starting = threading.Lock()
        self._started: _Opened | None = None

    def start(self, update: Update) -> _Opened:
        """Begins to serve. Returns its heartbeats' address, its two addresses for peers, and the model's family.

        A new controller calls it again if the last one died before it had the answer.
        """
        with self._starting:
            self._started = self._started or self._open(update)
            return self._started

    def _open(self, update: Update) -> _Opened:
        async def open_server() -> str:
            self._loader = await Loader.open(self._name, update)
            from kvrelay.frontend.server.uvicorn_host import FrontendServer

            self._server = FrontendServer(self._loader.replica)
            return beat(node.address(), update.secret)

        self._loop = uvloop.new_event_loop()
        background.start_thread("http", self._loop.run_forever)
        address, server = self._on_loop(open_server()), self._server
        self._serve(
            lambda: self._on_loop(asyncio.wait_for(server.serving, None)),
            lambda: asyncio.run_coroutine_threadsafe(server.drain(), self._loop),
        )
        replica = server.replica
        return address, replica.peer_address, replica.limits_address, replica.versions.current.family.summary

    def update(self, update: Update) -> FrontendStatus:
        async def take() -> FrontendStatus:
            self._loader.take(update)
            return self._loader.status

        return self._on_loop(take())

    def wait_until_connected(self) -> None:
        self._on_loop(self._server.wait_until_connected())

    def finish_requests(self) -> None:
        self._on_loop(self._server.replica.finish_requests())

    def drain(self) -> None:
        self._on_loop(self._server.drain())

    def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(work, self._loop).result()


@contextmanager
def _importing() -> Iterator[None]:
    gc.disable()  # Imports make a million objects that all stay, and collecting among them is wasted.
    yield
    freeze_heap()


def _claim_devices(launch: LaunchConfig, ranks_here: int) -> "CoreShare":
    """Raises if Ray's GPU cannot be used. With --device auto, the worker would hold it and serve on the CPU."""
    from kvrelay.workers.startup.cores import CoreShare
    from kvrelay.workers.startup.device import require_gpu

    if launch.config.device != "cpu" and (gpu := node.own_gpu()):
        require_gpu(f"Ray has given a worker GPU {gpu} of {node.address()}")
    return CoreShare.claim(node.scratch() / "cores", node.count_cores(), ranks_here)


def _placement(device: str, dtype: str) -> node.Placement:
    device = f"cuda:{node.own_gpu() or 0}" if device == "cuda" else device
    return node.Placement(node.address(), os.getpid(), device, dtype)


def freeze_heap() -> None:
    """Hides start-up's objects from the collector, whose full passes would otherwise pause every stream."""
    gc.freeze()
    gc.enable()
