"""Finds the running cluster that `status`, `scale`, `apply` or `doctor` is to work on."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from kvrelay.cli.flags.admin_settings import ClusterChoice
from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.ports import api_url, is_loopback, is_wildcard
from kvrelay.deploy.admin import api_address, running_controller
from kvrelay.deploy.runtime.local_ray import Access, find_private_rays

_USUAL_PORT: int = ServeConfig.model_fields["port"].default


def find_url(choice: ClusterChoice) -> str:
    """Falls back to the local port: another user's server may listen there, or it may be forwarded."""
    if choice.url and not choice.is_named:
        return choice.url
    if choice.ray_address:
        with find_controller(choice) as controller:
            if controller is None:
                raise not_found(choice)
            return api_url(*api_address(controller))
    if own := _own_cluster(choice):
        return api_url(own.host, own.port)
    if choice.is_named:
        raise not_found(choice)
    return api_url("127.0.0.1", choice.port or _USUAL_PORT)


@contextmanager
def find_controller(choice: ClusterChoice) -> Iterator[Any]:
    """None if there is no such cluster."""
    if choice.ray_address:
        with running_controller(choice.ray_address, choice.name, is_private=False) as controller:
            yield controller
    elif own := _own_cluster(choice):
        with running_controller(own.adopt_credentials(), own.name, is_private=True) as controller:
            yield controller
    else:
        yield None


def not_found(choice: ClusterChoice) -> StartupError:
    if choice.ray_address:
        return StartupError(f"No cluster named {choice.name!r} runs on the Ray at {choice.ray_address}.")
    place = f" at {choice.url}" if choice.url else f" with the port {choice.port}" if choice.port else ""
    named = f" named {choice.name!r}" if choice.is_named or not place else ""
    no_key = " This command needs Ray's credentials, which no API key replaces, not even an admin's." if place else ""
    return StartupError(
        f"No cluster{named}{place} runs on this machine, as this user. For one on an existing Ray, give --ray-address."
        + no_key
    )


def _own_cluster(choice: ClusterChoice) -> Access | None:
    """Looks among this user's clusters on private Rays, and prefers the one with the default name and port."""
    found = [it for it in find_private_rays() if _fits(it, choice)]
    found = [it for it in found if it.name == choice.name] or found
    found = [it for it in found if it.port == _USUAL_PORT] or found
    if len(found) > 1:
        ports = ", ".join(map(str, sorted(it.port for it in found)))
        raise StartupError(f"Several clusters run on this machine. Choose one with --port: {ports}.")
    return found[0] if found else None


def _fits(cluster: Access, choice: ClusterChoice) -> bool:
    if choice.is_named and cluster.name != choice.name:
        return False
    if not choice.url:
        return choice.port in (None, cluster.port)
    url = urlsplit(choice.url)
    host, port = url.hostname or "", url.port or (443 if url.scheme == "https" else 80)
    is_local = is_loopback(host) if is_wildcard(cluster.host) else host == "localhost" and is_loopback(cluster.host)
    return port == cluster.port and (host == cluster.host or is_local)
