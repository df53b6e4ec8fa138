"""The public port."""

import errno
import ipaddress
import socket

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError


def bind(host: str, port: int, *, shared: bool = False) -> socket.socket:
    """A listening socket. With `shared`, several frontends can each have one on the same port."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048, reuse_port=shared)
    except (OSError, TypeError) as error:  # A host name that cannot be encoded is a TypeError.
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {port} on {host} is in use. Choose another with --port.") from None
        raise StartupError(f"Cannot listen on {host}, port {port}: {error}") from None


def check_port(config: ServeConfig) -> ServeConfig:
    """With a free port in place of 0."""
    if config.ray_address is not None and config.port:
        return config
    with bind(config.host, config.port) as listener:
        return config.model_copy(update={"port": listener.getsockname()[1]})


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
