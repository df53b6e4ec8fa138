"""Makes, finds and kills the members' actors.

They are detached, so that they outlive the controller, and named, so that its successor finds them.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import RayActorError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kvrelay.core.errors import StartupError
from kvrelay.deploy.actors import FrontendActor, WorkerActor
from kvrelay.deploy.node import KEEP_GPUS_VISIBLE, Placement
from kvrelay.deploy.placement import Places, release_all
from kvrelay.deploy.plan import ClusterPlan
from kvrelay.deploy.roster import Entry, FrontendEntry, Roster, WorkerEntry

CONTROLLER = "controller"

_ACTOR_THREADS = 16  # For calls that wait, of which a dead controller may have left some behind.


class Launcher:
    def __init__(self, plan: ClusterPlan, roster: Roster) -> None:
        self.plan = plan
        self.places = Places(plan.config, roster.gpu_share)
        self._roster = roster

    def spawn(self, entry: Entry) -> Any:
        """A worker must have its place."""
        if isinstance(entry, FrontendEntry):
            labels = self.plan.config.frontend_labels or this_node()
            return self._spawn(FrontendActor, entry, 0, num_cpus=0, label_selector=labels)
        return self._spawn_rank(WorkerActor, entry, 0)

    def find(self, entry: Entry, rank: int = 0) -> Any:
        """None if it is dead."""
        return find_actor(self.plan.config.name, _name(entry, rank))

    def kill(self, entry: Entry) -> None:
        """If a process does not answer, the Ray of its machine sends it SIGKILL."""
        for rank in range(entry.devices if isinstance(entry, WorkerEntry) else 1):
            if actor := self.find(entry, rank):
                ray.kill(actor)

    async def create_worker(self, actor: Any, entry: WorkerEntry) -> list[Placement]:
        """Returns where its ranks are."""
        plan = replace(self.plan, config=self.plan.config.model_copy(update=self._roster.settled))
        first: Placement = await actor.create.remote(plan)
        entry.node, entry.pid, entry.device = first.node, first.pid, first.device
        return [first]

    def _spawn_rank(self, kind: type, entry: WorkerEntry, rank: int) -> Any:
        gpus = self.places.needs(entry.role).resources.get("GPU", 0)
        strategy = PlacementGroupSchedulingStrategy(self.places.groups[entry.id], rank)
        extra = {"runtime_env": {"env_vars": KEEP_GPUS_VISIBLE}} if gpus and not self.plan.is_private else {}
        return self._spawn(kind, entry, rank, num_cpus=0, num_gpus=gpus, scheduling_strategy=strategy, **extra)

    def _spawn(self, kind: type, entry: Entry, rank: int, **options: Any) -> Any:
        config = self.plan.config
        options |= {"name": _name(entry, rank), "namespace": namespace(config.name), "lifetime": "detached"}
        try:
            actor = ray.remote(**options | {"max_concurrency": _ACTOR_THREADS})(kind)
            return actor.remote(f"{entry.id}.{rank}" if rank else entry.id, config.log_format)
        except ValueError as error:
            raise StartupError(f"Ray cannot start {entry.id}: {error}") from None


def namespace(cluster: str) -> str:
    return f"kvrelay/{cluster}"


def this_node() -> dict[str, str]:
    """As a label selector."""
    return {"ray.io/node-id": ray.get_runtime_context().get_node_id()}


def find_actor(cluster: str, name: str) -> Any:
    with suppress(ValueError):
        return ray.get_actor(name, namespace(cluster))
    return None


def remove_members(cluster: str) -> None:
    """Leaves nothing of it in Ray but its controller. It needs no roster, so it also clears up after a failed start."""
    Roster.delete(cluster)
    named: Any = ray.util.list_named_actors(all_namespaces=True)
    for name in (it["name"] for it in named if it["namespace"] == namespace(cluster)):
        if name != CONTROLLER and (actor := find_actor(cluster, name)):
            ray.kill(actor)
    release_all(cluster)


def describe(error: BaseException) -> str:
    """One line, in place of the traceback that Ray wraps an actor's error in."""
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
