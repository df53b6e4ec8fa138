"""Puts the frontends of `kvrelay serve` on Ray Serve, and starts Serve on its fast path if it is not running."""

import logging
from pathlib import Path

import ray
from ray import serve

from kvrelay.core.config import ServeConfig, flag_name
from kvrelay.core.errors import StartupError
from kvrelay.core.ports import IDLE_TIMEOUT_S, bind, is_loopback
from kvrelay.deploy.api_key import forget_key, make_key, needs_key
from kvrelay.deploy.runtime.ray_internals import serve_address, serve_routes
from kvrelay.deploy.serve_frontend import FAST_PATH, frontends

_ENVIRONMENT = FAST_PATH | {
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "1",  # HAProxy tries another frontend when one refuses.
    "RAY_SERVE_HAPROXY_HARD_STOP_AFTER_S": "3600",  # Streams are cut this long after the frontends have changed.
    "RAY_SERVE_HAPROXY_MAXCONN": "0",  # As many as open files allow. Past Serve's 4,096, a client would get no answer.
    "RAY_SERVE_PROXY_READY_CHECK_TIMEOUT_S": "20",  # Three tries of 5 s are too few on a busy machine.
    "PYTHONWARNINGS": "ignore::DeprecationWarning",
}
_QUIET = {"log_level": "WARNING", "enable_access_log": False}


class ServeIngress:
    def __init__(self, config: ServeConfig) -> None:
        """`self.config` has the host and the port that Serve will use, and a key if one has to be made."""
        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        self._is_ours = False
        self.config = config
        self.key_file: Path | None = None
        self._find_address()
        if "host" not in config.model_fields_set and needs_key(self.config):
            key, self.key_file = make_key(config.name)
            self.config = self.config.model_copy(update={"api_key": key})

    def _find_address(self) -> None:
        config = self.config
        if running := serve_address():
            self._take(host=running[0], port=running[1])
            if taken := [name for name, route in serve_routes().items() if route == "/" and name != config.name]:
                raise StartupError(f"Ray Serve's application {taken[0]!r} has the route /. Use --ingress direct.")
            return
        self._is_ours = True
        # Each node's HAProxy reaches the frontends at their node's address, and Serve binds them to its one host.
        if not all(is_loopback(node["NodeManagerAddress"]) for node in ray.nodes()) and is_loopback(config.host):
            self._take(host="0.0.0.0")
        bind(self.config.host, self.config.port).close()

    def start_serve(self) -> None:
        if not self._is_ours:
            return
        http = {"host": self.config.host, "port": self.config.port, "keep_alive_timeout_s": IDLE_TIMEOUT_S}
        try:
            serve.start(
                proxy_location="EveryNode",
                http_options=http,
                logging_config=_QUIET,
                controller_options={"runtime_env": {"env_vars": _ENVIRONMENT}},
            )
        except Exception as error:
            raise StartupError(f"Ray Serve could not start: {_last_line(error)}") from None

    def deploy(self) -> None:
        try:
            serve.run(frontends(self.config).bind(self.config), name=self.config.name, route_prefix="/")
        except Exception as error:
            # The error only names the deployment. Its status has the constructor's traceback.
            app = serve.status().applications.get(self.config.name)
            cause = next((it.message for it in app.deployments.values() if it.message), error) if app else error
            raise StartupError(f"The frontends could not start on Ray Serve: {_last_line(cause)}") from None

    def close(self) -> None:
        forget_key(self.config.name)
        if not serve_address():  # It never started.
            return
        if self._is_ours and serve.status().applications.keys() <= {self.config.name}:
            serve.shutdown()
        else:
            serve.delete(self.config.name)

    def _take(self, **settings: object) -> None:
        for name, value in settings.items():
            if name in self.config.model_fields_set and getattr(self.config, name) != value:
                raise StartupError(
                    f"{flag_name(name)} {getattr(self.config, name)} cannot be used: on this cluster, Ray Serve has "
                    f"the {name} {value}. Leave the flag out, or use --ingress direct."
                )
        self.config = self.config.model_copy(update=settings)


def _last_line(error: Exception | str) -> str:
    """Serve's messages end with a traceback."""
    return (str(error).strip().splitlines() or [type(error).__name__])[-1].removeprefix("kvrelay.core.errors.")
