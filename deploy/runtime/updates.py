"""What the controller tells a frontend, what it answers, and how it loads each version of the settings."""

import asyncio
import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from kvrelay.core.errors import StartupError
from kvrelay.core.protocol.membership import Membership
from kvrelay.deploy.launch.launch_config import LaunchConfig
from kvrelay.deploy.runtime import node

if TYPE_CHECKING:
    from kvrelay.frontend.preprocessing.served_model import ServedModel
    from kvrelay.frontend.server.replica import Replica

logger = logging.getLogger(__name__)


class Update(NamedTuple):
    membership: Membership
    launches: dict[int, LaunchConfig]  # By version: those that the frontend lacks.

    @property
    def secret(self) -> bytes:
        """Only a frontend's first update is sure to have a launch config to take it from."""
        return next(iter(self.launches.values())).secret


@dataclass(frozen=True, slots=True)
class FrontendStatus:
    serial: int = -1  # Of the membership that it acts on.
    known: frozenset[int] = frozenset()  # The versions whose launch configs it has.
    loaded: dict[int, dict[str, str | None]] = field(default_factory=dict)  # By version, the family that it chose.
    problems: dict[int, str] = field(default_factory=dict)  # Why it cannot load each of those versions.
    busy_sets: frozenset[int] = frozenset()
    unheard: frozenset[str] = frozenset()  # The ready workers that it has not heard from.
    busy_adapters: frozenset[str] = frozenset()  # The digests of those that its open requests may use.


class Loader:
    """Keeps a replica up to date. It loads a new version on a thread, and serves on meanwhile."""

    def __init__(self, replica: "Replica", membership: Membership) -> None:
        self.replica = replica
        self._membership = membership
        self._loading: dict[int, asyncio.Task[None]] = {}
        self._problems: dict[int, str] = {}

    @classmethod
    async def open(cls, name: str, update: Update) -> "Loader":
        """With a new replica, which has every version that takes requests."""
        launch = update.launches[first := update.membership.versions[0].number]
        model = await asyncio.to_thread(load_model, launch)
        from kvrelay.frontend.server.replica import Replica

        replica = Replica(name, node.address(), model, launch.secret, first, launch.trace_variables)
        loader = cls(replica, update.membership)
        loader.take(update)
        for version in update.membership.versions:
            if version.is_open and version.number in loader._loading:
                await loader._loading[version.number]
        return loader

    @property
    def status(self) -> FrontendStatus:
        versions = self.replica.versions
        return FrontendStatus(
            self.replica.routers.membership.serial,
            frozenset([*versions.loaded, *self._loading]),
            {number: model.family.summary for number, model in versions.loaded.items()},
            dict(self._problems),
            frozenset(versions.busy_sets()),
            frozenset(member.id for member in self.replica.unheard),
            frozenset(versions.busy_adapters()),
        )

    @property
    def is_up_to_date(self) -> bool:
        """Whether it has loaded the current version, and one that takes requests if any does."""
        versions, loaded = self._membership.versions, self.replica.versions.loaded
        is_open = [version.number in loaded for version in versions if version.is_open]
        return versions[0].number in loaded and (any(is_open) or not is_open)

    def take(self, update: Update) -> None:
        """Raises if it could not load the current version."""
        if update.membership.serial < self._membership.serial:  # A dead controller's call may arrive late.
            return
        self._membership = membership = update.membership
        for number in self._loading.keys() - {version.number for version in membership.versions}:
            self._loading.pop(number).cancel()
            self._problems.pop(number, None)
        for number in update.launches.keys() - self.status.known:
            self._loading[number] = asyncio.create_task(self._add(number, update.launches[number]))
        self.replica.set_membership(membership)
        if problem := self._problems.get(membership.versions[0].number):
            raise StartupError(problem)

    async def _add(self, number: int, launch: LaunchConfig) -> None:
        try:
            model = await asyncio.to_thread(load_model, launch, self.replica.versions.current)
            self.replica.add_version(number, model, launch.trace_variables)
        except StartupError as error:
            self._problems[number] = str(error)
        except Exception as error:  # A plug-in's or a tokenizer's own code, perhaps. The old version must serve on.
            logger.exception("The new settings cannot be loaded.")
            self._problems[number] = f"{type(error).__name__}: {' '.join(str(error).split())[:600]}"
        else:
            self.replica.set_membership(self._membership)


def load_model(launch: LaunchConfig, beside: "ServedModel | None" = None) -> "ServedModel":
    launch = node.settle_in(launch, with_weights=False)
    from kvrelay.frontend.preprocessing.served_model import ServedModel

    with node.naming_originals(launch):
        return ServedModel(launch.config, launch.checkpoint, launch.tokenizer_folder, beside, launch.adapters)
