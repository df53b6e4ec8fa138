"""Reaches a running cluster's controller. That takes Ray's credentials, which an API key does not give."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from kvrelay.core.errors import StartupError
from kvrelay.deploy.connection import existing_ray
from kvrelay.deploy.health import POLL_S
from kvrelay.deploy.local_ray import find_private_rays


@contextmanager
def running_controller(ray_address: str | None, name: str, port: int | None) -> Iterator[Any]:
    """None if there is no such cluster. With no address, it is one that this user runs on this machine."""
    is_private = ray_address is None
    if ray_address is None:
        found = [it for it in find_private_rays() if it.name == name and port in (None, it.port)]
        if len(found) > 1:
            ports = ", ".join(sorted(str(it.port) for it in found))
            raise StartupError(f"Several clusters run on this machine. Choose one with --port: {ports}.")
        if not found:
            yield None
            return
        ray_address = found[0].adopt_credentials()
    elif port is not None:
        raise StartupError("--port chooses among this machine's own clusters. With --ray-address, use --name.")
    with existing_ray(ray_address, with_logs=False):
        from kvrelay.deploy.launcher import CONTROLLER, find_actor
        from kvrelay.deploy.roster import Roster

        controller = find_actor(name, CONTROLLER)
        if controller is None and (is_private or Roster.exists(name)):
            raise StartupError(
                f"The cluster {name!r} has no controller just now. If its `kvrelay serve` runs, try again. "
                "If that was killed, run it again to adopt the workers."
            )
        yield controller


def outcome(controller: Any, call: Any, on_stage: Callable[[str], None]) -> Any:
    """Waits for a call to the controller, and raises the user's mistake if it returns one."""
    import ray

    try:
        while not ray.wait([call], timeout=POLL_S)[0]:
            if stage := ray.get(controller.stage.remote()):
                on_stage(stage)
        answer = ray.get(call)
    except ray.exceptions.RayActorError:
        raise StartupError(
            "The controller was lost. Unless the cluster has stopped, its successor carries on: see `kvrelay status`."
        ) from None
    if isinstance(answer, StartupError):
        raise answer
    return answer
