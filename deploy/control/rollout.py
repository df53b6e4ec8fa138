"""Carries a change of settings out: the frontends load the new version, and workers are replaced one at a time.

Each step follows from the roster alone, so a new controller or a later change picks up wherever it stands. If a step
fails, the same steps lead back to the version that held before.
"""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress

from msgspec.structs import replace

from kvrelay.core.errors import StartupError
from kvrelay.core.protocol.membership import Role
from kvrelay.deploy.autoscaling.resizing import ROLES, Sizes
from kvrelay.deploy.control.adapter_staging import copy_adapters, remove_unused_copies, serving_ranks
from kvrelay.deploy.control.link_speeds import Links
from kvrelay.deploy.control.making_room import make_room
from kvrelay.deploy.control.pools import Pools
from kvrelay.deploy.control.supervisor import Supervisor
from kvrelay.deploy.runtime.health import race
from kvrelay.deploy.runtime.launcher import Launcher
from kvrelay.deploy.runtime.roster import Board, Change, Previous, WorkerEntry, is_serving
from kvrelay.deploy.runtime.updates import FrontendStatus, load_model

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)

_CONNECTING_S = 30.0
_ASKING_S = 0.05
_MOST_RESTARTS = 3
FAILED_CHANGE = "change"  # A warning's subject.
_NOT_RESTORED = "The old settings could not be restored: {} Apply settings that can start."
_DOWNTIME = (
    "No new worker fits beside the last old one, so nothing would serve while it loads. "
    "Make room for one more worker, or allow that with --allow-downtime (in a Serve config, allow-downtime: true)."
)


