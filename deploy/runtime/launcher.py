"""Makes, finds and kills the members' actors.

They are detached, so that they outlive the controller, and named, so that its successor finds them.
"""

from asyncio import gather
from contextlib import AbstractAsyncContextManager, nullcontext
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError, GetTimeoutError, RayActorError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kvrelay.core.errors import StartupError
from kvrelay.deploy.runtime.actors import FrontendActor, RankActor, WorkerActor
from kvrelay.deploy.runtime.node import KEEP_GPUS_VISIBLE, Placement, node_id
from kvrelay.deploy.runtime.pinned_weights import KnownDigests, are_still_on_disk, loading_weights
from kvrelay.deploy.runtime.placement import Places, release_all
from kvrelay.deploy.runtime.roster import Entry, FrontendEntry, Roster, WorkerEntry, is_serving
from kvrelay.workers.tensors.shard import Shard

CONTROLLER = "controller"

_ACTOR_THREADS = 16  # For calls that wait, of which a dead controller may have left some behind.


class Launcher:
    def __init__(self, roster: Roster) -> None:
        self._roster = roster
        self._places: dict[int, Places] = {}
        self._digests = KnownDigests()

    def places(self, worker_set: int) -> Places:
        roster = self._roster
        if worker_set not in self._places:
            self._places = {number: places for number, places in self._places.items() if number in roster.sets}
            self._places[worker_set] = Places(roster.launch_of(worker_set).config, roster.sets[worker_set].gpu_share)
        return self._places[worker_set]

    def spawn(self, entry: Entry) -> list[Any]:
        """Returns an actor for each rank. A worker must have its place."""
        if isinstance(entry, FrontendEntry):
            labels = self._roster.config.frontend_labels or this_node()
            return [self._spawn(FrontendActor, entry, 0, num_cpus=0, label_selector=labels)]
        return [self._spawn_rank(RankActor if rank else WorkerActor, entry, rank) for rank in self.ranks_of(entry)]

    def ranks_of(self, entry: Entry) -> range:
        if isinstance(entry, FrontendEntry):
            return range(1)
        return range(entry.devices if self._roster.launch_of(entry.worker_set).config.abilities.has_rank_actors else 1)

    def find(self, entry: Entry, rank: int = 0) -> Any:
        """None if it is dead."""
        return find_actor(self._roster.name, _name(entry, rank))

    def find_ranks(self, entry: Entry) -> list[Any]:
        return [self.find(entry, rank) for rank in self.ranks_of(entry)]

    def kill(self, entry: Entry) -> None:
        """If a process does not answer, the Ray of its machine sends it SIGKILL."""
        for actor in filter(None, self.find_ranks(entry)):
            ray.kill(actor)

    async def locate(self, ranks: list[Any], entry: Entry) -> list[str]:
        """Notes their processes, and returns their nodes."""
        nodes, pids = zip(*await gather(*(actor.locate.remote() for actor in ranks)), strict=True)
        entry.node, entry.pid = nodes[0], pids[0]
        if isinstance(entry, WorkerEntry):
            entry.rank_pids = list(pids[1:])
        return list(nodes)

    async def create_worker(self, ranks: list[Any], entry: WorkerEntry) -> list[Placement]:
        """Returns where its ranks are. From then on, only the driver rank is called."""
        launch = self._roster.launch_of(entry.worker_set)
        worker_set = self._roster.sets[entry.worker_set]
        settled: dict[str, object] = {**worker_set.settled}
        if worker_set.is_open and worker_set.limits and not launch.config.abilities.is_native:
            settled["max_model_len"] = worker_set.limits.max_model_len  # Or it would fit the context to its own pool.
        launch = replace(launch, config=launch.worker_config.model_copy(update=settled))
        nodes = await self.locate(ranks, entry)
        placements: list[Placement] = await gather(
            *(
                actor.create.remote(launch, entry.role, Shard(rank, len(ranks)), nodes.count(nodes[rank]))
                for rank, actor in enumerate(ranks)
            )
        )
        if followers := ranks[1:]:
            address = await ranks[0].group_address.remote()
            await gather(*(actor.follow.remote(address) for actor in followers))
        entry.device = placements[0].device
        if entry.places != (places := [(at.node, at.device) for at in placements]):
            entry.places, entry.num_blocks = places, 0  # Other devices may have other room.
        return placements

    def loading(self, ranks: list[Any], worker_set: int) -> AbstractAsyncContextManager[None]:
        """A context that raises unless the weights that those actors load inside it are that set's."""
        if not self._roster.launch_of(worker_set).reads_weights:
            return nullcontext()
        return loading_weights(ranks, self._roster.sets[worker_set].weights, self._digests)

    async def has_current_weights(self, worker_set: int) -> bool:
        """Whether its running workers have what a new start would load. A hub's commit is in the launch's identity."""
        launch, pinned = self._roster.launch_of(worker_set), self._roster.sets[worker_set].weights
        if not launch.reads_weights or all(it.revision for it in (launch.checkpoint, launch.draft_checkpoint) if it):
            return True
        ranks = [
            (node, actor)
            for entry in filter(is_serving, self._roster.workers_of(worker_set))
            for (node, _), actor in zip(entry.places, self.find_ranks(entry), strict=True)
            if actor
        ]
        return await are_still_on_disk(pinned, ranks, launch.config.worker_timeout_s, self._digests)

    def _spawn_rank(self, kind: type, entry: WorkerEntry, rank: int) -> Any:
        places = self.places(entry.worker_set)
        gpus = places.request_for(entry.role).resources.get("GPU", 0)
        strategy = PlacementGroupSchedulingStrategy(places.groups[entry.id], rank)
        extra = {"runtime_env": {"env_vars": KEEP_GPUS_VISIBLE}} if gpus and not self._roster.launch.is_private else {}
        return self._spawn(kind, entry, rank, num_cpus=0, num_gpus=gpus, scheduling_strategy=strategy, **extra)

    def _spawn(self, kind: type, entry: Entry, rank: int, **options: Any) -> Any:
        roster = self._roster
        config = (roster.launch_of(entry.worker_set) if isinstance(entry, WorkerEntry) else roster.launch).config
        options |= {"name": _name(entry, rank), "namespace": namespace(config.name), "lifetime": "detached"}
        options["max_concurrency"] = _ACTOR_THREADS
        try:
            actor: Any = ray.remote(**options)(kind)
            return actor.remote(rank_name(entry.id, rank), config.log_format)
        except ValueError as error:
            raise StartupError(f"Ray cannot start {entry.id}: {error}") from None


