"""Binds the API's port, and keeps other servers off it.

Several frontends share it by SO_REUSEPORT, which would let a second server's frontends in too. So a server first takes
the port for itself alone, and holds it until it ends. One frontend does without that option, since any program of the
same user that sets it, as vLLM does, could then listen on the port as well.
"""

import errno
import ipaddress
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import psutil

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError

# Only Linux is known to give no connection to a socket that shares a port and does not listen.
CAN_HOLD = sys.platform == "linux"
# A proxy must close an idle connection first, or its next request may cross our close and fail. Those written in Go
# wait 90 s, Oracle's load balancers 300 s and Google's 600 s.
IDLE_TIMEOUT_S = 620


def bind(host: str, port: int, *, shared: bool = False) -> socket.socket:
    """A listening socket. With `shared`, several frontends can each have one on a port that is held for them."""
    with _plain_errors(host, port):
        return socket.create_server(
            (host, port), family=_family(host), backlog=2048, reuse_port=shared, dualstack_ipv6=_is_dual_stack(host)
        )


@contextmanager
def hold(host: str, port: int, *, shared: bool, beside_ours: bool = False) -> Iterator[int]:
    """Makes every later `hold` of the port fail, and yields its number. `shared` is what the frontends give `bind`.

    `beside_ours` is for a port on which this server's own frontends listen already.
    """
    with ExitStack() as sockets:
        with _plain_errors(host, port):
            if shared or not beside_ours:
                port = sockets.enter_context(_holder(host, port, shared, beside_ours)).getsockname()[1]
            if CAN_HOLD:
                sockets.enter_context(_claim(host, port))
        yield port


def _claim(host: str, port: int) -> socket.socket:
    """An abstract Unix socket, as a lock. With one frontend, `_holder` must let it bind, and so any server too."""
    host = "0.0.0.0" if _is_dual_stack(host) else host
    with ExitStack() as on_error:
        claim = on_error.enter_context(socket.socket(socket.AF_UNIX))
        claim.bind(f"\0kvrelay {socket.getaddrinfo(host, port, _family(host))[0][4]}")
        on_error.pop_all()
        return claim


def _holder(host: str, port: int, shared: bool, beside_ours: bool) -> socket.socket:
    """A socket that has the port and gets no connection."""
    with ExitStack() as on_error:
        holder = on_error.enter_context(socket.socket(_family(host)))
        if holder.family == socket.AF_INET6:
            holder.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, not _is_dual_stack(host))  # As in `bind`.
        # SO_REUSEADDR gets past the last server's connections in TIME_WAIT.
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, port != 0)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, beside_ours)
        holder.bind((host, port))
        # It also lets two servers bind at the same moment. Only one of them can listen.
        takes_turn = port != 0 and not beside_ours and CAN_HOLD
        if takes_turn:
            holder.listen(0)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, not shared)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, shared)
        if takes_turn:
            holder.shutdown(socket.SHUT_RDWR)  # It stops listening, and stays bound.
        on_error.pop_all()
        return holder


@contextmanager
def held_port(config: ServeConfig) -> Iterator[ServeConfig]:
    """Yields the settings with a free port in place of 0. On an existing Ray, `port_holders.py` holds it."""
    if config.ray_address is not None and config.port:
        yield config
        return
    with ExitStack() as held:
        port = held.enter_context(hold(config.host, config.port, shared=config.frontends > 1))
        # Ray Serve's HAProxy shares its port with nobody, not even with a holder.
        if config.ray_address is not None or config.uses_serve or not CAN_HOLD:
            held.close()
        yield config.model_copy(update={"port": port})


def interface_of(host: str) -> str | None:
    """The name of this machine's network interface that has the address."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, addresses in interfaces if any(it.address == host for it in addresses)), None)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def api_url(host: str, port: int) -> str:
    """Where a server that listens there is reached from its own machine."""
    host = "127.0.0.1" if is_wildcard(host) else host
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def is_wildcard(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_unspecified
    except ValueError:
        return False


def _is_dual_stack(host: str) -> bool:
    """`::` takes IPv4 too."""
    return ":" in host and is_wildcard(host)


def _family(host: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in host else socket.AF_INET


@contextmanager
def _plain_errors(host: str, port: int) -> Iterator[None]:
    try:
        yield
    except (OSError, TypeError, ValueError) as error:  # The last two: a name that cannot be encoded, and no IPv6.
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {port} on {host} is in use. Choose another with --port.") from None
        raise StartupError(f"Cannot listen on {host}, port {port}: {error}") from None
