"""The routes that report on the cluster: the probes and its state."""

from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import UnavailableError
from kvrelay.core.wire import FrontendMember, Limits
from kvrelay.frontend.delivery import JsonResponse
from kvrelay.router.fleet import WorkerView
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
        return JsonResponse(
            {
                "model": self._config.model_name,
                "frontends": [_describe_frontend(member) for member in self._router.membership.frontends],
                "workers": [self._describe(worker) for worker in self._router.dispatcher.fleet.workers.values()],
            }
        )

    def _describe(self, worker: WorkerView) -> dict[str, Any]:
        member, status, state = worker.member, worker.status, worker.member.state
        if state in ("ready", "draining") and not worker.live:
            state = "starting" if worker.is_starting else "lost"
        elif state == "ready" and status.draining:
            state = "draining"
        return {
            "id": member.id,
            "role": member.role,
            "state": state,
            "node": member.node,
            "pid": member.pid,
            "restarts": member.restarts,
            "device": member.device,
            "running": status.running,
            "waiting": status.waiting,
            "kv_blocks": {
                "total": status.total_blocks,
                "pinned": status.pinned_blocks,
                "cached": status.cached_blocks,
            },
            "computed_tokens": status.computed_tokens,
            "preemptions": status.preemptions,
        }


def _describe_frontend(member: FrontendMember) -> dict[str, Any]:
    return {name: value for name, value in msgspec.structs.asdict(member).items() if name != "address"}
