"""Has the workers' nodes copy the adapters that come, and remove the copies that no request can need."""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

from ray.exceptions import RayError

from kvrelay.core.errors import StartupError
from kvrelay.core.protocol.wire import Adapter
from kvrelay.deploy.launch.launch_config import LaunchConfig
from kvrelay.deploy.runtime.launcher import Launcher
from kvrelay.deploy.runtime.roster import Roster, WorkerEntry, is_serving

_REMOVING_S = 10.0


def serving_ranks(launcher: Launcher, workers: Iterable[WorkerEntry]) -> Iterator[Any]:
    return (actor for entry in filter(is_serving, workers) for actor in launcher.find_ranks(entry) if actor)


async def copy_adapters(ranks: Iterable[Any], adapters: Iterable[Adapter]) -> None:
    """Raises if a node lacks one. A worker that is lost meanwhile does not count, as its successor copies them."""
    if folders := [it for it in adapters if not it.revision]:
        calls = (actor.copy_adapters.remote(folders) for actor in ranks)
        for problems in await asyncio.gather(*map(_unless_lost, calls)):
            if problems:
                raise StartupError(problems[0])


async def remove_unused_copies(launcher: Launcher, roster: Roster, in_flight: Iterable[str]) -> None:
    """It keeps those that the settings name or that an undo would, and the digests that open requests have."""
    if any(launch.lora_room for launch in _launches(roster)):
        named = (adapter.digest for launch in _launches(roster) for adapter in launch.adapters)
        await _keep_only(launcher, roster, {*named, *in_flight})


async def remove_all_copies(launcher: Launcher, roster: Roster) -> None:
    """For a cluster that ends. A private Ray's folder goes as a whole."""
    if not roster.launch.is_private and any(launch.lora_room for launch in _launches(roster)):
        await _keep_only(launcher, roster, set())


def _launches(roster: Roster) -> list[LaunchConfig]:
    return [it.launch for it in (*roster.versions.values(), *([roster.previous.version] if roster.previous else []))]


async def _keep_only(launcher: Launcher, roster: Roster, digests: set[str]) -> None:
    with suppress(TimeoutError):  # The next change removes them.
        async with asyncio.timeout(_REMOVING_S):
            calls = (actor.keep_adapters.remote(digests) for actor in serving_ranks(launcher, roster.workers))
            await asyncio.gather(*map(_unless_lost, calls))


async def _unless_lost(call: Any) -> Any:
    with suppress(RayError):
        return await call
