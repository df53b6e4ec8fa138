"""A running cluster, as the process that started it sees it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from kvrelay.core.errors import StartupError
from kvrelay.deploy.local_ray import local_ray
from kvrelay.deploy.plan import ClusterPlan, ClusterSummary

_POLL_S = 0.25


class Cluster:
    """Every wait is in slices, so that a signal's handler gets to run."""

    def __init__(self, controller: Any) -> None:
        import ray  # Only now: see `local_ray`.

        self._ray = ray
        self._controller = controller

    def start(self, on_stage: Callable[[str], None]) -> ClusterSummary:
        starting = self._controller.start.remote()
        while not self._is_done(starting):
            on_stage(self._ray.get(self._controller.stage.remote()))
        outcome: ClusterSummary | StartupError = self._ray.get(starting)
        if isinstance(outcome, StartupError):
            raise outcome
        self._watching = self._controller.watch.remote()
        connected = self._controller.wait_until_connected.remote()
        while not self._is_done(connected):
            pass
        return outcome

    def wait(self) -> str:
        """Returns, with the reason, when the cluster can no longer serve."""
        while not self._is_done(self._watching):
            pass
        try:
            return str(self._ray.get(self._watching))
        except self._ray.exceptions.RayActorError:
            return "The controller died."

    def drain(self) -> None:
        with suppress(self._ray.exceptions.RayError):
            draining = self._controller.drain.remote()
            while not self._is_done(draining):
                pass

    def _is_done(self, call: Any) -> bool:
        return bool(self._ray.wait([call], timeout=_POLL_S)[0])


@contextmanager
def local_cluster(plan: ClusterPlan) -> Iterator[Cluster]:
    with local_ray() as scratch:
        import ray

        from kvrelay.deploy.controller import Controller

        yield Cluster(ray.remote(num_cpus=0)(Controller).remote(plan, scratch))
