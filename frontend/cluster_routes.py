"""The routes that report on the cluster: the probes and its state."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import UnavailableError
from kvrelay.core.wire import Limits
from kvrelay.frontend.delivery import JsonResponse
from kvrelay.frontend.monitoring.cluster_view import describe_cluster
from kvrelay.router.links import Router


class ClusterRoutes:
    """A handler's docstring is its description in /openapi.json."""

    def __init__(self, config: ServeConfig, router: Router) -> None:
        self._config = config
        self._router = router
        self.open_routes = [Route("/live", self._live), Route("/health", self._health)]  # These need no key.
        self.keyed_routes = [Route("/cluster", self._cluster)]

    def limits(self) -> Limits:
        if (limits := self._router.membership.limits) is None:
            raise UnavailableError("The workers are still loading the model.")
        return limits

    async def _live(self, _: Request) -> Response:
        """Answers while the frontend runs."""
        return JsonResponse({"status": "ok"})

    async def _health(self, _: Request) -> Response:
        """200 if the cluster can generate a token, else 503 with the reason."""
        self.limits()
        self._router.dispatcher.check_ready()
        if reason := self._router.membership.unfit:
            raise UnavailableError(reason)
        return JsonResponse({"status": "ok"})

    async def _cluster(self, _: Request) -> Response:
        """The frontends and workers."""
        return JsonResponse(describe_cluster(self._config.model_name, self._router))
