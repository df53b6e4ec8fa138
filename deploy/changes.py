"""Turns a request for other settings into a version and a change in the roster. `rollout.py` carries that out."""

from dataclasses import dataclass, replace

from kvrelay.core.config import KEY_FIELDS, ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.deploy.launcher import Launcher
from kvrelay.deploy.placement import choose_gpu_share
from kvrelay.deploy.plan import ClusterPlan
from kvrelay.deploy.pools import Pools
from kvrelay.deploy.resizing import Sizes
from kvrelay.deploy.rollout import Rollout
from kvrelay.deploy.roster import Board, Change

_KEYS_AND_SIZES = {*KEY_FIELDS, "no_api_key", "prefill", "decode"}


@dataclass(frozen=True, slots=True)
class Settings:
    """What a cluster has, or is on its way to."""

    version: int
    plans: list[ClusterPlan]  # That version's, and then the one that holds until it is there.
    sizes: Sizes
    declared: str
    unfit: str | None

    @property
    def config(self) -> ServeConfig:
        return self.plans[0].config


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
    has_new_keys: bool = False  # They count already.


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
        return Settings(roster.target, roster.plans, Sizes(prefill, max(1, decode)), roster.declared, roster.unfit)

    async def begin(self, request: ChangeRequest) -> Begun:
        """It takes the place of any change that is under way, and keeps the workers of that one that fit."""
        roster, plan = self._roster, request.plan
        worker_set = next(iter(self._fitting_sets(plan)), None)
        if worker_set is not None and request.rereads_weights:
            is_current = await self._launcher.has_current_weights(worker_set)
            worker_set = worker_set if is_current and worker_set in roster.sets else None
        if request.base not in (None, roster.target):
            raise StartupError("Another command has changed the settings meanwhile. Run this one again.")
        sizes = self._checked(request.sizes or self.settings.sizes)
        # A key that has leaked must not wait for the last old stream, nor come back if the workers fail.
        if has_new_keys := len(roster.sets) > 1 and _has_only_other_keys(plan, roster.plans[0]):
            roster.current = roster.add_version(_with_keys(roster.plan, plan.config), roster.current_set)
        inherits = not request.rereads_weights and plan.model_identity == roster.plan.model_identity
        target = self._version_for(plan, worker_set, roster.sets[roster.current_set].weights if inherits else {})
        if request.declared is not None:
            roster.declared = ""  # Until it holds, even the settings that were declared before it are a change.
        declared = request.declared or (roster.change.declared if roster.change else None)
        change = Change("apply", target, sizes, *self._before(), request.allow_downtime, declared)
        return replace(self._head_for(change), has_new_keys=has_new_keys)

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
            plan, sizes = _with_keys(previous.version.plan, roster.config), self._checked(Sizes(*previous.sizes))
            fitting = (it for it in self._fitting_sets(plan) if roster.sets[it].weights == previous.weights)
            worker_set = next(fitting, None)
            is_same = worker_set is not None and _has_only_other_keys(previous.version.plan, roster.plan)
            if is_same and sizes == self.settings.sizes:
                raise StartupError("The last change was only of the keys, which --undo leaves. Apply the old ones.")
            target = self._version_for(plan, worker_set, previous.weights)
        return self._head_for(Change("undo", target, sizes, *self._before(), allow_downtime))

    async def wait_for(self, version: int) -> Settings:
        """Raises unless that version comes to hold."""
        roster = self._roster

        def has_ended() -> bool:
            if roster.closing or (change := roster.change) is None or change.phase == "stopped":
                return True
            return change.target != version and change.kind != "rollback"

        await self._board.until(has_ended)
        if roster.closing:
            raise StartupError("The cluster is shutting down.")
        if roster.failure:
            raise StartupError(roster.failure)
        if roster.current != version or roster.change:
            raise StartupError("Another command has changed the settings since.")
        return self.settings

    def _checked(self, sizes: Sizes) -> Sizes:
        if self._roster.closing:
            raise StartupError("The cluster is shutting down.")
        if not self._roster.change and (lack := self._pools.lack_of_memory(sizes)):
            raise StartupError(lack)
        return sizes

    def _fitting_sets(self, plan: ClusterPlan) -> list[int]:
        """The newest first."""
        return [it for it in reversed(self._roster.sets) if self._roster.plan_of(it).identity == plan.identity]

    def _version_for(self, plan: ClusterPlan, worker_set: int | None, weights: dict[str, str]) -> int:
        """With no `worker_set` it gets a new one, which must load those `weights` if any are given."""
        roster = self._roster
        for number, version in reversed(roster.versions.items()):
            if version.worker_set == worker_set and version.plan == plan:
                return number
        number = roster.add_version(plan, worker_set, choose_gpu_share(plan.config))
        if worker_set is None:
            roster.sets[number].weights = dict(weights)
        return number

    def _before(self) -> tuple[tuple[int, int], int]:
        """The pools' sizes and devices under the version that holds."""
        if (last := self._roster.change) and last.phase != "committed":
            return last.sizes_before, last.devices
        return (sizes := self.settings.sizes), self._roster.config.count_devices(*sizes)

    def _head_for(self, change: Change) -> Begun:
        self._rollout.start(change)
        version = self._roster.versions[change.target]
        restarts = sum(it.is_staying and it.worker_set != version.worker_set for it in self._roster.workers)
        return Begun(change.target, restarts, version.plan.config, Sizes(*change.sizes))


def _with_keys(plan: ClusterPlan, config: ServeConfig) -> ClusterPlan:
    keys = {field: getattr(config, field) for field in (*KEY_FIELDS, "no_api_key")}
    return replace(plan, config=plan.config.model_copy(update=keys))


def _has_only_other_keys(plan: ClusterPlan, other: ClusterPlan) -> bool:
    """Not another key file, which a frontend might be unable to read."""
    new, old = plan.config, other.config
    return (
        (new.api_key, new.no_api_key) != (old.api_key, old.no_api_key)
        and new.api_key_file in (None, old.api_key_file)
        and new.model_dump(exclude=_KEYS_AND_SIZES) == old.model_dump(exclude=_KEYS_AND_SIZES)
        and plan.pinned == other.pinned
    )
