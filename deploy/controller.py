"""The actor that starts workers and frontends, supervises and resizes them, and publishes who is alive.

It is on no request's path, and serving goes on without it. Only holders of Ray's credentials can call it.
The user's mistakes are returned and not raised, because Ray would wrap them in a traceback.
"""

import asyncio
import logging
from dataclasses import replace
from typing import Any

from kvrelay.core.digests import stamp
from kvrelay.core.errors import StartupError
from kvrelay.core.logs import log_as
from kvrelay.core.wire import FrontendMember, Membership
from kvrelay.deploy.launcher import Launcher, describe, rank_name, remove_members
from kvrelay.deploy.links import Links
from kvrelay.deploy.plan import ClusterPlan, ClusterSummary
from kvrelay.deploy.pools import Pools
from kvrelay.deploy.replicas import News, Replicas
from kvrelay.deploy.resizing import Sizes
from kvrelay.deploy.roster import Board, Roster
from kvrelay.deploy.startup import Startup
from kvrelay.deploy.supervisor import Supervisor

logger = logging.getLogger(__name__)

_EXAM_TIMEOUT_S = 30.0
_FILE_CHECK_S = 2.0
_CHANGED = "{} has changed since the cluster started. It goes on with the original, until it is started again."
_STARTING = StartupError("The cluster is still starting. Try again when it is ready.")
_CLOSING = StartupError("The cluster is shutting down.")
_PLANNED = StartupError(
    "This cluster's planner sets the pools' sizes, and would undo the change. Serve it with other bounds "
    "(--min-prefill, --min-decode, --min-devices, --max-devices), or without --planner."
)


class _Running:
    """The parts that exist once a cluster has started."""

    def __init__(self, plan: ClusterPlan, roster: Roster) -> None:
        self.plan = plan = replace(plan, secret=roster.secret)
        config = plan.config
        self.board, self.launcher = Board(roster), Launcher(plan, roster)
        self.supervisor = Supervisor(self.launcher, self.board)
        self.pools = Pools(config, self.board, self.launcher.places, self.supervisor)
        self.links = Links(self.launcher, self.board)
        self.replicas = Replicas(self.board, config.worker_timeout_s)
        self.supervisor.run(self.links.follow())
        if config.uses_serve:
            self.supervisor.run(self.replicas.expire())
        self.supervisor.run(self._report_changed_files())

    async def _report_changed_files(self) -> None:
        """Whoever has edited one may expect that to have an effect."""
        files = [pinned.folder / name for pinned in self.plan.pinned for name in pinned.digests]
        checked = None
        while True:
            if (stamps := await asyncio.to_thread(lambda: list(map(stamp, files)))) != checked:
                checked, changed = stamps, await asyncio.to_thread(self.plan.changed_files)
                warning = _CHANGED.format(changed[0]) if changed else None
                if self.board.warn("files", warning) and warning:
                    logger.warning("%s", warning)
            await asyncio.sleep(_FILE_CHECK_S)


