"""Turns a request for other settings into a version and a change in the roster. `rollout.py` carries that out."""

from dataclasses import dataclass

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.deploy.launcher import Launcher
from kvrelay.deploy.placement import choose_gpu_share
from kvrelay.deploy.plan import ClusterPlan
from kvrelay.deploy.pools import Pools
from kvrelay.deploy.resizing import Sizes
from kvrelay.deploy.roster import Board, Change


@dataclass(frozen=True, slots=True)
class Settings:
    """What a cluster has, or is on its way to."""

    version: int
    plan: ClusterPlan
    sizes: Sizes
    declared: str
    unfit: str | None


@dataclass(frozen=True, slots=True)
class ChangeRequest:
    plan: ClusterPlan
    base: int | None  # The version that it was made from, unless it has all of its settings from elsewhere.
    sizes: Sizes | None  # None keeps the pools' sizes.
    allow_downtime: bool
    rereads_weights: bool = False  # A folder's may have changed.
    declared: str | None = None  # See `Roster.declared`.


@dataclass(frozen=True, slots=True)
class Begun:
    version: int
    restarts: int  # The workers that it replaces.
    config: ServeConfig
    sizes: Sizes


def declared_sizes(config: ServeConfig, running: ServeConfig) -> Sizes | None:
    """A planner keeps the sizes that it has come to, unless those that it started from are changed."""
    sizes = Sizes(config.prefill, config.decode)
    return None if config.planner and running.planner and sizes == (running.prefill, running.decode) else sizes


class Changes:
    def __init__(self, board: Board, launcher: Launcher, pools: Pools) -> None:
        self._board = board
        self._roster = board.roster
        self._launcher = launcher
        self._pools = pools

    @property
    def settings(self) -> Settings:
        roster = self._roster
        sizes = Sizes(*roster.change.sizes) if roster.change else self._pools.sizes
        return Settings(roster.target, roster.versions[roster.target].plan, sizes, roster.declared, roster.unfit)

    async def begin(self, request: ChangeRequest) -> Begun:
        """It takes the place of any change that is under way, and keeps the workers of that one that fit."""
        roster, plan = self._roster, request.plan
        if roster.closing:
            raise StartupError("The cluster is shutting down.")
        worker_set = await self._find_workers(plan, request.rereads_weights)
        if request.base not in (None, roster.target):
            raise StartupError("Another command has changed the settings meanwhile. Run this one again.")
        sizes = request.sizes or self.settings.sizes
        if not roster.change and (lack := self._pools.lack_of_memory(sizes)):
            raise StartupError(lack)
        same = (key for key, it in roster.versions.items() if it.worker_set == worker_set and it.plan == plan)
        if (target := next(same, None)) is None:
            target = roster.add_version(plan, worker_set, choose_gpu_share(plan.config))
        if worker_set is None and not request.rereads_weights and plan.model_identity == roster.plan.model_identity:
            roster.sets[target].weights = dict(roster.sets[roster.current_set].weights)
        if request.declared is not None:
            roster.declared = ""  # Until it holds, even the settings that were declared before it are a change.
        declared = request.declared or (roster.change.declared if roster.change else None)
        return self._head_for(target, sizes, request.allow_downtime, declared)

    async def undo(self, allow_downtime: bool) -> Begun:
        """Goes back from a change that is under way, or else from the last one."""
        roster = self._roster
        if roster.change and len(roster.versions) > 1:
            return self._head_for(roster.current, Sizes(*roster.change.sizes_before), allow_downtime, None)
        if roster.previous is None:
            raise StartupError("There is nothing to undo: the cluster has the settings that it started with.")
        version, sizes = roster.previous
        return await self.begin(ChangeRequest(version.plan, roster.target, Sizes(*sizes), allow_downtime))

    async def wait_for(self, version: int) -> Settings:
        """Raises unless that version comes to hold."""
        roster = self._roster

        def has_ended() -> bool:
            is_overtaken = roster.target != version and not roster.failure
            return roster.change is None or roster.change.has_stopped or roster.closing or is_overtaken

        await self._board.until(has_ended)
        if roster.closing:
            raise StartupError("The cluster is shutting down.")
        if roster.failure:
            raise StartupError(roster.failure)
        if roster.current != version or roster.change:
            raise StartupError("Another command has changed the settings since.")
        return self.settings

    async def _find_workers(self, plan: ClusterPlan, rereads_weights: bool) -> int | None:
        """The newest set that can serve it."""
        roster = self._roster
        fitting = [number for number in reversed(roster.sets) if roster.plan_of(number).identity == plan.identity]
        if not fitting or (rereads_weights and not await self._launcher.has_current_weights(fitting[0])):
            return None
        return fitting[0] if fitting[0] in roster.sets else None

    def _head_for(self, target: int, sizes: Sizes, allow_downtime: bool, declared: str | None) -> Begun:
        roster = self._roster
        before: tuple[int, int] = self._pools.sizes
        devices = sum(it.devices for it in roster.workers if it.is_staying)
        if (last := roster.change) and (last.target != roster.current or len(roster.sets) > 1):
            before, devices = last.sizes_before, last.devices
        roster.change, roster.failure = Change(target, sizes, before, devices, allow_downtime, declared), None
        roster.drop_unused_versions()
        self._board.publish()
        version = roster.versions[target]
        restarts = sum(it.is_staying and it.worker_set != version.worker_set for it in roster.workers)
        return Begun(target, restarts, version.plan.config, sizes)
