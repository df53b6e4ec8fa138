"""Reserves each worker's devices, as a placement group that outlasts its restarts and drives Ray's autoscaler."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup

from kvrelay.core.config import ServeConfig
from kvrelay.core.errors import StartupError
from kvrelay.core.wire import Member, Role
from kvrelay.deploy.health import LostError
from kvrelay.deploy.needs import Needs, Node

_GRACE_S = 3.0  # Ray takes a moment to see that resources have come free.
_HINT = "If an autoscaler is to add nodes, give it time with --placement-timeout-s."


class Places:
    def __init__(self, config: ServeConfig, gpu_share: float) -> None:
        self._config = config
        self._gpu_share = gpu_share
        self.groups = _find_groups(config.name)  # By worker id.

    def needs(self, role: Role) -> Needs:
        return Needs.of(self._config, role, self._gpu_share)

    def may_switch(self, worker: Member, role: Role) -> bool:
        """Whether it could have been placed where it is, had it started in that role."""
        had, wanted = self.needs(worker.role), self.needs(role)
        if (had.devices, had.resources) != (wanted.devices, wanted.resources):
            return False
        if had.labels == wanted.labels:
            return True
        table = ray.util.placement_group_table(self.groups[worker.id]) if worker.id in self.groups else {}
        nodes = _nodes()
        held = [nodes.get(node_id) for node_id in table.get("bundles_to_node_id", {}).values()]
        return bool(held) and all(node and wanted.admits(node) for node in held)

    async def reserve(
        self,
        workers: Sequence[Member],
        patience_s: float,
        report: Callable[[str], object],
        is_room_coming: Callable[[], bool] = lambda: False,
    ) -> None:
        """Returns when all have their devices. Meanwhile it reports what is missing, and in the end raises that."""
        for worker in sorted(workers, key=lambda it: -it.devices):  # Small ones first would break the nodes up.
            self._request(worker)
        refused_since = time.monotonic()
        while waiting := [(it, table) for it in workers if (table := self._table(it))["state"] != "CREATED"]:
            refused = all(table["stats"]["scheduling_state"] != "QUEUED" for _, table in waiting)
            if is_room_coming() or not refused:
                refused_since = time.monotonic()
            if (waited_s := time.monotonic() - refused_since - _GRACE_S) > 0:
                nodes, counts = list(_nodes().values()), Counter(worker.role for worker, _ in waiting)
                shortage = " ".join(self.needs(role).shortage(role, count, nodes) for role, count in counts.items())
                if waited_s > patience_s:
                    raise StartupError(
                        shortage if patience_s or not self._config.ray_address else f"{shortage} {_HINT}"
                    )
                report(shortage)
            await asyncio.sleep(0.5 if waited_s > 0 else 0.02)

    async def check_frontends(self) -> None:
        """They take no resources, so all that they can lack is a node with their labels."""
        labels, deadline = self._config.frontend_labels, time.monotonic() + self._config.placement_timeout_s
        while not any(map(Needs(1, {}, labels).admits, _nodes().values())):
            if time.monotonic() >= deadline:
                raise StartupError("The frontends have no place: no node has the labels of --frontend-labels.")
            await asyncio.sleep(0.5)

    async def watch(self, worker: Member) -> None:
        """Raises when its place is gone. An actor that is still to start there would wait in silence."""
        while self._table(worker)["state"] == "CREATED":  # noqa: ASYNC110
            await asyncio.sleep(1)
        raise LostError("its node was lost")

    def release(self, worker: Member) -> None:
        """Ray kills the actors in it."""
        if group := self.groups.pop(worker.id, None):
            ray.util.remove_placement_group(group)

    def _request(self, worker: Member) -> None:
        if worker.id in self.groups and self._table(worker)["state"] == "CREATED":
            return
        self.release(worker)  # Ray would move only the ranks that lost their node, and so split the group.
        needs = self.needs(worker.role)
        try:
            self.groups[worker.id] = ray.util.placement_group(
                [needs.resources] * needs.devices,
                strategy="STRICT_PACK" if needs.fits_one_of(list(_nodes().values())) else "PACK",
                name=_prefix(self._config.name) + worker.id,
                lifetime="detached",
                bundle_label_selector=[needs.labels] * needs.devices if needs.labels else None,
            )
        except ValueError as error:
            raise StartupError(f"Ray refuses --{worker.role}-resources or --{worker.role}-labels: {error}") from None

    def _table(self, worker: Member) -> dict[str, Any]:
        return dict(ray.util.placement_group_table(self.groups[worker.id]))


def choose_gpu_share(config: ServeConfig) -> float:
    """A GPU each. Only on a private Ray with too few do workers share them, as evenly as they can."""
    if config.device == "cpu" or config.engine == "sim":
        return 0
    gpus = ray.cluster_resources().get("GPU", 0)
    if config.ray_address:
        return 1 if gpus or config.device == "cuda" else 0
    if gpus and max(config.devices_of("prefill"), config.devices_of("decode")) > 1:
        return 1  # NCCL refuses two ranks on one GPU.
    return math.floor(1e4 / math.ceil(config.count_devices(config.prefill, config.decode) / gpus)) / 1e4 if gpus else 0


def release_all(name: str) -> None:
    for group in _find_groups(name).values():
        ray.util.remove_placement_group(group)


def _find_groups(name: str) -> dict[str, PlacementGroup]:
    """By their table, because a look-up by name sees only the caller's namespace."""
    return {
        table["name"].removeprefix(_prefix(name)): PlacementGroup(ray.PlacementGroupID.from_hex(group_id))
        for group_id, table in ray.util.placement_group_table().items()
        if table["name"].startswith(_prefix(name)) and table["state"] != "REMOVED"
    }


def _nodes() -> dict[str, Node]:
    alive = (node for node in ray.nodes() if node["Alive"])
    return {node["NodeID"]: Node(node["NodeManagerAddress"], node["Resources"], node["Labels"]) for node in alive}


def _prefix(name: str) -> str:
    return f"kvrelay/{name}/"
