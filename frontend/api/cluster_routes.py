"""The routes that report on the cluster: the probes, its state, its metrics, and the lookup of a request."""

import asyncio
from urllib.parse import unquote

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kvrelay.core.errors import ForbiddenError, InvalidRequestError, UnavailableError
from kvrelay.frontend.http.delivery import JsonResponse
from kvrelay.frontend.http.middleware import VISIT
from kvrelay.frontend.monitoring.monitor import Monitor
from kvrelay.frontend.monitoring.reply_models import ClusterView
from kvrelay.frontend.monitoring.reports.cluster_view import describe_cluster
from kvrelay.frontend.monitoring.reports.health import check_health
from kvrelay.frontend.monitoring.reports.metrics import CONTENT_TYPE, Scrape
from kvrelay.frontend.monitoring.reports.summary import Summary
from kvrelay.frontend.monitoring.visit import Visit
from kvrelay.frontend.preprocessing.versions import Versions

ADMIN_PATHS = ("/cluster", "/status", "/metrics")
LOOKUP_PATH = "/requests/"

_FRESH = {"cache-control": "no-store"}
_MAX_ID_CHARS = 128


class UnknownRequestError(InvalidRequestError):
    status = 404
    code = "request_not_found"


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
            Route(LOOKUP_PATH + "{id:path}", self._look_up),
        ]

    async def _live(self, _: Request) -> Response:
        """Answers while the frontend runs."""
        return JsonResponse({"status": "ok"})

    async def _health(self, _: Request) -> Response:
        """200 if the cluster can generate a token, else 503 with the reason."""
        if problem := check_health(self._versions).problem:
            raise UnavailableError(problem)
        return JsonResponse({"status": "ok"})

    async def _cluster(self, http: Request) -> Response:
        """The frontends and workers."""
        _check_admin(http)
        return JsonResponse(self._describe())

    async def _status(self, http: Request) -> Response:
        """What the status page shows: the cluster, its last minutes of traffic, and its latest requests."""
        _check_admin(http)
        census = await self._monitor.census()
        status = self._summary.status(census, self._describe(), check_health(self._versions, census))
        return JsonResponse(status, headers=_FRESH)

    async def _metrics(self, http: Request) -> Response:
        """The whole cluster's metrics, for Prometheus."""
        _check_admin(http)
        census = await self._monitor.census()
        addresses = {it.id: list(it.targets.values()) for it in self._versions.routers.membership.workers}
        cluster = self._describe()
        scrape = Scrape(census, cluster, addresses, ready=check_health(self._versions).problem is None)
        return Response(await asyncio.to_thread(scrape.render), media_type=CONTENT_TYPE, headers=_FRESH)

    async def _look_up(self, http: Request) -> Response:
        """The recent requests that have this id, in their header or their reply. Only an admin finds other tenants'."""
        visit: Visit = http.scope[VISIT]
        # From the path as it was sent, since an id may have slashes that the tidied one has lost.
        sent = unquote((http.scope.get("raw_path") or b"").decode("latin-1"))
        wanted = (sent.partition(LOOKUP_PATH)[2] or http.path_params["id"])[: _MAX_ID_CHARS + 1]
        own = visit.tenant.name if visit.tenant and not visit.is_admin else None
        found = await self._monitor.look_up(wanted, own)
        if not found.requests and (tidied := http.path_params["id"][: _MAX_ID_CHARS + 1]) != wanted:  # Stray slashes.
            found = await self._monitor.look_up(tidied, own)
        if found.requests:
            return JsonResponse(found, headers=_FRESH)
        if not found.is_complete:
            raise UnavailableError("A frontend did not answer, and the others have no such request. Try again.")
        raise UnknownRequestError(f"No recent request{f' of the tenant {own}' if own else ''} has this id.")

    def _describe(self) -> ClusterView:
        model = self._versions.current
        return describe_cluster(model.config.model_name, self._versions.routers, list(model.adapters.values()))


def _check_admin(http: Request) -> None:
    visit: Visit = http.scope[VISIT]
    if visit.tenant and not visit.is_admin:
        raise ForbiddenError(
            f"{visit.path} shows the whole cluster, so it needs an admin's key. "
            f"This key's tenant, {visit.tenant.name}, does not have `admin: true` in the tenants file."
        )
