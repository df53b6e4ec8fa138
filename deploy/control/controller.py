"""The actor that starts workers and frontends, supervises, resizes and replaces them, and publishes who is alive.

It is on no request's path, and serving goes on without it. Only holders of Ray's credentials can call it.
The user's mistakes are returned and not raised, because Ray would wrap them in a traceback.
"""

import asyncio
import logging
import socket
from collections.abc import Awaitable
from typing import Any, TypeVar

from kvrelay.core.checkpoints.digests import stamp
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.process.logs import log_as
from kvrelay.core.protocol.membership import FrontendMember, Membership
from kvrelay.deploy.autoscaling.resizing import Sizes
from kvrelay.deploy.control.adapter_staging import remove_all_copies
from kvrelay.deploy.control.changes import Begun, ChangeRequest, Changes, Settings, declared_sizes, with_keys
from kvrelay.deploy.control.link_speeds import Links
from kvrelay.deploy.control.node_drain import follow_evictions
from kvrelay.deploy.control.pools import Pools
from kvrelay.deploy.control.rollout import FAILED_CHANGE, Rollout
from kvrelay.deploy.control.serve_replicas import Replicas
from kvrelay.deploy.control.startup import Startup
from kvrelay.deploy.control.supervisor import Supervisor
from kvrelay.deploy.launch.launch_config import ClusterSummary, LaunchConfig
from kvrelay.deploy.launch.setting_scopes import settings_digest
from kvrelay.deploy.runtime.launcher import Launcher, describe, rank_name, remove_members
from kvrelay.deploy.runtime.roster import Board, Roster
from kvrelay.deploy.runtime.updates import FrontendStatus, Update

logger = logging.getLogger(__name__)

T = TypeVar("T")

_DIAGNOSIS_TIMEOUT_S = 30.0
_FILE_CHECK_S = 2.0
_CHANGED = "{} has changed. The cluster goes on with the original, until `kvrelay apply` is given its setting again."
_STARTING = StartupError("The cluster is still starting. Try again when it is ready.")
_CLOSING = StartupError("The cluster is shutting down.")
_CHANGING = StartupError("A change of settings is under way. Wait for it, or give the sizes to `kvrelay apply`.")
_HAS_PLANNER = StartupError(
    "This cluster's planner sets the pools' sizes, and would undo the change. Give it other bounds "
    "(--min-prefill, --min-decode, --min-devices, --max-devices), or turn --planner off."
)


class _Running:
    """The parts that exist once a cluster has started."""

    def __init__(self, roster: Roster) -> None:
        self.roster = roster
        self.board, self.launcher = board, launcher = Board(roster), Launcher(roster)
        self.supervisor = supervisor = Supervisor(launcher, board)
        self.pools = Pools(board, launcher, supervisor)
        self.links = Links(launcher, board)
        self.replicas = Replicas(board)
        rollout = Rollout(board, launcher, supervisor, self.pools, self.links)
        self.changes = Changes(board, launcher, self.pools, rollout)
        supervisor.run(self.links.follow())
        supervisor.run(rollout.follow())
        supervisor.run(self._report_changed_files())
        if roster.config.uses_serve:
            supervisor.run(self.replicas.expire())
        if not roster.launch.is_private:
            supervisor.run(follow_evictions(board, launcher, supervisor))

    async def _report_changed_files(self) -> None:
        """Warns when a model's file is edited, since the user may expect that to have an effect."""
        checked = None
        while True:
            launch = self.roster.versions[self.roster.target].launch
            is_here = launch.host == socket.gethostname()
            files = [pinned.folder / name for pinned in launch.pinned for name in pinned.digests if is_here]
            if (seen := (launch, await asyncio.to_thread(list, map(stamp, files)))) != checked:
                checked, changed = seen, await asyncio.to_thread(launch.changed_files) if is_here else []
                warning = _CHANGED.format(changed[0]) if changed else None
                if self.board.warn("files", warning) and warning:
                    logger.warning("%s", warning)
            await asyncio.sleep(_FILE_CHECK_S)


