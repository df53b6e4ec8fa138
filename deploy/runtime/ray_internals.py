"""All that kvrelay uses of Ray's private names, for what Ray has no public way to do. Importing it imports Ray.

Ray's version is capped for this module's sake. After an upgrade, `test_ray_internals.py` says which name has moved.
"""

import logging
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import ray
from ray._private import node, ray_constants, services, utils
from ray._private.state import state
from ray.core.generated import autoscaler_pb2
from ray.experimental import internal_kv

ON_HEAD: dict[str, Any] = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.001}}  # An actor's options.

# Ray's key-value store, which lasts as long as its head. `store_get` returns None for a key that is not there.
store_put = internal_kv._internal_kv_put
store_get = internal_kv._internal_kv_get
store_delete = internal_kv._internal_kv_del


def init(**options: Any) -> None:
    """`ray.init` without its signal handlers, which would end this process on SIGTERM before it has cleaned up."""
    with _replaced(utils, "set_sigterm_handler"), _replaced(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True):
        ray.init(logging_level=logging.ERROR, **options)


def start_private(folder: Path, popen: Callable[..., "subprocess.Popen[bytes]"]) -> None:
    """Starts a Ray that keeps its files in `folder`, and has `popen` start each of its processes."""
    # Ray asks the cloud's metadata address from its API server, even with no dashboard and no usage statistics, and
    # when it finds a TPU. Nothing here needs that server, a TPU, or the autoscaler's monitor.
    options = {"include_dashboard": False, "resources": {"TPU": 0}, "object_store_memory": 100 * 2**20}
    with (
        _replaced(node.Node, "start_api_server"),
        _replaced(node.Node, "start_monitor"),
        _replaced(services, "ConsolePopen", popen),
    ):
        init(address="local", _temp_dir=str(folder), **options)


def disconnect() -> None:
    """`ray.shutdown` without killing Ray's processes. That would orphan a worker that the raylet starts just then."""
    with _replaced(node.Node, "kill_all_processes"):
        ray.shutdown()


def draining_nodes() -> set[str]:
    """The ids of the nodes that are about to go, as a deleted pod is. Ray still lists them as alive."""
    return set(state.get_draining_nodes())


def free_resources() -> dict[str, dict[str, float]]:
    """By node id."""
    return dict(state.available_resources_per_node())


def autoscaler_report() -> Any:
    """The autoscaler's last `AutoscalingState`, or None. Only its version 2 reports one."""
    messages: Any = autoscaler_pb2
    status = messages.GetClusterStatusReply.FromString(internal_kv.internal_kv_get_gcs_client().get_cluster_status())
    return status.autoscaling_state if status.HasField("autoscaling_state") else None


def may_bring_node(report: Any, group_id: str | None, *, patient: bool) -> bool:
    """Whether a node that holds the whole placement group may yet come. Unless `patient`, one must be on its way."""
    if group_id and any(group_id in request.details for request in report.infeasible_gang_resource_requests):
        return False
    return patient or bool(report.pending_instance_requests or report.pending_instances)


def serve_address() -> tuple[str, int] | None:
    """The host and port that Ray Serve listens on, or None if it is not running."""
    return (client.http_config.host, client.http_config.port) if (client := _serve_client()) else None


def serve_routes() -> dict[str, str | None]:
    """Each Serve application's route prefix, by its name."""
    return {name: app["route_prefix"] for name, app in _serve_client().get_serve_details()["applications"].items()}


def _serve_client() -> Any:
    from ray.serve.context import _get_global_client  # Here, because Serve is slow to import.

    return _get_global_client(raise_if_no_controller_running=False)


@contextmanager
def _replaced(owner: object, name: str, value: object = lambda *_, **__: None) -> Iterator[None]:
    original = getattr(owner, name)  # It raises if the name has moved, so Ray never starts without a replacement.
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, original)
