"""Where Ray puts a worker's ranks when its nodes come after the request. The nodes are only told that they have GPUs.

The autoscaler is Ray's own (v2). Its provider is a stub, whose machines start when the test says so.
"""

import asyncio
import os
import subprocess
import sys
from collections import Counter
from contextlib import asynccontextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import ray
from ray._raylet import GcsClient
from ray.autoscaler.v2.autoscaler import Autoscaler
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.instance_manager.node_provider import CloudInstance
from ray.core.generated.autoscaler_pb2 import DRAIN_NODE_REASON_PREEMPTION
from ray.core.generated.instance_manager_pb2 import NodeKind

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.protocol.membership import Member
from kvrelay.deploy.runtime.health import LostError
from kvrelay.deploy.runtime.placement import Places
from tests.deploy.support.nodes import ADDRESS, needs_namespaces, ray_nodes

pytestmark = [needs_namespaces, pytest.mark.timeout(900)]


class Cloud:
    """Ray's nodes, and the autoscaler's provider. A type of node is named by its number of GPUs."""

    def __init__(self, nodes):
        self._nodes = nodes
        self._instances = {"head": CloudInstance("head", "head", NodeKind.HEAD, True)}
        self.ordered = []  # Launched, and not yet started.
        self._start("head", "head", "--num-cpus=0", "--num-gpus=0", "--include-dashboard=false", "--no-monitor")
        ray.init(ADDRESS)
        self.gcs = GcsClient(address=ADDRESS)

    async def add(self, gpus, name=""):
        return await asyncio.to_thread(self._start, name, str(gpus), "--num-cpus=1", f"--num-gpus={gpus}")

    async def deliver(self):
        instance = self.ordered.pop(0)
        await self.add(instance.node_type, instance.cloud_instance_id)

    def _start(self, name, kind, *flags):
        with mock.patch.dict(os.environ, RAY_CLOUD_INSTANCE_ID=name, RAY_NODE_TYPE_NAME=kind):
            return self._nodes.add(*flags)

    @asynccontextmanager
    async def autoscaling(self, *sizes):
        types = {str(size): {"resources": {"CPU": 1, "GPU": size}, "max_workers": 8} for size in sizes}
        types["head"] = {"resources": {}, "max_workers": 0}
        provider = {"type": "kuberay", "namespace": "test", "disable_node_updaters": True}
        settings = {"cluster_name": "test", "provider": provider, "max_workers": 8, "upscaling_speed": 100}
        settings["available_node_types"] = {name: it | {"node_config": {}} for name, it in types.items()}
        config = AutoscalingConfig(
            settings | {"head_node_type": "head", "cluster_synced_files": []}, skip_content_hash=True
        )
        reader = SimpleNamespace(get_cached_autoscaling_config=lambda: config, refresh_cached_autoscaling_config=int)
        with mock.patch("ray.autoscaler.v2.autoscaler.KubeRayProvider", return_value=self):
            autoscaler = Autoscaler("test", reader, self.gcs)

        async def run():
            while True:
                self.gcs.report_autoscaling_state(autoscaler.update_autoscaling_state().SerializeToString())
                await asyncio.sleep(1)

        task = asyncio.create_task(run())
        await asyncio.sleep(1.5)
        yield
        assert task.cancel(), task.exception()

    def launch(self, shape, request_id):
        for kind in Counter(shape).elements():
            name = f"machine-{len(self._instances)}"
            self._instances[name] = CloudInstance(name, kind, NodeKind.WORKER, True, request_id)
            self.ordered.append(self._instances[name])

    def terminate(self, ids, request_id):
        raise AssertionError(ids)

    def get_non_terminated(self):
        return dict(self._instances)

    def poll_errors(self):
        return []

    async def orders(self, count):
        async with asyncio.timeout(60):
            while len(self.ordered) < count:  # noqa: ASYNC110
                await asyncio.sleep(0.2)
        await asyncio.sleep(3)  # For any that it should not order.
        return [int(instance.node_type) for instance in self.ordered]


