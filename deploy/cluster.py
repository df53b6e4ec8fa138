"""A running cluster, as the process that started it sees it. That process supervises the controller."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from kvrelay.core.errors import StartupError
from kvrelay.deploy.health import POLL_S, STARTING_TIMEOUT_S, LostError, Silence
from kvrelay.deploy.local_ray import LocalRay, local_ray
from kvrelay.deploy.plan import ClusterPlan, ClusterSummary

_CHECK_INTERVAL_S = 1.0
_DRAIN_MARGIN_S = 15.0  # For the last replies to get out, and for a controller that must first be replaced.


class RayLostError(Exception):
    """Ray itself has died, and takes every actor with it."""


class Cluster:
    """Every wait is in slices, so that a signal's handler gets to run."""

    def __init__(self, plan: ClusterPlan, host: LocalRay, warn: Callable[[str], None]) -> None:
        import ray  # Only now: see `local_ray`.

        self._ray = ray
        self._plan = plan
        self._host = host
        self._warn = warn
        self._spawn_controller()

    def start(self, on_stage: Callable[[str], None]) -> ClusterSummary:
        starting = self._controller.start.remote()
        try:
            while not self._is_done(starting):
                on_stage(self._ask(self._controller.stage.remote()))
            outcome: ClusterSummary | StartupError = self._ask(starting)
        except LostError as error:
            raise StartupError(f"The controller was lost while the cluster started: {error}.") from None
        except RayLostError as error:
            raise StartupError(str(error)) from None
        if isinstance(outcome, StartupError):
            raise outcome
        return outcome

    def wait(self) -> str:
        """Returns, with the reason, only if Ray itself dies."""
        try:
            while True:
                self._supervise()
                time.sleep(_CHECK_INTERVAL_S)
        except RayLostError as error:
            return str(error)

    def drain(self) -> None:
        config = self._plan.config
        deadline = time.monotonic() + config.drain_timeout_s + config.worker_timeout_s + _DRAIN_MARGIN_S
        with suppress(RayLostError):
            draining = self._controller.drain.remote()
            while time.monotonic() < deadline:
                done = self._is_done(draining)
                if not self._supervise():
                    draining = self._controller.drain.remote()
                elif done:
                    return

    def _supervise(self) -> bool:
        """False if the controller had to be replaced."""
        try:
            self._ask(self._controller.supervise.remote())
        except LostError as error:
            self._check_ray()
            self._warn(f"The controller was lost: {error}. Serving goes on while it restarts.")
            self._ray.kill(self._controller)
            self._spawn_controller()
            return False
        self._timeout_s = self._plan.config.worker_timeout_s
        return True

    def _spawn_controller(self) -> None:
        from kvrelay.deploy.controller import Controller

        self._controller: Any = self._ray.remote(num_cpus=0)(Controller).remote(self._plan, self._host.scratch)
        self._timeout_s = max(STARTING_TIMEOUT_S, self._plan.config.worker_timeout_s)

    def _ask(self, call: Any) -> Any:
        from kvrelay.deploy.launcher import describe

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
        if name := self._host.dead_process():
            raise RayLostError(f"Ray's {name} died, and the cluster cannot go on without it.")


@contextmanager
def local_cluster(plan: ClusterPlan, warn: Callable[[str], None]) -> Iterator[Cluster]:
    with local_ray() as host:
        yield Cluster(plan, host, warn)
