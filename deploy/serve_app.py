"""The Ray Serve application: `kvrelay.deploy.serve_app:build`, for `serve deploy` and KubeRay.

Serve runs the frontends, the cluster's keeper, and a deployment that moves the cluster to the config's settings. It
replaces all three at each new config. The workers are the controller's, as on one machine, and outlast that.
"""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

from pydantic import TypeAdapter, ValidationError
from ray import serve
from ray.exceptions import RayError
from ray.serve.schema import ApplicationStatus
from starlette.types import ASGIApp

from kvrelay.core.config import ServeConfig, check_planner, flag_name
from kvrelay.core.config_sources import load_settings
from kvrelay.core.errors import StartupError
from kvrelay.core.process import background
from kvrelay.core.process.logs import log_as
from kvrelay.core.protocol.wire import FrontendMember
from kvrelay.deploy.admin import ask_patiently
from kvrelay.deploy.api_key import for_serve_application
from kvrelay.deploy.cluster import DRAIN_MARGIN_S, Cluster
from kvrelay.deploy.control.changes import ChangeRequest, Settings, declared_sizes
from kvrelay.deploy.launch.launch_config import LaunchConfig, prepare
from kvrelay.deploy.launch.scopes import settings_digest
from kvrelay.deploy.runtime import node
from kvrelay.deploy.runtime.actors import freeze_heap
from kvrelay.deploy.runtime.launcher import CONTROLLER, find_actor, remove_members
from kvrelay.deploy.runtime.roster import Roster
from kvrelay.deploy.runtime.updates import Loader, Update

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)

# Without both, each token goes through Serve's proxy in Python, at about ten times the CPU time.
FAST_PATH = {"RAY_SERVE_THROUGHPUT_OPTIMIZED": "1", "RAY_SERVE_ENABLE_HA_PROXY": "1"}

_RETRY_S = 0.25
_CALL_TIMEOUT_S = 15.0  # A call to a controller whose node has vanished may never end.
_LONGEST_STREAM_S = 3600.0  # For a frontend that a new config replaces. A shutdown has the drain timeout.
_ON_HEAD = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}


def build(args: Mapping[str, Any]) -> serve.Application:
    """`args` are `allow-downtime` and the keys of `kvrelay serve`'s config file. A KVRELAY_ variable beats a key."""
    settings = dict(args)
    try:
        given_downtime = settings.pop("allow-downtime", None) or settings.pop("allow_downtime", None)
        allow_downtime = TypeAdapter(bool).validate_python(given_downtime or False)
    except ValidationError:
        raise StartupError("allow-downtime in the application's args should be true or false.") from None
    config = load_settings(settings, os.environ, "the application's args")
    if given := sorted({"host", "port", "ray_address", "ingress"} & config.model_fields_set):
        raise StartupError(f"{flag_name(given[0])[2:]} is not for a Serve application. Its http_options set the port.")
    check_planner(config)
    config = for_serve_application(config.model_copy(update={"ray_address": "auto"}))
    keeper = serve.deployment(
        Keeper,
        name="Controller",
        ray_actor_options=_ON_HEAD,
        graceful_shutdown_timeout_s=config.drain_timeout_s + config.worker_timeout_s + 2 * DRAIN_MARGIN_S,
        graceful_shutdown_wait_loop_s=0.1,
        max_constructor_retry_count=3,
    )
    rollout = serve.deployment(Declarer, name="Rollout", ray_actor_options=_ON_HEAD, max_constructor_retry_count=1)
    # Only by being bound do those two join the application.
    bound = keeper.bind(config), rollout.bind(config, allow_downtime)
    application: serve.Application = frontends(config).bind(config, *bound)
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
        graceful_shutdown_timeout_s=max(config.drain_timeout_s + DRAIN_MARGIN_S, _LONGEST_STREAM_S),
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
        if self._app != config.name:
            raise StartupError(f"The application is named {self._app!r}, so its args need `name: {self._app}`.")
        cluster = self._cluster = Cluster(await asyncio.to_thread(_starting_launch, config), logger.warning)
        await asyncio.to_thread(cluster.claim, by_force=True)
        await asyncio.to_thread(cluster.start, _StageLog(), declares=False)
        self._watcher = threading.Thread(target=cluster.wait, name="keeper", daemon=True)
        self._watcher.start()

    async def check_health(self) -> None:
        if not self._watcher.is_alive():
            raise RuntimeError("It no longer supervises the controller.")

    async def __del__(self) -> None:
        await asyncio.to_thread(self._end)

    def _end(self) -> None:
        if (cluster := self._cluster) is None:
            return
        app = serve.status().applications.get(self._app)
        is_deleted = app is None or app.status == ApplicationStatus.DELETING
        if is_deleted and hasattr(self, "_watcher"):
            cluster.drain()
        if cluster.release() and is_deleted:
            remove_members(self._name)


class Declarer:
    """Starts once the cluster has the config's settings and is ready, so Serve says RUNNING only then.

    If the change fails, so does this deployment, with the cause. The keeper and the old settings serve on.
    """

    async def __init__(self, config: ServeConfig, allow_downtime: bool) -> None:  # type: ignore[misc]
        log_as("rollout", config.log_format)
        await asyncio.to_thread(self._declare, config, allow_downtime)

    def _declare(self, config: ServeConfig, allow_downtime: bool) -> None:
        ask, show = partial(ask_patiently, config.name, on_stage=lambda _: None, patience_s=inf), _StageLog()
        now: Settings = ask("settings")
        if (declared := settings_digest(config)) != now.declared:
            launch = prepare(config, now.launches, ServeConfig.model_fields)
            sizes = declared_sizes(config, now.config)
            request = ChangeRequest(launch, None, sizes, allow_downtime, rereads_weights=True, declared=declared)
            now = ask("finish_change", ask("begin_change", request).number)
        while now.unfit:  # KubeRay would otherwise put this cluster in the place of one that is ready.
            show(f"Waiting for fast links. {now.unfit}")
            time.sleep(1)
            now = ask("settings")


class Frontend:
    """Its settings come from the controller. `config` only leads it there."""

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


class _StageLog:
    _stage = ""

    def __call__(self, stage: str) -> None:
        if stage != self._stage:
            logger.info("%s", stage)
            self._stage = stage


def _starting_launch(config: ServeConfig) -> LaunchConfig:
    """A cluster that is there already is adopted as it is, whatever is wrong with the new config."""
    if (roster := Roster.load(config)) is None or roster.closing:
        return prepare(config)
    return replace(roster.launch, config=roster.config.model_copy(update={"log_format": config.log_format}))
