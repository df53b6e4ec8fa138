import pytest

from kvrelay.core.config_sources import load_config
from kvrelay.core.errors import StartupError
from kvrelay.deploy.runtime.resource_requests import Node, ResourceRequest

NODES = [
    Node("head", {}, {"zone": "a"}),
    Node("big", {"CPU": 8, "GPU": 4, "rdma": 2}, {"zone": "a", "gpu": "H100"}),
    Node("small", {"CPU": 8, "GPU": 1}, {"zone": "b", "gpu": "L4"}),
]


def request_for(role="decode", gpu_share=1, **flags):
    return ResourceRequest.of(load_config({"model": "m", "ray_address": "auto", **flags}, {}), role, gpu_share)


@pytest.mark.parametrize(
    ("labels", "admitted"),
    [
        ("gpu=H100", ["big"]),
        ("gpu=!H100", ["head", "small"]),
        ("gpu=in(H100, L4),zone=b", ["small"]),
        ("gpu=!in(H100,L4)", ["head"]),
    ],
)
def test_labels_select_nodes_as_ray_does(labels, admitted):
    assert [node.address for node in NODES if request_for(decode_labels=labels).admits(node)] == admitted


def test_each_pool_has_its_own_resources_for_each_device():
    flags = {"prefill_resources": "rdma=1", "tensor_parallel_size": 4}
    assert request_for("decode", **flags).fits_one_of(NODES) and not request_for("prefill", **flags).fits_one_of(NODES)
    assert request_for("prefill", **flags).shortage("prefill", 1, NODES) == (
        "1 prefill worker(s) have no place. Each needs 4 GPU and 4 rdma. The 3 node(s) have 5 GPU and 2 rdma in all."
    )


def test_devices_on_different_nodes_do_not_add_up_to_a_whole_worker():
    nodes = [Node(name, {"CPU": 8, "GPU": 3}, {}) for name in "ab"]
    assert [request_for(tensor_parallel_size=size).count_whole(nodes) for size in (1, 2, 3, 4)] == [6, 2, 2, 0]


def test_no_worker_fits_a_head_that_offers_no_cpu():
    assert not request_for(gpu_share=0, engine="sim").fits_one_of(NODES[:1])


def test_a_shortage_tells_missing_from_taken():
    assert request_for(decode_labels="zone=b").shortage("decode", 2, NODES).endswith("and too much of that is taken.")
    assert "None of the cluster's 3 node(s)" in request_for(decode_labels="zone=c").shortage("decode", 1, NODES)


@pytest.mark.parametrize("value", ["rdma", "rdma=many", "rdma=0", "rdma=-1", "=1", "rdma=inf"])
def test_a_bad_resource_is_refused_by_its_flag(value):
    with pytest.raises(StartupError, match="--decode-resources"):
        request_for(decode_resources=value)
