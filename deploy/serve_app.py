"""The Ray Serve application: `kvrelay.deploy.serve_app:build`, for `serve deploy` and KubeRay.

Serve runs the frontends and the cluster's keeper. The workers are the controller's, as on one machine.
"""

import asyncio
import logging
import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.schema import ApplicationStatus
from starlette.types import ASGIApp

from kvrelay.core import background
from kvrelay.core.config import ServeConfig, check_planner, flag_name
from kvrelay.core.config_sources import load_settings
from kvrelay.core.errors import StartupError
from kvrelay.core.logs import log_as
from kvrelay.core.wire import FrontendMember, Membership
from kvrelay.deploy import node
from kvrelay.deploy.actors import freeze_heap
from kvrelay.deploy.api_key import for_serve_application
from kvrelay.deploy.cluster import DRAIN_MARGIN_S, Cluster
from kvrelay.deploy.launcher import CONTROLLER, find_actor, remove_members
from kvrelay.deploy.plan import ClusterPlan, prepare, settings_digest
from kvrelay.deploy.replicas import News

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)

# Without both, each token goes through Serve's proxy in Python, at about ten times the CPU time.
FAST_PATH = {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1", "RAY_SERVE_ENABLE_HA_PROXY": "1"}

_RETRY_S = 0.25
_CALL_TIMEOUT_S = 15.0  # A call to a controller whose node has vanished may never end.


def build(args: Mapping[str, Any]) -> serve.Application:
    """`args` are the keys of `kvrelay serve`'s config file. A KVRELAY_ variable beats one."""
    config = load_settings(args, os.environ, "the application's args")
    if given := sorted({"host", "port", "ray_address", "ingress"} & config.model_fields_set):
        raise StartupError(f"{flag_name(given[0])[2:]} is not for a Serve application. Its http_options set the port.")
    check_planner(config)
    config = for_serve_application(config.model_copy(update={"ray_address": "auto"}))
    keeper = serve.deployment(
        Keeper,
        name="Controller",
        ray_actor_options={"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}},
        graceful_shutdown_timeout_s=config.drain_timeout_s + config.worker_timeout_s + 2 * DRAIN_MARGIN_S,
        graceful_shutdown_wait_loop_s=0.1,
        max_constructor_retry_count=3,
    )
    # Only by being bound does the keeper join the application.
    application: serve.Application = frontends(config).bind(config, keeper.bind(config))
    return application


def frontends(config: ServeConfig) -> Any:
    labels = {"label_selector": config.frontend_labels} if config.frontend_labels else {}
    return serve.deployment(
        serve.ingress()(Frontend),
        name="Frontend",
        num_replicas=config.frontends,
        ray_actor_options={"num_cpus": 0, **labels},
        max_ongoing_requests=2**20,  # Its own queue is bounded, and refuses in each API's own words.
        max_surge_percent=100,
        graceful_shutdown_timeout_s=config.drain_timeout_s + DRAIN_MARGIN_S,
        graceful_shutdown_wait_loop_s=0.1,
        health_check_period_s=2,
        max_constructor_retry_count=3,
        logging_config={"enable_access_log": False, "log_level": "WARNING"},
    )


class Keeper:
    """Does what `kvrelay serve` does. Serve may replace it at any time, and its successor adopts the workers."""

    _cluster: Cluster | None = None

    async def __init__(self, config: ServeConfig) -> None:  # type: ignore[misc]
        log_as("keeper", config.log_format)
        self._name = config.name
        self._app = serve.get_replica_context().app_name
        self._stage = ""
        if self._app != config.name:
            raise StartupError(f"The application is named {self._app!r}, so its args need `name: {self._app}`.")
        cluster = self._cluster = Cluster(await asyncio.to_thread(prepare, config), logger.warning)
        await asyncio.to_thread(cluster.claim, by_force=True)
        await asyncio.to_thread(cluster.start, self._show)
        self._watcher = threading.Thread(target=cluster.wait, name="keeper", daemon=True)
        self._watcher.start()

    async def check_health(self) -> None:
        if not self._watcher.is_alive():
            raise RuntimeError("It no longer supervises the controller.")

    async def __del__(self) -> None:
        await asyncio.to_thread(self._end)

    def _show(self, stage: str) -> None:
        if stage != self._stage:
            logger.info("%s", stage)
            self._stage = stage

    def _end(self) -> None:
        if (cluster := self._cluster) is None:
            return
        app = serve.status().applications.get(self._app)
        is_deleted = app is None or app.status == ApplicationStatus.DELETING
        if is_deleted and hasattr(self, "_watcher"):
            cluster.drain()
        if cluster.release() and is_deleted:
            remove_members(self._name)


class Frontend:
    _following: asyncio.Task[None] | None = None

    async def __init__(self, config: ServeConfig, _keeper: object = None) -> None:  # type: ignore[misc]
        name = serve.get_replica_context().replica_id.unique_id
        log_as(name, config.log_format)
        if missing := [variable for variable in FAST_PATH if os.environ.get(variable) != "1"]:
            logger.warning("Ray Serve is not on its fast path. Set %s to 1 on every node.", " and ".join(missing))
        self._cluster_name = config.name
        self._controller: Any = None
        self._fault: StartupError | None = None
        plan: ClusterPlan | None = None
        while not (plan and settings_digest(plan.config) == settings_digest(config)):  # An update may be under way.
            await asyncio.sleep(_RETRY_S if plan or self._controller else 0)
            plan = await self._call("plan")
        plan = await asyncio.to_thread(node.settle_in, plan, with_weights=False)

        from kvrelay.frontend.replica import Replica

        self._secret = plan.secret
        own = config.model_copy(update={"chat_template": plan.config.chat_template})
        self._replica = Replica(name, node.address(), own, plan.checkpoint, plan.tokenizer_folder, plan.secret)
        self._member = FrontendMember(name, node.address(), os.getpid(), "ready", 0, self._replica.peer_address)
        self._informed = asyncio.Event()
        self._following = background.start_task("following the controller", self._follow())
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

    async def _follow(self) -> None:
        news = News("", Membership(), closing=False)
        finishing: asyncio.Task[None] | None = None
        while not (finishing and finishing.done()):
            answer = await self._call("follow", self._secret, self._member, news.version)
            if isinstance(answer, StartupError):
                self._fault = answer
                return
            if answer is None:
                await asyncio.sleep(_RETRY_S)
            elif answer.version != news.version:
                news = answer
                self._replica.set_membership(news.membership)
                self._informed.set()
                if news.closing and finishing is None:
                    finishing = background.start_task("finishing requests", self._replica.finish_requests())
        await self._call("leave", self._member.id)
        self._fault = StartupError("Its cluster has shut down.")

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
