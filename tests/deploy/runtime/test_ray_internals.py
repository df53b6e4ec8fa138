"""Ray still has the private names that kvrelay uses, and a private Ray's guards still reach what they guard.

No Ray is started and nothing is contacted: these read Ray's code, or run it with stand-ins.
"""

import inspect
import re
import signal
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from unittest import mock

import pytest
import ray

from kvrelay.deploy.runtime import local_ray

RAY = Path(ray.__file__).parent
MOVED = f"Ray {ray.__version__} no longer has {{}}. Adapt deploy/runtime/ray_internals.py."
MESSAGES = "ray.core.generated.autoscaler_pb2"


@cache
def sources():
    return {str(file.relative_to(RAY)): file.read_bytes() for file in RAY.rglob("*.py")}


def files_with(pattern):
    return {name for name, text in sources().items() if re.search(pattern, text)}


@pytest.fixture
def internals():
    """Imported late, so that a name that has moved fails its own test and not the whole file."""
    from kvrelay.deploy.runtime import ray_internals

    return ray_internals


@pytest.mark.parametrize(
    "name",
    [
        "ray._private.node:Node.start_api_server",
        "ray._private.node:Node.start_monitor",
        "ray._private.node:Node.kill_all_processes",
        "ray._private.ray_constants:RAY_DISABLE_FAILURE_SIGNAL_HANDLER",
        "ray._private.services:ConsolePopen",
        "ray._private.state:state.available_resources_per_node",
        "ray._private.state:state.get_draining_nodes",
        "ray._private.utils:set_sigterm_handler",
        "ray._raylet:InnerGcsClient.get_cluster_status",
        "ray.experimental.internal_kv:_internal_kv_del",
        "ray.experimental.internal_kv:_internal_kv_get",
        "ray.experimental.internal_kv:_internal_kv_put",
        "ray.experimental.internal_kv:internal_kv_get_gcs_client",
        "ray.serve._private.client:ServeControllerClient.get_serve_details",
        "ray.serve._private.client:ServeControllerClient.http_config",
        "ray.serve.context:_get_global_client",
    ],
)
def test_ray_has_the_name(name):
    try:
        resolve_name(name)
    except (ImportError, AttributeError):
        pytest.fail(MOVED.format(name))


@pytest.mark.parametrize(
    ("message", "field"),
    [
        ("GetClusterStatusReply", "autoscaling_state"),
        ("AutoscalingState", "infeasible_gang_resource_requests"),
        ("AutoscalingState", "pending_instance_requests"),
        ("AutoscalingState", "pending_instances"),
        ("GangResourceRequest", "details"),
    ],
)
def test_the_autoscalers_report_has_the_field(message, field):
    assert hasattr(resolve_name(f"{MESSAGES}:{message}")(), field), MOVED.format(f"{MESSAGES}:{message}.{field}")


@pytest.mark.parametrize(
    ("user", "words"),
    [
        ("ray:init", '"_temp_dir"'),
        ("ray:init", "ray._private.utils.set_sigterm_handler("),
        ("ray:shutdown", ".kill_all_processes("),
        ("ray._private.services:start_ray_process", "= ConsolePopen("),
        ("ray._private.services:get_node_ip_address", "if not ray_constants.ENABLE_RAY_CLUSTER:"),
        ("ray.serve.context:_get_global_client", "raise_if_no_controller_running"),
        ("ray.serve.schema:ApplicationDetails", "route_prefix:"),
    ],
)
def test_ray_still_goes_through_what_is_replaced_or_set(user, words):
    assert words in inspect.getsource(resolve_name(user)), MOVED.format(f"`{words}` in {user}")


def test_the_head_has_the_resource_that_actors_ask_for(internals):
    name = resolve_name("ray._common.constants:HEAD_NODE_RESOURCE_NAME")
    assert list(internals.ON_HEAD["resources"]) == [name], MOVED.format(internals.ON_HEAD["resources"])


def test_ray_reads_every_variable_that_a_private_ray_is_given():
    raylet = (RAY / "core/src/ray/raylet/raylet").read_bytes()
    for name in local_ray._ENVIRONMENT:
        is_read = name.encode() in raylet or files_with(name.encode())
        assert is_read, f"Ray {ray.__version__} no longer reads {name}. Adapt deploy/runtime/local_ray.py."