class Request:
    """Workers of those roles, whose places are being reserved."""

    def __init__(self, roles, prefill=1, decode=1, timeout_s=120):
        sizes = {"prefill_tensor_parallel_size": prefill, "decode_tensor_parallel_size": decode}
        config = ServeConfig(model="m", ray_address=ADDRESS, placement_timeout_s=timeout_s, **sizes)
        self.places = Places(config, 1)
        self.workers = [Member(f"{role}{at}", role, devices=config.devices_of(role)) for at, role in enumerate(roles)]
        self._timeout_s = timeout_s
        self.reserve()

    def reserve(self):
        self._task = asyncio.create_task(self.places.reserve(self.workers, self._timeout_s, print))

    async def nodes(self):
        """Each worker's."""
        await self._task
        tables = (ray.util.placement_group_table(self.places.groups[worker.id]) for worker in self.workers)
        return [set(table["bundles_to_node_id"].values()) for table in tables]

    async def spans(self):
        return list(map(len, await self.nodes()))

    async def release(self):
        for worker in self.workers:
            self.places.release(worker)
        await asyncio.sleep(2)


async def workers_stay_whole_on_nodes_that_come_late(cloud):
    """With no autoscaler to ask. Two nodes of three GPUs have the sum for three workers of two, and room for two."""
    request = Request(["decode"] * 3, decode=2)
    for gpus in (3, 3, 2):
        await cloud.add(gpus)
        await asyncio.sleep(2)
    assert (spans := await request.spans()) == [1, 1, 1], spans


async def small_workers_make_way_for_large_ones(cloud):
    """Both small ones on the first node would leave room for only one large one."""
    await cloud.add(6)
    others = [ray.util.placement_group([{"GPU": gpus}]) for gpus in (1, 2)]
    assert all(group.wait(30) for group in others)
    request = Request(["prefill", "prefill", "decode", "decode"], prefill=2, decode=4, timeout_s=60)
    for group in others:  # Room comes free in pieces that only the small ones fit.
        await asyncio.sleep(2)
        ray.util.remove_placement_group(group)
    await cloud.add(6)
    assert (spans := await request.spans()) == [1, 1, 1, 1], spans


async def the_autoscaler_is_asked_for_nodes_that_hold_a_whole_worker(cloud):
    async with cloud.autoscaling(1, 3):
        request = Request(["decode"] * 2, decode=2)
        assert (orders := await cloud.orders(2)) == [3, 3], orders
        await cloud.add(1), await cloud.add(1)  # Another job's, which have room for a worker in halves.
        await cloud.deliver(), await cloud.deliver()
        assert await request.spans() == [1, 1]


async def a_worker_larger_than_any_node_drives_the_autoscaler_and_spans(cloud):
    async with cloud.autoscaling(2):
        request = Request(["decode"], decode=4)
        assert await cloud.orders(2) == [2, 2]
        await cloud.deliver(), await cloud.deliver()
        assert await request.spans() == [2] and not cloud.ordered


async def a_draining_node_is_no_room(cloud):
    await cloud.add(4)
    single = Request(["prefill"], timeout_s=0)
    ((large,),) = await single.nodes()
    await cloud.add(1), await cloud.add(1)
    assert cloud.gcs.drain_node(large, DRAIN_NODE_REASON_PREEMPTION, "test", 2**62)[0]
    with pytest.raises(LostError, match="draining"):
        await asyncio.wait_for(single.places.watch(single.workers[0]), 20)

    pair = Request(["decode"], decode=2, timeout_s=0)
    (nodes,) = await pair.nodes()
    assert len(nodes) == 2 and large not in nodes

    single.reserve()  # As for a restart.
    with pytest.raises(StartupError, match="have 2 GPU in all"):
        await single.nodes()
    await pair.release()
    single.reserve()
    assert await single.nodes() != [{large}]


SCENES = [
    workers_stay_whole_on_nodes_that_come_late,
    small_workers_make_way_for_large_ones,
    the_autoscaler_is_asked_for_nodes_that_hold_a_whole_worker,
    a_worker_larger_than_any_node_drives_the_autoscaler_and_spans,
    a_draining_node_is_no_room,
]


@pytest.mark.parametrize("scene", [scene.__name__ for scene in SCENES])
def test_placement(scene):
    """In a process of its own, since Ray keeps its first token and its threads' network."""
    subprocess.run([sys.executable, "-m", "tests.slow.test_placement", scene], check=True)


if __name__ == "__main__":
    with ray_nodes() as ray_cluster:
        try:
            asyncio.run(asyncio.wait_for(globals()[sys.argv[1]](Cloud(ray_cluster)), 600))
        finally:
            ray.shutdown()
