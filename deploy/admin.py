"""Reaches a running cluster's controller. That takes Ray's credentials, which an API key does not give."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from kvrelay.core.errors import StartupError
from kvrelay.core.ports import is_wildcard
from kvrelay.deploy.runtime.connection import existing_ray
from kvrelay.deploy.runtime.health import POLL_S, STARTING_TIMEOUT_S


class ControllerLostError(StartupError):
    """Its successor may answer."""


@contextmanager
def running_controller(ray_address: str, name: str, *, is_private: bool) -> Iterator[Any]:
    """None if that Ray has no such cluster."""
    with existing_ray(ray_address, with_logs=False):
        from kvrelay.deploy.runtime.launcher import CONTROLLER, find_actor
        from kvrelay.deploy.runtime.roster import Roster

        controller = find_actor(name, CONTROLLER)
        if controller is None and (is_private or Roster.exists(name)):
            raise StartupError(
                f"The cluster {name!r} has no controller just now. If its `kvrelay serve` runs, try again. "
                "If that was killed, run it again to adopt the workers."
            )
        yield controller


def api_address(controller: Any) -> tuple[str, int]:
    """A host and a port at which this node reaches the API."""
    from kvrelay.deploy.runtime.ray_internals import serve_address

    config = ask(controller, "settings").config
    # Under `serve deploy`, only Serve knows the port.
    host, port = (serve_address() if config.uses_serve else None) or (config.host, config.port)
    # Whatever hosts the frontends, their nodes have the port open.
    nodes = ask(controller, "frontend_nodes")
    return nodes[0] if nodes and is_wildcard(host) else host, port


def ask(controller: Any, method: str, *arguments: object) -> Any:
    if (answer := outcome(controller, getattr(controller, method).remote(*arguments), lambda _: None)) is None:
        raise StartupError("The cluster is still starting. Try again when it is ready.")
    return answer


def finish_change(cluster: str, number: int, on_stage: Callable[[str], None]) -> Any:
    """Returns the settings once that change is done, and raises the cause if it fails."""
    return ask_patiently(cluster, "finish_change", number, on_stage=on_stage, patience_s=STARTING_TIMEOUT_S)


def ask_patiently(
    cluster: str, method: str, *arguments: object, on_stage: Callable[[str], None], patience_s: float
) -> Any:
    """Asks again if the controller is lost or still starting. It gives up after that long without one."""
    from kvrelay.deploy.runtime.launcher import CONTROLLER, find_actor

    seen_at = time.monotonic()
    while time.monotonic() - seen_at < patience_s:
        if controller := find_actor(cluster, CONTROLLER):
            with suppress(ControllerLostError):
                answer = outcome(controller, getattr(controller, method).remote(*arguments), on_stage)
                if answer is not None:
                    return answer
            seen_at = time.monotonic()
        time.sleep(POLL_S)
    raise StartupError(f"The cluster has had no controller for {patience_s:g} s. A change goes on when it has one.")


def outcome(controller: Any, call: Any, on_stage: Callable[[str], None]) -> Any:
    """Waits for a call to the controller, and raises the user's mistake if it returns one."""
    import ray

    try:
        while not ray.wait([call], timeout=POLL_S)[0]:
            if stage := ray.get(controller.stage.remote()):
                on_stage(stage)
        answer = ray.get(call)
    except ray.exceptions.RayActorError:
        raise ControllerLostError(
            "The controller was lost. Unless the cluster has stopped, its successor carries on: see `kvrelay status`."
        ) from None
    if isinstance(answer, StartupError):
        raise answer
    return answer
