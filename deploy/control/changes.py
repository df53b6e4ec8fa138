"""Turns a request for other settings into a version and a change in the roster. `rollout.py` carries that out."""

import logging
from dataclasses import dataclass, replace
from typing import Literal, Self

import msgspec

from kvrelay.core.config import KEY_FIELDS, ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.deploy.autoscaling.resizing import Sizes
from kvrelay.deploy.control.pools import Pools
from kvrelay.deploy.control.rollout import Rollout
from kvrelay.deploy.launch.launch_config import LaunchConfig
from kvrelay.deploy.launch.pinned_adapters import removal_warnings
from kvrelay.deploy.runtime.launcher import Launcher
from kvrelay.deploy.runtime.pinned_weights import digests_of
from kvrelay.deploy.runtime.placement import choose_gpu_share
from kvrelay.deploy.runtime.roster import Board, Change

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Settings:
    """What a cluster has, or is on its way to."""

    version: int
    launches: list[LaunchConfig]  # That version's, and the current version's.
    sizes: Sizes
    declared: str
    unfit: str | None
    is_changing: bool

    @property
    def config(self) -> ServeConfig:
        return self.launches[0].config


@dataclass(frozen=True, slots=True)
class ChangeRequest:
    launch: LaunchConfig
    base: int | None  # The version that it was made from, unless it has all of its settings from elsewhere.
    sizes: Sizes | None  # None keeps the pools' sizes.
    allow_downtime: bool
    rereads_weights: bool = False  # A folder's may have changed.
    rereads_draft: bool = False  # Likewise, for the draft model.
    declared: str | None = None  # See `Roster.declared`.

    @classmethod
    def declaring(cls, launch: LaunchConfig, sizes: Sizes | None, declared: str, *, allow_downtime: bool) -> Self:
        """For all of the settings at once, as a command line or a Serve config gives them."""
        return cls(launch, None, sizes, allow_downtime, rereads_weights=True, rereads_draft=True, declared=declared)


@dataclass(frozen=True, slots=True)
class Begun:
    number: int  # The change's.
    restarts: int  # The workers that it replaces.
    launch: LaunchConfig
    sizes: Sizes

    @property
    def config(self) -> ServeConfig:
        return self.launch.config


def declared_sizes(config: ServeConfig, running: ServeConfig) -> Sizes | None:
    """A planner keeps the sizes that it has come to, unless those that it started from are changed."""
    sizes = Sizes(config.prefill, config.decode)
    return None if config.planner and running.planner and sizes == (running.prefill, running.decode) else sizes


