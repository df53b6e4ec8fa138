"""The routes that report on the cluster: the probes, its state and its metrics."""

import asyncio
from collections.abc import Sequence

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kvrelay.core.errors import UnavailableError
from kvrelay.frontend.generation.versions import Versions
from kvrelay.frontend.http.delivery import JsonResponse
from kvrelay.frontend.monitoring.monitor import Monitor
from kvrelay.frontend.monitoring.reply_models import ClusterView
from kvrelay.frontend.monitoring.reports.cluster_view import describe_cluster
from kvrelay.frontend.monitoring.reports.health import Health, check_health
from kvrelay.frontend.monitoring.reports.metrics import CONTENT_TYPE, Scrape
from kvrelay.frontend.monitoring.reports.summary import Summary

_FRESH = {"cache-control": "no-store"}


class ClusterRoutes:
    """A handler's docstring is its description in /openapi.json."""

    def __init__(self, versions: Versions, monitor: Monitor) -> None:
        self._versions = versions
        self._monitor = monitor
        self._summary = Summary()
        self.open_routes = [Route("/live", self._live), Route("/health", self._health)]  # These need no key.
        self.keyed_routes = [
            Route("/cluster", self._cluster),
            Route("/status", self._status),
            Route("/metrics", self._metrics),
        ]

    async def _live(self, _: Request) -> Response:
        """Answers while the frontend runs."""
        return JsonResponse({"status": "ok"})

    async def _health(self, _: Request) -> Response:
        """200 if the cluster can generate a token, else 503 with the reason."""
        if problem := self._check().problem:
            raise UnavailableError(problem)
        return JsonResponse({"status": "ok"})

    async def _cluster(self, _: Request) -> Response:
        """The frontends and workers."""
        return JsonResponse(self._describe())

    async def _status(self, _: Request) -> Response:
        """What the status page shows: the cluster, its last minutes of traffic, and its latest requests."""
        census = await self._monitor.census()
        cluster = self._describe()
        return JsonResponse(self._summary.status(census, cluster, self._check(census.silent)), headers=_FRESH)

    async def _metrics(self, _: Request) -> Response:
        """The whole cluster's metrics, for Prometheus."""
        census = await self._monitor.census()
        addresses = {it.id: list(it.targets.values()) for it in self._versions.routers.membership.workers}
        cluster = self._describe()
        scrape = Scrape(census, cluster, addresses, ready=self._check().problem is None)
        return Response(await asyncio.to_thread(scrape.render), media_type=CONTENT_TYPE, headers=_FRESH)

    def _check(self, silent_frontends: Sequence[str] = ()) -> Health:
        return check_health(self._versions, silent_frontends)

    def _describe(self) -> ClusterView:
        return describe_cluster(self._versions.current.config.model_name, self._versions.routers)
