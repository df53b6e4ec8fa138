"""Resizes the running pools, for `kvrelay scale` and for the planner. The roster holds every step that is under way."""

import asyncio
import logging
import time
from collections.abc import Container

from msgspec.structs import replace

from kvrelay.core.protocol.membership import Member
from kvrelay.core.protocol.wire import Status
from kvrelay.deploy.autoscaling import resizing
from kvrelay.deploy.autoscaling.planner import OBSERVE_INTERVAL_S, Planner
from kvrelay.deploy.autoscaling.resizing import ROLES, Sizes, choose_moves, pool_of
from kvrelay.deploy.control.supervisor import Supervisor
from kvrelay.deploy.launch.ram_check import lack_of_memory
from kvrelay.deploy.runtime.health import POLL_S, race
from kvrelay.deploy.runtime.launcher import Launcher
from kvrelay.deploy.runtime.roster import Board, WorkerEntry, is_serving

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)

_ROLL_CALL_S = 1.5


class Pools:
    def __init__(self, board: Board, launcher: Launcher, supervisor: Supervisor) -> None:
        self._board = board
        self._roster = board.roster
        self._launcher = launcher
        self._supervisor = supervisor
        supervisor.run(self._finish_switches())
        supervisor.run(self._follow_planner())

    @property
    def sizes(self) -> Sizes:
        """The sizes that the pools will have once the changes under way are done."""
        pools = [pool_of(member) for member, _ in self._view()]
        return Sizes(*map(pools.count, ROLES))

    def under_way(self) -> list[str]:
        steps = []
        for entry in self._roster.workers:
            if entry.leaving:
                steps.append(f"{entry.id} drains and leaves.")
            elif entry.next_role:
                steps.append(f"{entry.id} drains for the {entry.next_role} pool.")
            elif entry.is_new:
                steps.append(self._roster.warnings.get(entry.id) or f"{entry.id} starts in the {entry.role} pool.")
        return list(dict.fromkeys(steps))

    def lack_of_memory(self, target: Sizes) -> str | None:
        workers = self._roster.workers
        if self._roster.config.ray_address or (added := sum(target) - sum(self.sizes)) <= 0:
            return None
        return lack_of_memory([it for it in workers if is_serving(it)], added + sum(it.is_new for it in workers))

    async def resize(self, target: Sizes, *, restores: bool = False) -> None:
        """Begins the change. With `restores`, as in a rollback, a new worker that cannot start is kept and retried."""
        shrinks = any(new < old for new, old in zip(target, self.sizes, strict=True))
        silent = await self._find_silent() if shrinks else set()
        moves = choose_moves(self._view(silent), target, self._launcher.places(self._roster.current_set).may_switch)
        for entry in self._roster.workers:
            if entry.id in moves.leave:
                entry.dismiss()
            elif role := moves.switch.get(entry.id):
                resizing.begin_switch(entry, role)
        self._keep_one_open()
        joining = [self._roster.new_worker(role, self._roster.current_set) for role in moves.join]
        for entry in joining:
            entry.is_new = not restores
        self._supervisor.hire(joining)

    async def until_resized(self, target: Sizes) -> str | None:
        """Returns what is wrong, if the pools do not come to those sizes."""
        joining = [entry.id for entry in self._roster.workers if entry.is_new]
        await self._board.until(lambda: self._roster.closing or not self.under_way())
        now = "The pools have {} prefill + {} decode workers.".format(*self.sizes)
        if reasons := self._board.why_not_joined(joining):
            return f"Not every new worker could start: {reasons}. {now}"
        return None if self.sizes == target else f"Another command has resized them since. {now}"

    async def _find_silent(self) -> set[str]:
        """A frozen worker counts as ready until its timeout, and its last status may make it seem the best to keep."""
        began = time.monotonic()
        since = began + POLL_S  # A status that is read before then may be older than this call.
        while True:
            ready = (entry.id for entry in self._roster.workers if entry.state == "ready")
            silent = {name for name in ready if self._board.heard_at.get(name, began) < since}
            if not silent or time.monotonic() - began > _ROLL_CALL_S:
                return silent
            await asyncio.sleep(0.05)

    def _keep_one_open(self) -> bool:
        """Ends one drain early if no worker is ready, as every new request would be refused. Says whether it did."""
        switching = [entry for entry in self._roster.workers if entry.next_role]
        if not switching or any(entry.state == "ready" for entry in self._roster.workers):
            return False
        _switch(switching[0])
        return True

    async def _finish_switches(self) -> None:
        began: dict[str, float] = {}
        while True:
            if self._keep_one_open():
                self._board.publish()
            now, switching = time.monotonic(), [entry for entry in self._roster.workers if entry.next_role]
            began = {entry.id: began.get(entry.id, now) for entry in switching}
            for entry in switching:
                status = self._board.statuses.get(entry.id)
                is_idle = status is not None and not (status.running or status.waiting)
                if resizing.is_drain_over(began[entry.id], now, self._roster.config.drain_timeout_s, is_idle=is_idle):
                    _switch(entry)
                    self._board.publish()
            await (asyncio.sleep(0.05) if switching else self._board.changed_from(self._board.serial))

    async def _follow_planner(self) -> None:
        """The planner stops during a change of the settings, and a new one starts after it."""
        roster = self._roster
        while not roster.closing:
            await self._board.until(lambda: roster.config.planner and not roster.change)
            await race(self._run_planner(), self._board.until(lambda: roster.change or roster.closing))

    async def _run_planner(self) -> None:
        planner = Planner(self._roster.config, time.monotonic)
        while True:
            load_s = self._roster.sets[self._roster.current_set].load_s
            if (target := planner.observe(self._view(), load_s)) and target != self.sizes:
                if lack := self.lack_of_memory(target):
                    logger.warning("The planner would go to %d prefill + %d decode. %s", *target, lack)
                else:
                    logger.info("The planner goes from %d prefill + %d decode to %d + %d.", *self.sizes, *target)
                    await self.resize(target)
            await asyncio.sleep(OBSERVE_INTERVAL_S)

    def _view(self, silent: Container[str] = ()) -> list[tuple[Member, Status]]:
        """The workers as the planner sees them. One that drains on SIGTERM will restart, so it counts as starting."""
        view: list[tuple[Member, Status]] = []
        for entry in self._roster.workers:
            is_restarting = entry.state == "draining" and not entry.next_role
            state = "draining" if not entry.is_staying else "starting" if is_restarting else entry.state
            state = "lost" if entry.id in silent and entry.is_staying else state
            view.append((replace(entry, state=state), self._board.statuses.get(entry.id) or Status()))
        return view


def _switch(entry: WorkerEntry) -> None:
    resizing.finish_switch(entry)
    logger.info("%s is now a %s worker.", entry.id, entry.role)