class Changes:
    def __init__(self, board: Board, launcher: Launcher, pools: Pools, rollout: Rollout) -> None:
        self._board = board
        self._roster = board.roster
        self._launcher = launcher
        self._pools = pools
        self._rollout = rollout

    @property
    def settings(self) -> Settings:
        roster = self._roster
        prefill, decode = roster.change.sizes if roster.change else self._pools.sizes
        sizes = Sizes(prefill, max(1, decode))
        return Settings(roster.target, roster.launches, sizes, roster.declared, roster.unfit, roster.change is not None)

    async def begin(self, request: ChangeRequest) -> Begun:
        """It takes the place of any change that is under way, and keeps the workers of that one that fit."""
        roster, launch = self._roster, request.launch
        worker_set = next(iter(self._fitting_sets(launch)), None)
        if worker_set is not None and (request.rereads_weights or request.rereads_draft):
            is_current = await self._launcher.has_current_weights(worker_set)
            worker_set = worker_set if is_current and worker_set in roster.sets else None
        if request.base not in (None, roster.target):
            raise StartupError("Another command has changed the settings meanwhile. Run this one again.")
        sizes = self._checked(request.sizes or self.settings.sizes)
        inherited = digests_of(
            roster.sets[roster.current_set].weights,
            model=not request.rereads_weights and launch.model_identity == roster.launch.model_identity,
            draft=not request.rereads_draft and launch.draft_identity == roster.launch.draft_identity,
        )
        target = self._version_for(launch, worker_set, inherited)
        if request.declared is not None:
            roster.declared = ""  # Until it holds, even the settings that were declared before it are a change.
        declared = request.declared or (roster.change.declared if roster.change else None)
        return self._head_for("apply", target, sizes, request.allow_downtime, declared)

    async def change_keys(self, base: int, configs: list[ServeConfig]) -> bool:
        """Swaps the API keys during a change, with a config for each of `Settings.launches`. False if it has ended.

        A key that has leaked must not wait for the last old stream, nor come back if the new workers fail.
        """
        roster, change = self._roster, self._roster.change
        if change is None or base != change.target:
            return False
        target, current = map(with_keys, roster.launches, configs)
        is_back, worker_set = change.target == roster.current, roster.versions[change.target].worker_set
        family = roster.versions[roster.current].family
        roster.current = roster.add_version(current, roster.current_set)
        roster.versions[roster.current].family = family
        number = roster.current if is_back else roster.add_version(target, worker_set)
        self._rollout.start(msgspec.structs.replace(change, target=number))
        await self._rollout.until_loaded(roster.current)
        return True

    async def undo(self, allow_downtime: bool) -> Begun:
        """Goes back from a change that is under way, or else from the last one. The keys stay as they are."""
        roster, last = self._roster, self._roster.change
        if last and last.kind != "apply":
            target, sizes = last.target, Sizes(*last.sizes)
        elif last and last.phase != "committed":
            target, sizes = roster.current, Sizes(*last.sizes_before)
        elif (previous := roster.previous) is None:
            raise StartupError("There is nothing to undo: no change has been made, or the last failed or was undone.")
        else:
            launch, sizes = with_keys(previous.version.launch, roster.config), self._checked(Sizes(*previous.sizes))
            fitting = (it for it in self._fitting_sets(launch) if roster.sets[it].weights == previous.weights)
            worker_set = next(fitting, None)
            old, new = (it.config.model_dump(exclude={"prefill", "decode"}) for it in (launch, roster.launch))
            is_same = (old, launch.pinned, sizes) == (new, roster.launch.pinned, self.settings.sizes)
            if worker_set is not None and is_same and launch.adapters == roster.launch.adapters:
                raise StartupError("The last change was only of the keys, which --undo leaves. Apply the old ones.")
            target = self._version_for(launch, worker_set, previous.weights)
        return self._head_for("undo", target, sizes, allow_downtime, None)

    async def wait_for(self, number: int) -> Settings:
        """Raises unless that change succeeds."""
        roster = self._roster
        await self._board.until(
            lambda: roster.closing or roster.changes != number or not roster.change or roster.change.phase == "stopped"
        )
        if roster.closing:
            raise StartupError("The cluster is shutting down.")
        if roster.changes != number:
            raise StartupError("Another command has changed the settings since.")
        if roster.failure:
            raise StartupError(roster.failure)
        return self.settings

    def _checked(self, sizes: Sizes) -> Sizes:
        if self._roster.closing:
            raise StartupError("The cluster is shutting down.")
        if not self._roster.change and (lack := self._pools.lack_of_memory(sizes)):
            raise StartupError(lack)
        return sizes

    def _fitting_sets(self, launch: LaunchConfig) -> list[int]:
        """The newest first."""
        return [it for it in reversed(self._roster.sets) if self._roster.launch_of(it).identity == launch.identity]

    def _version_for(self, launch: LaunchConfig, worker_set: int | None, weights: dict[str, str]) -> int:
        """With no `worker_set` it gets a new one, which must load those `weights` if any are given."""
        roster = self._roster
        for number, version in reversed(roster.versions.items()):
            if version.worker_set == worker_set and version.launch == launch:
                return number
        number = roster.add_version(launch, worker_set, choose_gpu_share(launch.config))
        if worker_set is None:
            roster.sets[number].weights = dict(weights)
        return number

    def _before(self) -> tuple[tuple[int, int], int]:
        """The pools' sizes and devices under the current version."""
        if (last := self._roster.change) and last.phase != "committed":
            return last.sizes_before, last.devices
        return (sizes := self.settings.sizes), self._roster.config.count_devices(*sizes)

    def _head_for(
        self, kind: Literal["apply", "undo"], target: int, sizes: Sizes, allow_downtime: bool, declared: str | None
    ) -> Begun:
        roster, last = self._roster, self._roster.change
        is_repeat = last is not None and (last.kind, last.target, *last.sizes) == (kind, target, *sizes)
        number = roster.changes + (not is_repeat)
        roster.failure = None
        for warning in removal_warnings(roster.config, roster.versions[target].launch.config):
            logger.warning("%s", warning)
        self._rollout.start(Change(number, kind, target, sizes, *self._before(), allow_downtime, declared))
        version = roster.versions[target]
        restarts = sum(it.is_staying and it.worker_set != version.worker_set for it in roster.workers)
        return Begun(number, restarts, version.launch, sizes)


def with_keys(launch: LaunchConfig, config: ServeConfig) -> LaunchConfig:
    keys = {field: getattr(config, field) for field in (*KEY_FIELDS, "no_api_key")}
    return replace(launch, config=launch.config.model_copy(update=keys))