def rank_name(member: str, rank: int) -> str:
    return f"{member}.{rank}" if rank else member


def namespace(cluster: str) -> str:
    return f"kvrelay/{cluster}"


def this_node() -> dict[str, str]:
    """As a label selector."""
    return {"ray.io/node-id": node_id()}


def find_actor(cluster: str, name: str) -> Any:
    """None if there is none. While Ray's head is down it tries again, as KubeRay ends each look-up after 5 s."""
    while True:
        try:
            return ray.get_actor(name, namespace(cluster))
        except GetTimeoutError:
            continue
        except ValueError:
            return None


def remove_members(cluster: str) -> None:
    """Removes all of the cluster but its controller. It needs no roster, so it also works after a failed start."""
    Roster.delete(cluster)
    named: Any = ray.util.list_named_actors(all_namespaces=True)
    for name in (it["name"] for it in named if it["namespace"] == namespace(cluster)):
        if name != CONTROLLER and (actor := find_actor(cluster, name)):
            ray.kill(actor)
    release_all(cluster)


def describe(error: BaseException) -> str:
    """One line, in place of the traceback that Ray wraps an actor's error in."""
    if isinstance(error, ActorUnschedulableError):
        return f"Ray could not start its process: {' '.join(error.error_message.split())[:600]}"
    if isinstance(error, RayActorError):
        return "its process died"
    if not isinstance(error, RayTaskError):
        return " ".join(str(error).split()) or type(error).__name__
    if isinstance(error.cause, StartupError):
        return str(error.cause)
    cause = " ".join(str(error.cause).split())[-600:]
    place = next((line.strip() for line in reversed(str(error).splitlines()) if 'File "' in line), "")
    return f"{type(error.cause).__name__}: {cause} ({place})"


def _name(entry: Entry, rank: int) -> str:
    return f"{entry.id}.{entry.restarts}.{rank}"