class Controller:
    """A keeper's first is told to `start`. Each later one takes over at its first `supervise` or `drain`."""

    def __init__(self, plan: ClusterPlan) -> None:
        log_as("controller", plan.config.log_format)
        self._plan = plan
        self._startup: Startup | None = None
        self._running: _Running | None = None

    async def stage(self) -> str:
        """What it is doing for `start` or `scale`."""
        if self._running:
            return " ".join(self._running.pools.under_way())
        return self._startup.stage if self._startup else "Starting the workers"

    async def start(self) -> ClusterSummary | StartupError:
        """Adopts the workers that an earlier keeper left, if their settings and files are the same."""
        config = self._plan.config
        name, roster = config.name, Roster.load(config.name, self._plan.identity)
        if roster is None or roster.closing or not await Launcher(self._plan, roster).has_current_weights():
            remove_members(name)
            try:
                self._startup = Startup(self._plan)
                await self._startup.run()
            except StartupError as error:
                remove_members(name)
                return error
            roster = self._startup.roster
        running = self._running = _Running(self._plan, roster)
        if roster.configured != (configured := Sizes(config.prefill, config.decode)):
            await running.pools.resize(configured)
            roster.configured = configured
            roster.save()
        await running.links.measure()
        await running.supervisor.wait_until_connected()
        assert roster.summary is not None
        slowest = min((link.gb_per_s for link in roster.links), default=None)
        sizes = running.pools.sizes._asdict()
        return replace(roster.summary, **sizes, gb_per_s=slowest, warning=roster.membership.warning)

    async def supervise(self) -> None:
        """Returns at once if all is well."""
        self._take_over().supervisor.check()

    async def drain(self) -> None:
        await self._take_over().supervisor.drain()

    async def scale(self, prefill: int | None, decode: int | None) -> Sizes | StartupError:
        """Returns when the pools have those sizes. None keeps a pool's."""
        if (running := self._running) is None:
            return _STARTING
        config, pools = self._plan.config, running.pools
        if config.planner:
            return _PLANNED
        if running.board.roster.closing:
            return _CLOSING
        target = Sizes(pools.sizes.prefill if prefill is None else prefill, decode or pools.sizes.decode)
        if lack := pools.lack_of_memory(target):
            return StartupError(lack)
        joining = await pools.resize(target)
        await running.board.until(lambda: running.board.roster.closing or not pools.under_way())
        if running.board.roster.closing:
            return _CLOSING
        await running.links.measure()
        await running.supervisor.wait_until_connected()
        now = "The pools have {} prefill + {} decode workers.".format(*pools.sizes)
        if reasons := {reason for name, reason in running.board.failures if name in joining}:
            return StartupError(f"Not every new worker could start: {'. '.join(sorted(reasons))}. {now}")
        return target if pools.sizes == target else StartupError(f"Another command has resized them since. {now}")

    async def examine(self) -> tuple[Membership, dict[str, dict[str, str] | str]] | StartupError:
        """With the links measured anew, and by rank, what it says of itself or why it does not."""
        if (running := self._running) is None:
            return _STARTING

        async def ask(actor: Any) -> dict[str, str] | str:
            try:
                return dict(await asyncio.wait_for(actor.examine.remote(), _EXAM_TIMEOUT_S))
            except Exception as error:
                return describe(error)

        await running.links.measure(again=True)
        ready = {it.id: running.launcher.find_ranks(it) for it in running.board.roster.workers if it.state == "ready"}
        actors = {rank_name(name, rank): actor for name, ranks in ready.items() for rank, actor in enumerate(ranks)}
        answers = await asyncio.gather(*map(ask, actors.values()))
        return running.board.roster.membership, dict(zip(actors, answers, strict=True))

    async def frontend_nodes(self) -> list[str]:
        frontends = self._running.board.roster.membership.frontends if self._running else []
        return [frontend.node for frontend in frontends if frontend.state == "ready"]

    # For the frontends that Ray Serve runs.

    async def plan(self) -> ClusterPlan | None:
        """None until the cluster has started."""
        return self._running.plan if self._running else None

    async def follow(self, secret: bytes, member: FrontendMember, version: str) -> News | StartupError | None:
        """None until the cluster has started. An error if the frontend belongs to an earlier one."""
        if self._running and self._running.plan.secret != secret:
            return StartupError("Its cluster has been replaced by one with other settings.")
        return await self._running.replicas.follow(member, version) if self._running else None

    async def leave(self, name: str) -> None:
        if self._running:
            self._running.replicas.leave(name)

    def _take_over(self) -> _Running:
        if self._running is None:
            roster = Roster.load(self._plan.config.name, self._plan.identity)
            assert roster is not None, "the roster outlives a controller"
            self._running = _Running(self._plan, roster)
        return self._running