class Controller:
    """A keeper calls `start` on its first controller. A replacement takes over at its first `supervise` or `drain`."""

    def __init__(self, launch: LaunchConfig) -> None:
        log_as("controller", launch.config.log_format)
        self._launch = launch
        self._startup: Startup | None = None
        self._running: _Running | None = None
        self._is_starting = False  # Its links are not measured yet, so nobody can tell whether it is fit.

    async def stage(self) -> str:
        """What it is doing for `start`, `scale` or a change."""
        if running := self._running:
            change = running.roster.change
            is_resizing = change is None or change.phase == "committed"
            steps = [*([change.stage] if change else []), *(running.pools.under_way() if is_resizing else [])]
            return " ".join(steps and steps + running.roster.progress)
        return self._startup.stage if self._startup else "Starting the workers"

    async def start(self, declares: bool) -> ClusterSummary | StartupError:
        """Adopts the cluster that an earlier keeper left. With `declares`, it moves that to its own settings."""
        name, roster = self._launch.config.name, Roster.load(self._launch.config)
        if roster is None or roster.closing:
            remove_members(name)
            try:
                self._startup = Startup(self._launch)
                await self._startup.run()
            except StartupError as error:
                remove_members(name)
                return error
            roster = self._startup.roster
        self._running, self._is_starting = (running := _Running(roster)), True
        await running.links.measure()
        self._is_starting = False
        if declares and self._startup is None:
            await self._declare(running)
        await running.supervisor.wait_until_connected()
        worker_set = roster.sets[roster.current_set]
        assert worker_set.limits is not None
        return ClusterSummary(
            roster.config,
            worker_set.device,
            worker_set.dtype,
            worker_set.transport,
            min(filter(None, (it.num_blocks for it in roster.workers_of(roster.current_set))), default=0),
            worker_set.limits.block_size,
            worker_set.limits.max_model_len,
            roster.versions[roster.current].family,
            *running.pools.sizes,
            gb_per_s=min((link.gb_per_s for link in roster.links), default=None),
            warning=roster.membership.warning,
            speculation=worker_set.limits.speculation,
            speculation_obstacle=worker_set.limits.speculation_obstacle,
            lora_room=roster.launch.lora_room,
            takes_images=worker_set.limits.takes_images,
            image_obstacle=worker_set.limits.image_obstacle,
        )

    async def _declare(self, running: _Running) -> None:
        """The same command as before keeps whatever was applied or resized since. A failure leaves it serving."""
        launch, now = self._launch, running.changes.settings
        declared, sizes = settings_digest(launch.config), declared_sizes(launch.config, now.config)
        if declared == now.declared:
            launch, sizes = launch if settings_digest(now.config) == declared else now.launches[0], None
        requests = [ChangeRequest.declaring(launch, sizes, declared, allow_downtime=True)]
        current = now.launches[1]
        if (keyed := with_keys(current, launch.config)).config.model_dump() != current.config.model_dump():
            requests.insert(0, ChangeRequest(keyed, None, None, allow_downtime=True))  # Even if the rest fails.
        try:
            for request in requests:
                await running.changes.wait_for((await running.changes.begin(request)).number)
        except StartupError as error:
            running.board.warn(FAILED_CHANGE, f"The cluster was adopted, but not changed as the command says: {error}")

    async def supervise(self) -> ServeConfig:
        """Returns the settings at once, if all is well."""
        running = self._take_over()
        running.supervisor.check()
        return running.roster.config

    async def drain(self) -> None:
        running = self._take_over()
        await running.supervisor.drain()
        await remove_all_copies(running.launcher, running.roster)

    async def scale(self, prefill: int | None, decode: int | None) -> Sizes | StartupError:
        """Returns when the pools have those sizes. None keeps a pool's."""
        if (running := self._running) is None:
            return _STARTING
        roster, pools = running.roster, running.pools
        if refusal := (roster.closing and _CLOSING) or (roster.change and _CHANGING):
            return refusal
        if roster.config.planner:
            return _HAS_PLANNER
        target = Sizes(pools.sizes.prefill if prefill is None else prefill, decode or pools.sizes.decode)
        if lack := pools.lack_of_memory(target):
            return StartupError(lack)
        await pools.resize(target)
        problem = await pools.until_resized(target)
        if roster.closing:
            return _CLOSING
        await running.links.measure()
        await running.supervisor.wait_until_connected()
        return StartupError(problem) if problem else target

    async def diagnose(self) -> tuple[Membership, dict[str, dict[str, str] | str]] | StartupError:
        """The membership with its links measured anew, and each rank's diagnostics or why it gave none."""
        if (running := self._running) is None:
            return _STARTING

        async def ask(actor: Any) -> dict[str, str] | str:
            try:
                return dict(await asyncio.wait_for(actor.diagnose.remote(), _DIAGNOSIS_TIMEOUT_S))
            except Exception as error:
                return describe(error)

        await running.links.measure(again=True)
        ready = {it.id: running.launcher.find_ranks(it) for it in running.roster.workers if it.state == "ready"}
        actors = {rank_name(name, rank): actor for name, ranks in ready.items() for rank, actor in enumerate(ranks)}
        answers = await asyncio.gather(*map(ask, actors.values()))
        return running.roster.membership, dict(zip(actors, answers, strict=True))

    async def frontend_nodes(self) -> list[str]:
        frontends = self._running.roster.membership.frontends if self._running else []
        return [frontend.node for frontend in frontends if frontend.state == "ready"]

    # For changes of the settings. Each returns None until the cluster has started.

    async def settings(self) -> Settings | None:
        return self._running.changes.settings if self._running and not self._is_starting else None

    async def begin_change(self, request: ChangeRequest) -> Begun | StartupError | None:
        return await _returning_mistakes(self._running.changes.begin(request)) if self._running else None

    async def change_keys(self, base: int, configs: list[ServeConfig]) -> bool | StartupError | None:
        return await _returning_mistakes(self._running.changes.change_keys(base, configs)) if self._running else None

    async def undo_change(self, allow_downtime: bool) -> Begun | StartupError | None:
        return await _returning_mistakes(self._running.changes.undo(allow_downtime)) if self._running else None

    async def finish_change(self, number: int) -> Settings | StartupError | None:
        return await _returning_mistakes(self._running.changes.wait_for(number)) if self._running else None

    # For the frontends that Ray Serve runs. These too return None until then.

    async def first_update(self) -> Update | None:
        return self._running.roster.update_for(None) if self._running and not self._is_starting else None

    async def follow(
        self, secret: bytes, member: FrontendMember, status: FrontendStatus, serial: int
    ) -> Update | StartupError | None:
        """An error if the frontend belongs to an earlier cluster."""
        if self._running and self._running.roster.secret != secret:
            return StartupError("Its cluster has been replaced by another.")
        return await self._running.replicas.follow(member, status, serial) if self._running else None

    async def leave(self, name: str) -> None:
        if self._running:
            self._running.replicas.leave(name)

    def _take_over(self) -> _Running:
        if self._running is None:
            roster = Roster.load(self._launch.config)
            assert roster is not None, "the roster outlives a controller"
            self._running = _Running(roster)
        return self._running


async def _returning_mistakes(work: Awaitable[T]) -> T | StartupError:
    try:
        return await work
    except StartupError as error:
        return error
