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
from dataclasses import replace
from functools import partial
from math import inf
from typing import Any

from pydantic import TypeAdapter, ValidationError
from ray import serve
from ray.serve.schema import ApplicationStatus

from kvrelay.core.config import ServeConfig, flag_name
from kvrelay.core.config_checks import check_adapters, check_images, check_planner, check_speculation
from kvrelay.core.config_sources import load_settings
from kvrelay.core.errors import StartupError
from kvrelay.core.process.logs import log_as
from kvrelay.deploy.admin import ask_patiently
from kvrelay.deploy.api_key import for_serve_application
from kvrelay.deploy.cluster import Cluster
from kvrelay.deploy.control.changes import ChangeRequest, Settings, declared_sizes
from kvrelay.deploy.launch.launch_config import LaunchConfig, prepare
from kvrelay.deploy.launch.setting_scopes import settings_digest
from kvrelay.deploy.runtime.health import DRAIN_MARGIN_S
from kvrelay.deploy.runtime.launcher import remove_members
from kvrelay.deploy.runtime.ray_internals import ON_HEAD
from kvrelay.deploy.runtime.roster import Roster
from kvrelay.deploy.serve_frontend import frontends

logger = logging.getLogger(__name__)
logger.setLevel(logging.INFO)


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
    check_speculation(config)
    check_adapters(config, config.model_fields_set)
    check_images(config, config.model_fields_set)
    config = for_serve_application(config.model_copy(update={"ray_address": "auto"}))
    keeper = serve.deployment(
        Keeper,
        name="Controller",
        ray_actor_options=ON_HEAD,
        graceful_shutdown_timeout_s=config.drain_timeout_s + config.worker_timeout_s + 2 * DRAIN_MARGIN_S,
        graceful_shutdown_wait_loop_s=0.1,
        max_constructor_retry_count=3,
    )
    rollout = serve.deployment(Declarer, name="Rollout", ray_actor_options=ON_HEAD, max_constructor_retry_count=1)
    # The frontends do not use these two, but a deployment joins the application only by being bound.
    bound = keeper.bind(config), rollout.bind(config, allow_downtime)
    application: serve.Application = frontends(config).bind(config, *bound)
    return application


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
            request = ChangeRequest.declaring(launch, sizes, declared, allow_downtime=allow_downtime)
            now = ask("finish_change", ask("begin_change", request).number)
        while now.unfit:  # KubeRay would otherwise put this cluster in the place of one that is ready.
            show(f"Waiting for fast links. {now.unfit}")
            time.sleep(1)
            now = ask("settings")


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
