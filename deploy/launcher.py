"""Makes, finds and kills the members' actors.

They are detached, so that they outlive the controller, and named, so that its successor finds them.
"""

import math
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.exceptions import RayActorError, RayTaskError

from kvrelay.core.errors import StartupError
from kvrelay.deploy.actors import FrontendActor, Placement, WorkerActor
from kvrelay.deploy.plan import ClusterPlan
from kvrelay.deploy.roster import Entry, Roster, WorkerEntry

_ACTOR_THREADS = 16  # For calls that wait, of which a dead controller may have left some behind.


class Launcher:
    def __init__(self, plan: ClusterPlan, scratch: Path) -> None:
        self.plan = plan
        self._scratch = scratch

    def spawn(self, entry: Entry) -> Any:
        kind, gpus = (WorkerActor, self._gpu_share()) if isinstance(entry, WorkerEntry) else (FrontendActor, 0)
        actor: Any = ray.remote(num_cpus=0, num_gpus=gpus)(kind)
        return actor.options(name=_name(entry), lifetime="detached", max_concurrency=_ACTOR_THREADS).remote(entry.id)

    def find(self, entry: Entry) -> Any:
        """None if it is dead."""
        with suppress(ValueError):
            return ray.get_actor(_name(entry))
        return None

    def kill(self, entry: Entry) -> None:
        """If the process does not answer, the Ray of its machine sends it SIGKILL."""
        if actor := self.find(entry):
            ray.kill(actor)

    async def create_worker(self, actor: Any, entry: WorkerEntry, roster: Roster) -> Placement:
        plan = replace(self.plan, config=self.plan.config.model_copy(update=roster.settled))
        index = roster.workers.index(entry)
        placement: Placement = await actor.create.remote(plan, index, self._scratch, _count_cores())
        entry.node, entry.pid, entry.device = placement.node, placement.pid, placement.device
        return placement

    def _gpu_share(self) -> float:
        """A GPU each if there are enough. Otherwise workers share them as evenly as they can."""
        config = self.plan.config
        gpus = 0 if config.device == "cpu" or config.engine == "sim" else ray.cluster_resources().get("GPU", 0)
        return math.floor(1e4 / math.ceil(len(self.plan.roles) / gpus)) / 1e4 if gpus else 0


def describe(error: BaseException) -> str:
    """One line, in place of the traceback that Ray wraps an actor's error in."""
    if isinstance(error, RayActorError):
        return "its process died"
    if not isinstance(error, RayTaskError):
        return str(error) or type(error).__name__
    if isinstance(error.cause, StartupError):
        return str(error.cause)
    cause = " ".join(str(error.cause).split())[-600:]
    place = next((line.strip() for line in reversed(error.traceback_str.splitlines()) if 'File "' in line), "")
    return f"{type(error.cause).__name__}: {cause} ({place})"


def _name(entry: Entry) -> str:
    return f"{entry.id}.{entry.restarts}"


def _count_cores() -> int:
    """Physical cores, within the container's quota (which Ray reads) and this process's affinity."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
    return int(max(1, min(psutil.cpu_count(logical=False) or 1, ray.cluster_resources().get("CPU", 1), allowed)))
