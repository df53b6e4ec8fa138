"""A frontend as a Ray Serve deployment, for both `kvrelay serve --ingress serve` and `serve deploy`."""

import asyncio
import logging
import os
from contextlib import suppress
from typing import Any

from ray import serve
from ray.exceptions import RayError
from starlette.types import ASGIApp

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.process import background
from kvrelay.core.process.logs import log_as
from kvrelay.core.protocol.membership import FrontendMember
from kvrelay.deploy.runtime import node
from kvrelay.deploy.runtime.actors import freeze_heap
from kvrelay.deploy.runtime.health import DRAIN_MARGIN_S
from kvrelay.deploy.runtime.launcher import CONTROLLER, find_actor
from kvrelay.deploy.runtime.updates import Loader, Update

logger = logging.getLogger(__name__)

# Without both, each token goes through Serve's proxy in Python, at about ten times the CPU time.
FAST_PATH = {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1", "RAY_SERVE_ENABLE_HA_PROXY": "1"}

_RETRY_S = 0.25
_CALL_TIMEOUT_S = 15.0  # A call to a controller whose node has vanished may never end.
_LONGEST_STREAM_S = 3600.0  # For a frontend that a new config replaces. A shutdown has the drain timeout.


def frontends(config: ServeConfig) -> Any:
    labels = {"label_selector": config.frontend_labels} if config.frontend_labels else {}
    return serve.deployment(
        serve.ingress()(Frontend),
        name="Frontend",
        num_replicas=config.frontends,
        ray_actor_options={"num_cpus": 0, **labels},
        max_ongoing_requests=2**20,  # Its own queue is bounded, and refuses in each API's own words.
        max_surge_percent=100,
        graceful_shutdown_timeout_s=max(config.drain_timeout_s + DRAIN_MARGIN_S, _LONGEST_STREAM_S),
        graceful_shutdown_wait_loop_s=0.1,
        health_check_period_s=2,
        max_constructor_retry_count=3,
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )


class Frontend:
    """Its settings come from the controller. `config` only serves to find the controller."""

    _following: asyncio.Task[None] | None = None

    async def __init__(self, config: ServeConfig, *_bound: object) -> None:  # type: ignore[misc]
        name = serve.get_replica_context().replica_id.unique_id
        log_as(name, config.log_format)
        if missing := [variable for variable in FAST_PATH if os.environ.get(variable) != "1"]:
            logger.warning("Ray Serve is not on its fast path. Set %s to 1 on every node.", " and ".join(missing))
        self._cluster_name = config.name
        self._controller: Any = None
        self._fault: StartupError | None = None
        update: Update | None
        while (update := await self._call("first_update")) is None:  # noqa: ASYNC110
            await asyncio.sleep(_RETRY_S)
        self._loader = await Loader.open(name, update)
        self._replica = self._loader.replica
        self._member = FrontendMember(name, node.address(), os.getpid(), "ready", 0, self._replica.peer_address)
        self._member.limits_address = self._replica.limits_address
        self._informed = asyncio.Event()
        self._following = background.start_task("following the controller", self._follow(update.secret))
        self._following.add_done_callback(lambda _: self._informed.set())
        await self._informed.wait()
        await self.check_health()
        await self._replica.wait_until_connected(config.worker_timeout_s)
        freeze_heap()

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._replica.app

    async def check_health(self) -> None:
        background.check()
        if self._fault:
            raise self._fault

    async def __del__(self) -> None:
        """Serve has waited for its requests."""
        if self._following:
            self._following.cancel()
            self._replica.close()
            await self._call("leave", self._member.id)

    async def _follow(self, secret: bytes) -> None:
        serial, finishing = -1, None
        try:
            while not (finishing and finishing.done()):
                answer = await self._call("follow", secret, self._member, self._loader.status, serial)
                if isinstance(answer, StartupError):
                    self._replica.give_up()  # Its workers are gone.
                    raise answer
                if answer is None:
                    await asyncio.sleep(_RETRY_S)
                    continue
                self._loader.take(answer)
                serial = answer.membership.serial
                if self._loader.is_up_to_date:
                    self._informed.set()
                if answer.membership.closing and finishing is None:
                    finishing = background.start_task("finishing requests", self._replica.finish_requests())
            await self._call("leave", self._member.id)
            raise StartupError("Its cluster has shut down.")
        except StartupError as error:
            self._fault = error

    async def _call(self, method: str, *arguments: object) -> Any:
        """None if there is no controller just now."""
        # In a thread, since a look-up blocks for as long as Ray's head is away.
        self._controller = self._controller or await asyncio.to_thread(find_actor, self._cluster_name, CONTROLLER)
        if self._controller:
            with suppress(RayError, TimeoutError):
                return await asyncio.wait_for(getattr(self._controller, method).remote(*arguments), _CALL_TIMEOUT_S)
        self._controller = None
        await asyncio.sleep(_RETRY_S)
        return None
