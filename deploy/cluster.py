"""A running cluster, as its keeper sees it: `kvrelay serve`, or a deployment on Serve. It supervises the controller."""

import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kvrelay.core.errors import StartupError
from kvrelay.deploy.launch.launch_config import ClusterSummary, LaunchConfig, prepare
from kvrelay.deploy.runtime.connection import existing_ray
from kvrelay.deploy.runtime.health import DRAIN_MARGIN_S, POLL_S, STARTING_TIMEOUT_S, LostError, Silence
from kvrelay.deploy.runtime.local_ray import LocalRay, local_ray

_CHECK_INTERVAL_S = 1.0


class ClusterLostError(Exception):
    """Ray itself has died or can start no process, or the cluster has a new keeper."""


class Cluster:
    """Every wait is in slices, so that a signal's handler gets to run."""

    def __init__(self, launch: LaunchConfig, warn: Callable[[str], None], private_ray: LocalRay | None = None) -> None:
        import ray  # Only now: see `local_ray`.

        self.launch = launch
        self.config = launch.config  # As it is now, after any change.
        self.controller: Any = None
        self.open_ingress: Callable[[], None] | None = None  # For frontends that the controller does not start.
        self.key_file: Path | None = None  # Of a key that was made for it.
        self.port_holders: list[Any] = []
        self._ray = ray
        self._warn = warn
        self._private_ray = private_ray
        self._is_released = False
        self._is_draining = False
        self._has_controller = False  # One that has answered.

    def claim(self, *, by_force: bool = False) -> None:
        """Becomes the keeper of the cluster with this name."""
        if other := self._find_controller():
            if not by_force:
                raise StartupError(
                    f"A cluster named {self.launch.config.name!r} runs here already. Stop it, or use another --name."
                )
            self._ray.kill(other)
        self._spawn_controller()

    def start(self, on_stage: Callable[[str], None], *, declares: bool = True) -> ClusterSummary:
        """With `declares`, a cluster that it adopts is moved to this keeper's settings."""
        starting = self.controller.start.remote(declares)
        try:
            while not self._is_done(starting):
                on_stage(self._ask(self.controller.stage.remote()) or "Measuring the links")
            outcome: ClusterSummary | StartupError = self._ask(starting)
        except LostError as error:
            raise StartupError(f"The controller was lost while the cluster started: {error}.") from None
        except ClusterLostError as error:
            raise StartupError(str(error)) from None
        self._has_controller = True
        if isinstance(outcome, StartupError):
            raise outcome
        self.config = outcome.config
        if self.open_ingress:
            on_stage("Starting the frontends on Ray Serve")
            self.open_ingress()
        return outcome

    def wait(self) -> str:
        """Returns, with the reason, only if the cluster is lost to this keeper or can restart nothing."""
        try:
            while True:
                self._supervise()
                time.sleep(_CHECK_INTERVAL_S)
        except ClusterLostError as error:
            return str(error)

    def drain(self) -> None:
        """Returns at once if Ray has died, or the cluster has a new keeper."""
        config = self.config
        self._is_draining = True
        deadline = time.monotonic() + config.drain_timeout_s + config.worker_timeout_s + DRAIN_MARGIN_S
        with suppress(ClusterLostError):
            self._check_ray()
            draining = self.controller.drain.remote()
            while time.monotonic() < deadline:
                if not (self._has_controller or config.uses_serve):
                    self._drain_frontends(deadline)
                    break
                done = self._is_done(draining)
                if not self._supervise():
                    draining = self.controller.drain.remote()
                elif done:
                    break

    def _drain_frontends(self, deadline: float) -> None:
        """Does not wait for the new controller, since Ray may never start it."""
        from kvrelay.deploy.runtime.launcher import Launcher
        from kvrelay.deploy.runtime.roster import Roster, is_serving

        if (roster := Roster.load(self.config)) is None:
            return
        frontends = list(filter(None, map(Launcher(roster).find, filter(is_serving, roster.frontends))))
        for method in "finish_requests", "drain":
            for call in [getattr(actor, method).remote() for actor in frontends]:
                while not self._is_done(call):
                    if time.monotonic() >= deadline:
                        return

    def release(self) -> bool:
        """Leaves the members running. False if they have another keeper by now."""
        self._is_released = True
        if self.controller is None:
            return False
        self._ray.kill(self.controller)
        return self._find_controller() is None

    def _supervise(self) -> bool:
        """False if the controller had to be replaced."""
        try:
            self.config = self._ask(self.controller.supervise.remote())
        except LostError as error:
            self._has_controller = False
            self._check_ray()
            self._ray.kill(self.controller)
            time.sleep(POLL_S)  # A new keeper kills the controller just before it starts its own.
            self._check_ray()
            try:
                self._spawn_controller()
            except StartupError:
                self._is_released = True
                raise ClusterLostError("Another keeper has taken the cluster over.") from None
            self._warn(f"The controller was lost: {error}. Serving goes on while it restarts.")
            return False
        self._timeout_s, self._has_controller = self.config.worker_timeout_s, True
        return True

    def _find_controller(self) -> Any:
        from kvrelay.deploy.runtime.launcher import CONTROLLER, find_actor

        return find_actor(self.launch.config.name, CONTROLLER)

    def _spawn_controller(self) -> None:
        """Ray ends it with its keeper, and its name keeps a second one from starting."""
        from kvrelay.deploy.control.controller import Controller
        from kvrelay.deploy.runtime.launcher import CONTROLLER, namespace, this_node

        options = {"name": CONTROLLER, "namespace": namespace(self.launch.config.name), "label_selector": this_node()}
        try:
            self.controller = self._ray.remote(num_cpus=0)(Controller).options(**options).remote(self.launch)
        except ValueError as error:
            raise StartupError(f"The controller cannot start: {error}") from None
        self._timeout_s = max(STARTING_TIMEOUT_S, self.launch.config.worker_timeout_s)

    def _ask(self, call: Any) -> Any:
        from kvrelay.deploy.runtime.launcher import describe

        silence = Silence(self._timeout_s)
        while not self._is_done(call):
            if silence.is_too_long():
                raise LostError(f"it did not answer for {silence.timeout_s:g} s")
        try:
            return self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            raise LostError(describe(error)) from None

    def _is_done(self, call: Any) -> bool:
        self._check_ray()
        return bool(self._ray.wait([call], timeout=POLL_S)[0])

    def _check_ray(self) -> None:
        if self._private_ray and (name := self._private_ray.dead_process()):
            raise ClusterLostError(f"Ray's {name} died, and the cluster cannot go on without it.")
        if self._is_released:
            raise ClusterLostError("This keeper has let the cluster go.")
        if self._private_ray:
            self._private_ray.trim_logs()
        if self._private_ray and not self._is_draining and (why := self._private_ray.why_nothing_starts(self._warn)):
            raise ClusterLostError(why)