class Rollout:
    def __init__(self, board: Board, launcher: Launcher, supervisor: Supervisor, pools: Pools, links: Links) -> None:
        self._board = board
        self._roster = board.roster
        self._launcher = launcher
        self._supervisor = supervisor
        self._pools = pools
        self._links = links
        self._task: asyncio.Task[None] | None = None

    def start(self, change: Change) -> None:
        """Replaces any change that is under way, which takes no further step."""
        if self._task and self._task is not asyncio.current_task():
            self._task.cancel()
        self._roster.change, self._roster.changes = change, change.number
        self._roster.drop_unused_versions()
        self._board.publish()

    async def follow(self) -> None:
        roster, board = self._roster, self._board
        while not roster.closing:
            if (change := roster.change) and change.phase != "stopped":
                self._task = task = asyncio.create_task(self._carry_out(change))
                await race(asyncio.wait([task]), board.until(lambda: roster.closing))
                task.cancel()
                await asyncio.wait([task])
                if not task.cancelled():
                    task.result()
            else:
                await board.changed_from(board.serial)

    async def until_loaded(self, number: int) -> list[FrontendStatus]:
        """Raises if a frontend cannot load that version."""

        def has_tried(status: FrontendStatus) -> bool:
            return number in status.loaded or number in status.problems or number not in self._roster.versions

        statuses = await self._ask_frontends(has_tried)
        if problem := next(filter(None, (status.problems.get(number) for status in statuses)), None):
            raise StartupError(problem)
        return statuses

    async def _carry_out(self, change: Change) -> None:
        self._board.warn(FAILED_CHANGE, None)
        try:
            if change.phase == "rolling":
                await self._load_on_frontends(change)
                await self._replace_workers(change)
                await self._check(change)
                self._commit(change)
        except StartupError as error:
            self._fail(change, str(error).rstrip(".") + ".")
        else:
            await self._finish(change)

    def _fail(self, change: Change, cause: str) -> None:
        roster = self._roster
        logger.error("The change of settings has failed: %s", cause)
        if change.target != roster.current:
            back = replace(change, kind="rollback", target=roster.current, sizes=change.sizes_before)
            self.start(replace(back, declared=None, cause=cause, stage=""))
            return
        change.phase, change.stage = "stopped", "The change has stopped, and old and new workers serve."
        roster.failure = f"{change.cause} {_NOT_RESTORED.format(cause)}".lstrip()
        self._board.warn(FAILED_CHANGE, roster.failure)
        self._board.publish()

    def _commit(self, change: Change) -> None:
        roster = self._roster
        if change.kind != "apply":
            roster.previous = None
        elif change.target != roster.current or tuple(change.sizes) != tuple(change.sizes_before):
            weights = roster.sets[roster.current_set].weights
            roster.previous = Previous(roster.versions[roster.current], change.sizes_before, weights)
        roster.current, roster.declared = change.target, change.declared or roster.declared
        worker_set = roster.sets[roster.current_set]
        worker_set.version, worker_set.is_open, change.phase = change.target, True, "committed"
        roster.drop_unused_versions()

    async def _finish(self, change: Change) -> None:
        roster, sizes, is_rollback = self._roster, Sizes(*change.sizes), change.kind == "rollback"
        self._show(change, "The frontends take the settings.")
        statuses = await self._ask_frontends(lambda _: True)
        await remove_unused_copies(self._launcher, roster, (it for status in statuses for it in status.busy_adapters))
        await self._pools.resize(sizes, restores=is_rollback)
        if self._pools.under_way():
            self._show(change, "The pools are being resized.")
        failure = await self._pools.until_resized(sizes)
        failure = failure and f"The settings hold, apart from the pools' sizes. {failure}"
        if is_rollback:
            try:
                await self._until_one_is_ready(change, roster.current_set)
                failure = f"{change.cause} The old settings serve on."
            except StartupError as error:
                failure = f"{change.cause} {_NOT_RESTORED.format(error)}"
        await self._links.measure()
        with suppress(StartupError):  # The cluster's status shows it.
            await self._until_connected(roster.current_set)
        roster.change, roster.failure = None, failure
        self._board.publish()

    async def _load_on_frontends(self, change: Change) -> None:
        number, version = change.target, self._roster.versions[change.target]
        if not change.stage:
            self._show(change, "The frontends load the settings.")
        if statuses := await self.until_loaded(number):
            version.family = statuses[0].loaded[number]
        elif not version.family:  # Settings that no frontend can load must not come to hold because none is running.
            version.family = (await asyncio.to_thread(load_model, version.launch)).family.summary

    async def _replace_workers(self, change: Change) -> None:
        """Until no old worker is left and each pool has a new one. The pools grow to their sizes afterwards."""
        roster, sizes = self._roster, Sizes(*change.sizes)
        number = roster.versions[change.target].worker_set
        for entry in self._old(number):
            if entry.is_new:
                entry.dismiss()
        while len(roster.sets) > 1:
            await self._until_steady(change, number)
            new, old = [it for it in roster.workers_of(number) if it.is_staying], self._old(number)
            if new:
                await self._open(change, number)
            role = _most_lacking(new, sizes)
            has_each_role = role is None or any(it.role == role for it in new)
            if not old and (has_each_role or number == roster.current_set):
                return
            if new and old and (has_each_role or len(old) > 1):
                spare = self._by_worth(old, new[-1].role)[0]
                others = sum(it.devices for it in [*new, *old] if it.state == "ready" and it is not spare)
                if role is None or others >= min(change.devices, roster.launch_of(number).config.count_devices(*sizes)):
                    await self._retire(change, spare)
                    continue
            assert role is not None
            await self._add(change, roster.new_worker(role, number))

    async def _until_steady(self, change: Change, number: int) -> None:
        """Returns when no worker is joining or leaving, and raises if one could not join."""
        roster = self._roster
        if joining := [it.id for it in roster.workers_of(number) if it.is_new and it.is_staying]:
            self._show(change, f"{joining[0]} starts with the new settings.")
        await self._board.until(lambda: not any(it.is_new and it.id in joining for it in roster.workers))
        if reasons := self._board.why_not_joined(joining):
            raise StartupError(f"A new worker could not start: {reasons}")
        await self._board.until(lambda: not any(it.leaving for it in roster.workers))
        await self._until_one_is_ready(change, number)
        for entry in roster.workers_of(number) if number != roster.current_set else ():
            if entry.restarts >= _MOST_RESTARTS:
                raise StartupError(f"The new worker {entry.id} keeps failing. {entry.problem or ''}".rstrip())

    async def _until_one_is_ready(self, change: Change, number: int) -> None:
        """Raises if all of the set's workers keep failing to restart. One that waits for a node has not failed."""
        restarts: dict[str, int] = {}
        while (workers := self._roster.workers_of(number)) and not any(it.state == "ready" for it in workers):
            if all(it.restarts - restarts.setdefault(it.id, it.restarts) > _MOST_RESTARTS for it in workers):
                raise StartupError(f"{workers[0].id} keeps failing. {workers[0].problem}")
            for entry in workers if self._old(number) else ():
                if entry.id in self._roster.warnings:  # It waits for a node. A successor can take an old worker's.
                    entry.dismiss()
            self._show(change, f"It waits for {workers[0].id} to start.")
            await self._board.changed_from(self._board.serial)

    async def _open(self, change: Change, number: int) -> None:
        """No old worker goes before every frontend can reach the new ones."""
        await self._check(change)
        worker_set = self._roster.sets[number]
        worker_set.version, worker_set.is_open = change.target, True
        await self._until_connected(number)

    async def _check(self, change: Change) -> None:
        await self._check_links(change)
        await self._copy_adapters(change)
        await self._load_on_frontends(change)  # Some may have started since.

    async def _copy_adapters(self, change: Change) -> None:
        """No request names a new adapter before every node has it. One that serves already fails no change."""
        roster, version = self._roster, self._roster.versions[change.target]
        serving = set(roster.launch.adapters)
        if new := [it for it in version.launch.adapters if it not in serving]:
            self._show(change, "The workers' nodes copy the adapters.")
            await copy_adapters(serving_ranks(self._launcher, roster.workers_of(version.worker_set)), new)

    async def _check_links(self, change: Change) -> None:
        """A cluster that is ready must stay so."""
        roster, version = self._roster, self._roster.versions[change.target]
        config, number = version.launch.config, version.worker_set
        if not config.require_fast_transfer or change.target == roster.current or roster.unfit:
            return
        if roster.sets[number].transport == "tcp" and change.sizes[0]:  # Known before there is a link to measure.
            raise StartupError("--require-fast-transfer would fail, since the workers use the TCP transport")
        await self._links.measure()
        if self._links.problem(number, config):
            await self._links.retry_slow()
        if problem := self._links.problem(number, config):
            raise StartupError(f"--require-fast-transfer would fail. {problem}")

    async def _add(self, change: Change, entry: WorkerEntry) -> None:
        """On spare devices if there are any, and otherwise on those of old workers."""
        roster, places = self._roster, self._launcher.places(entry.worker_set)
        timeout_s = roster.versions[change.target].launch.config.placement_timeout_s
        self._show(change, f"Finding a place for {entry.id}.")
        try:
            for waiting in self._old(entry.worker_set):  # One that has lost its node would take the place itself.
                if not (is_serving(waiting) or self._launcher.places(waiting.worker_set).bundles_of(waiting)):
                    await self._retire(change, waiting)
            old = self._by_worth(self._old(entry.worker_set), entry.role)
            victims = await make_room(entry, old, self._launcher, roster)
            serving = (it for it in roster.workers if it.state == "ready" and roster.sets[it.worker_set].is_open)
            others = [it in victims for it in serving]
            if is_barred := bool(others) and all(others) and not change.allow_downtime:
                if roster.launch.is_private:
                    raise StartupError(_DOWNTIME)
            else:
                for victim in victims:
                    await self._retire(change, victim)
            try:
                await places.reserve([entry], timeout_s, lambda lack: self._show(change, f"Waiting for a node. {lack}"))
            except StartupError as error:
                raise StartupError(_DOWNTIME) if is_barred else error from None
        except BaseException:
            places.release(entry)
            raise
        self._supervisor.hire([entry])

    async def _retire(self, change: Change, entry: WorkerEntry) -> None:
        """Streams that outlast its drain move to another of its set. The last of a set keeps them to their end."""
        roster, number = self._roster, entry.worker_set
        if not any(it.state == "ready" and it.is_staying and it is not entry for it in roster.workers_of(number)):
            roster.sets[number].is_open = False
            self._show(change, f"{entry.id}, the last with its settings, finishes its streams.")
            await self._ask_frontends(lambda status: number not in status.busy_sets)
        entry.dismiss()
        self._show(change, f"{entry.id} drains and leaves.")
        await self._board.until(lambda: all(it is not entry for it in roster.workers))

    def _old(self, number: int) -> list[WorkerEntry]:
        return [it for it in self._roster.workers if it.worker_set != number and not it.leaving]

    def _by_worth(self, old: list[WorkerEntry], role: Role | None) -> list[WorkerEntry]:
        """In retiring order: those that serve nobody, then those of that role, then the least busy."""

        def worth(entry: WorkerEntry) -> tuple[bool, bool, int]:
            status = self._board.statuses.get(entry.id)
            serves = entry.state == "ready" and self._roster.sets[entry.worker_set].is_open
            return serves, entry.role != role, status.running + status.waiting if status else 0

        return sorted(old, key=worth)

    async def _until_connected(self, number: int) -> None:
        def unheard(status: FrontendStatus) -> list[str]:
            return [it.id for it in self._roster.workers_of(number) if it.id in status.unheard]

        timeout_s = max(_CONNECTING_S, 3 * self._roster.config.worker_timeout_s)
        try:
            async with asyncio.timeout(timeout_s):
                await self._ask_frontends(lambda status: not unheard(status))
        except TimeoutError:
            raise StartupError("Not every frontend can reach the new workers. Is a firewall in the way?") from None

    async def _ask_frontends(self, holds: Callable[[FrontendStatus], bool]) -> list[FrontendStatus]:
        """Publishes the roster, and returns when every frontend has acted on it and its status passes `holds`."""
        board = self._board
        board.publish()
        serial = board.serial
        while True:
            frontends = (it for it in self._roster.membership.frontends if it.state != "lost")
            statuses = [board.frontend_statuses.get((it.id, it.restarts), FrontendStatus()) for it in frontends]
            if all(status.serial >= serial and holds(status) for status in statuses):
                return statuses
            await asyncio.sleep(_ASKING_S)

    def _show(self, change: Change, step: str) -> None:
        roster = self._roster
        count = ""
        if len(roster.sets) > 1:
            new = roster.workers_of(roster.versions[change.target].worker_set)
            count = f" {sum(it.state == 'ready' for it in new)} of {sum(change.sizes)} worker(s) have them."
        stage = f"{'Moving to new' if change.kind == 'apply' else 'Going back to the old'} settings.{count} {step}"
        if stage != change.stage:
            logger.info("%s", stage)
        change.stage = stage
        self._board.publish()


def _most_lacking(workers: list[WorkerEntry], sizes: Sizes) -> Role | None:
    """The role whose pool is furthest from its size, so that the new pools grow in proportion."""
    counts = Counter(worker.role for worker in workers)
    shares = {role: counts[role] / size for role, size in zip(ROLES, sizes, strict=True) if counts[role] < size}
    return min(shares, key=shares.__getitem__, default=None)
