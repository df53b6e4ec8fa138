"""Joins a Ray that is running already."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from kvrelay.core.errors import StartupError

_CONNECT_TIMEOUT_S = 5.0


def prepare_driver(log_format: str) -> None:
    """Call it before Ray is imported, which is when Ray reads these variables."""
    os.environ.update(RAY_ENABLE_UV_RUN_RUNTIME_ENV="0", RAY_DEDUP_LOGS="0")  # Or `uv run` uploads the folder.
    if log_format == "json":
        os.environ["RAY_DISABLE_WORKER_LOG_PREFIX"] = "1"


@contextmanager
def existing_ray(address: str, log_format: str = "text", *, with_logs: bool = True) -> Iterator[None]:
    if address != "auto":
        _check_reachable(address)
    prepare_driver(log_format)
    import ray

    from kvrelay.deploy.runtime import ray_internals

    try:
        ray_internals.init(address=address, log_to_driver=with_logs)
    except ray.exceptions.AuthenticationError:
        raise StartupError(
            f"The Ray at {address} wants its token. Set RAY_AUTH_MODE=token, and RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH."
        ) from None
    except Exception as error:  # Ray raises the base class too.
        reason = " ".join(str(error).split())
        raise StartupError(
            f"Cannot join the Ray at {address}. Run this on one of its nodes. Ray says: {reason}"
        ) from None
    try:
        yield
    finally:
        ray.shutdown()


def _check_reachable(address: str) -> None:
    """Fails quickly if nothing listens there. Ray itself would keep trying for minutes."""
    host, _, port = address.rpartition(":")
    if "://" in address or not (host and port.isdecimal() and int(port) < 2**16):
        raise StartupError(f"--ray-address {address} should be auto, or the head's HOST:PORT, such as 10.0.0.1:6379.")
    try:
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_TIMEOUT_S).close()
    except (OSError, UnicodeError) as error:
        raise StartupError(f"No Ray answers at {address}: {error}.") from None