def _keeping_commits(launch: LaunchConfig) -> LaunchConfig:
    """Keeps the hub commits of a cluster that is to be adopted, even if the hub has newer ones."""
    from kvrelay.deploy.runtime.roster import Roster

    roster = Roster.load(launch.config)
    if roster is None or roster.closing:
        return launch
    return prepare(launch.config, roster.launches, type(launch.config).model_fields)


@contextmanager
def open_cluster(
    launch: LaunchConfig, warn: Callable[[str], None], interruptible: Callable[[Callable[[], Any]], Any]
) -> Iterator[Cluster]:
    """On a private Ray or on `--ray-address`. At the end, nothing of it is left there.

    The steps that may take long, and that a KeyboardInterrupt leaves in no bad state, run through `interruptible`.
    """
    config = launch.config
    with ExitStack() as stack:
        if config.ray_address is None:
            cluster = Cluster(launch, warn, stack.enter_context(local_ray(config)))
        else:
            interruptible(partial(stack.enter_context, existing_ray(config.ray_address, config.log_format)))
            cluster = Cluster(launch, warn)
        if config.uses_serve:
            from kvrelay.deploy.serve_ingress import ServeIngress

            ingress = interruptible(partial(ServeIngress, config))
            cluster.launch, cluster.key_file = replace(launch, config=ingress.config), ingress.key_file
        if not launch.is_private:
            cluster.launch = interruptible(partial(_keeping_commits, cluster.launch))
        cluster.claim()

        def clear_up() -> None:
            from kvrelay.deploy.runtime.launcher import remove_members

            if cluster.release():
                remove_members(config.name)
                if config.uses_serve:
                    ingress.close()

        if not launch.is_private:
            stack.callback(clear_up)
        if config.uses_serve:
            interruptible(ingress.start_serve)
            cluster.open_ingress = ingress.deploy
        elif not launch.is_private:
            from kvrelay.deploy.runtime.port_holders import hold_for_frontends

            cluster.port_holders = interruptible(partial(hold_for_frontends, launch))
        yield cluster
