"""The actor that starts workers and frontends, supervises them, and publishes who is alive.

It is on no request's path, and serving goes on without it.
"""

from pathlib import Path

from kvrelay.core.errors import StartupError
from kvrelay.core.logs import log_as
from kvrelay.deploy.launcher import Launcher
from kvrelay.deploy.plan import ClusterPlan, ClusterSummary
from kvrelay.deploy.roster import Roster
from kvrelay.deploy.startup import Startup
from kvrelay.deploy.supervisor import Supervisor


class Controller:
    """The first is told to `start`. Each later one takes over at its first `supervise` or `drain`."""

    def __init__(self, plan: ClusterPlan, scratch: Path) -> None:
        log_as("controller")
        self._launcher = Launcher(plan, scratch)
        self._startup = Startup(self._launcher)
        self._supervisor: Supervisor | None = None

    async def stage(self) -> str:
        return self._startup.stage

    async def start(self) -> ClusterSummary | StartupError:
        """The user's mistakes are returned and not raised, because Ray would wrap them in a traceback."""
        try:
            summary = await self._startup.run()
        except StartupError as error:
            return error
        self._supervisor = Supervisor(self._launcher, self._startup.roster)
        await self._supervisor.wait_until_connected()
        return summary

    async def supervise(self) -> None:
        """Returns at once if all is well."""
        self._take_over().check()

    async def drain(self) -> None:
        await self._take_over().drain()

    def _take_over(self) -> Supervisor:
        self._supervisor = self._supervisor or Supervisor(self._launcher, Roster.load())
        return self._supervisor