def test_a_private_ray_is_set_to_listen_on_loopback():
    switch = resolve_name("ray._private.ray_constants:ENABLE_RAY_CLUSTERS_ENV_VAR")
    assert local_ray._ENVIRONMENT.get(switch) == "0"


def test_only_the_known_parts_of_ray_ask_for_the_clouds_metadata():
    askers = files_with(rb"169\.254\.169\.254|metadata\.google\.internal")
    askers |= files_with(rb"get_cloud_from_metadata_requests|get_cluster_config_to_report")
    known = {
        "_common/usage/usage_lib.py",  # It defines the request, for the next two.
        "dashboard/modules/usage_stats/usage_stats_head.py",  # In the API server.
        "autoscaler/_private/_azure/node_provider.py",  # In the autoscaler's monitor.
        "_private/accelerators/tpu.py",  # On a node that has TPUs.
        "_private/test_utils.py",  # Neither this nor the next is run by `ray.init`.
        "experimental/sandbox/config.py",
    }
    assert askers <= known, f"Make sure that a private Ray never runs {sorted(askers - known)}."


def test_a_private_ray_starts_neither_the_api_server_nor_the_monitor(internals, monkeypatch, tmp_path):
    from ray._private.node import Node

    def started_by_a_head():
        """Ray's own sequence, on a stand-in whose methods do nothing but those two, with no way to start a process."""
        head = mock.MagicMock(all_processes={})
        head._ray_params.no_monitor = head._ray_params.ray_client_server_port = None
        head._gcs_address = head._gcs_client = None
        head.get_log_file_names.return_value = None, None
        head.start_api_server = Node.start_api_server.__get__(head)
        head.start_monitor = Node.start_monitor.__get__(head)
        with mock.patch("ray._private.services") as services, mock.patch("ray.autoscaler.v2.utils.is_autoscaler_v2"):
            services.start_api_server.return_value = None, None
            Node.start_head_processes(head)
        return {name for name, *_ in services.method_calls if name.startswith("start_")}

    assert started_by_a_head() == {"start_api_server", "start_monitor"}, "The stand-in no longer fits Ray's head."
    started = []
    monkeypatch.setattr(ray, "init", lambda **_: started.append(started_by_a_head()))
    internals.start_private(tmp_path, popen=None)
    assert started == [set()]


def test_a_private_ray_is_a_new_one_and_takes_no_tpu(internals, monkeypatch, tmp_path):
    from ray._private import accelerators
    from ray._private.resource_and_label_spec import ResourceAndLabelSpec

    tpus = mock.Mock(**{"get_current_node_num_accelerators.return_value": 4})
    tpus.get_current_process_visible_accelerator_ids.return_value = None
    monkeypatch.setattr(accelerators, "get_accelerator_manager_for_resource", {"TPU": tpus}.get)
    monkeypatch.setattr(ray, "init", init := mock.Mock())
    internals.start_private(tmp_path, popen=None)
    options, detect = init.call_args.kwargs, ResourceAndLabelSpec._get_current_node_accelerator
    assert options["address"] == "local"
    assert (detect(None, {}), detect(None, options["resources"])) == ((tpus, 4), (None, 0))


def test_joining_leaves_the_signal_handlers_alone_and_ray_as_it_was_even_if_it_fails(internals, monkeypatch):
    def init(**_):
        ray._private.utils.set_sigterm_handler(print)
        raise ConnectionError

    before = signal.getsignal(signal.SIGTERM), ray._private.utils.set_sigterm_handler
    monkeypatch.setattr(ray, "init", init)
    with pytest.raises(ConnectionError):
        internals.init()
    assert (signal.getsignal(signal.SIGTERM), ray._private.utils.set_sigterm_handler) == before


def test_ray_is_not_started_if_a_guard_cannot_be_put_in(internals, monkeypatch, tmp_path):
    monkeypatch.setattr(ray, "init", lambda **_: pytest.fail("Ray was started"))
    monkeypatch.delattr(ray._private.node.Node, "start_api_server")
    with pytest.raises(AttributeError, match="start_api_server"):
        internals.start_private(tmp_path, popen=None)
