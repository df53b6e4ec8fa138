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
from kvrelay.core.protocol.membership import Member, Role
from kvrelay.deploy.runtime.health import LostError
from kvrelay.deploy.runtime.ray_internals import autoscaler_report, draining_nodes, may_bring_node
from kvrelay.deploy.runtime.resource_requests import Node, ResourceRequest

_GRACE_S = 3.0  # Ray takes a moment to see that resources have come free.
_VERDICT_S = 20.0  # The autoscaler looks every 5 s. One that has died leaves its last report behind.
_HINT = "If an autoscaler is to add nodes, give it time with --placement-timeout-s."


class Places:
    def __init__(self, config: ServeConfig, gpu_share: float) -> None:
        self._config = config
        self._gpu_share = gpu_share
        self.groups = _find_groups(config.name)  # By worker id.

    def request_for(self, role: Role) -> ResourceRequest:
        return ResourceRequest.of(self._config, role, self._gpu_share)

    def may_switch(self, worker: Member, role: Role) -> bool:
        """Whether it could have been placed where it is, had it started in that role, and its engine can switch."""
        if not self._config.abilities.changes_role:
            return False
        had, wanted = self.request_for(worker.role), self.request_for(role)
        if (had.devices, had.resources) != (wanted.devices, wanted.resources):
            return False
        if had.labels == wanted.labels:
            return True
        nodes = usable_nodes()
        held = [nodes.get(node_id) for node_id in self.nodes_of(worker)]
        return bool(held) and all(node and wanted.admits(node) for node in held)

    async def reserve(
        self,
        workers: Sequence[Member],
        patience_s: float,
        report: Callable[[str], object],
        is_room_coming: Callable[[], bool] = lambda: False,
    ) -> None:
        """Returns when all have their devices. It reports what is missing, and raises that after `patience_s`."""
        asked = [it for it in workers if not self._is_placed(it) or self.nodes_of(it) & draining_nodes()]
        asked.sort(key=lambda it: -it.devices)  # If small ones came first, no whole node might be left.
        began = refused_since = time.monotonic()
        for worker in asked:
            self.release(worker)  # Ray would move only the ranks that lost their node, and so split the group.
        repacked_on: set[str] = set()
        while waiting := self._review(asked, time.monotonic() - began):
            refused = all(table["stats"]["scheduling_state"] != "QUEUED" for _, table in waiting)
            if is_room_coming() or not refused:
                refused_since = time.monotonic()
            if (waited_s := time.monotonic() - refused_since - _GRACE_S) > 0:
                nodes, counts = usable_nodes(), Counter(worker.role for worker, _ in waiting)
                if nodes.keys() != repacked_on and await self._repack(asked, waiting[0][0], list(nodes.values())):
                    repacked_on, refused_since = set(nodes), time.monotonic()
                    continue
                shortage = " ".join(
                    self.request_for(role).shortage(role, count, list(nodes.values())) for role, count in counts.items()
                )
                if waited_s > patience_s:
                    needs_hint = self._config.ray_address and not patience_s
                    raise StartupError(f"{shortage} {_HINT}" if needs_hint else shortage)
                report(shortage)
            await asyncio.sleep(0.5 if waited_s > 0 else 0.05)

    async def check_frontends(self) -> None:
        """They take no resources, so all that they can lack is a node with their labels."""
        labels, deadline = self._config.frontend_labels, time.monotonic() + self._config.placement_timeout_s
        while not any(map(ResourceRequest(1, {}, labels).admits, usable_nodes().values())):
            if time.monotonic() >= deadline:
                raise StartupError("The frontends have no place: no node has the labels of --frontend-labels.")
            await asyncio.sleep(0.5)

    async def watch(self, worker: Member) -> None:
        """Raises when its place is gone. An actor that is still to start there would wait in silence."""
        while self._is_placed(worker):
            if self.nodes_of(worker) & draining_nodes():
                raise LostError("its node is draining")
            await asyncio.sleep(1)
        raise LostError("its node was lost")

    def bundles_of(self, worker: Member) -> list[tuple[str, dict[str, float]]]:
        """For each device that it holds: the node's id, and the resources."""
        table = self._table(worker) if worker.id in self.groups else {"bundles_to_node_id": {}}
        return [(node, table["bundles"][index]) for index, node in table["bundles_to_node_id"].items() if node]

    def release(self, worker: Member) -> None:
        """Ray kills the actors in it."""
        if group := self.groups.pop(worker.id, None):
            ray.util.remove_placement_group(group)

    def _review(self, workers: Sequence[Member], waited_s: float) -> list[tuple[Member, dict[str, Any]]]:
        """Requests each group by the strategy that suits the current nodes. Returns who waits, with its table."""
        tables = {it.id: self._table(it) for it in workers if it.id in self.groups}
        large = any(it.devices > 1 for it in workers)
        # The nodes are read last, so that they include any that a group is on or that the autoscaler has started.
        autoscaler = autoscaler_report() if large and self._config.placement_timeout_s else None
        nodes = list(usable_nodes().values()) if large else []
        fits = {role: self.request_for(role).fits_one_of(nodes) for role in {it.role for it in workers}}
        patient = waited_s < min(_VERDICT_S, self._config.placement_timeout_s / 2)
        waiting = []
        for worker in workers:
            table = tables.get(worker.id, {})
            whole = worker.devices == 1 or fits[worker.role]
            if table.get("state") == "CREATED" and not (whole and len(set(table["bundles_to_node_id"].values())) > 1):
                continue
            # Asked for single devices, the autoscaler might start small nodes although it could start a large one.
            if not whole and autoscaler and table.get("strategy") != "PACK":
                whole = may_bring_node(autoscaler, table.get("placement_group_id"), patient=patient)
            if (strategy := "STRICT_PACK" if whole else "PACK") != table.get("strategy"):
                self._create_group(worker, strategy)
                table = self._table(worker)
            waiting.append((worker, table))
        return waiting

    async def _repack(self, workers: Sequence[Member], stuck: Member, nodes: Sequence[Node]) -> bool:
        """Gives the large workers the first choice again, since Ray serves waiting groups in no fixed order.

        Says whether that was worth trying. The next review asks for the small ones' places.
        """
        small = [it for it in workers if it.devices < stuck.devices]
        large_fit = self.request_for(stuck.role).count_whole(nodes) >= len(workers) - len(small)
        if not (large_fit and any(map(self._is_placed, small))):
            return False
        for worker in small:
            self.release(worker)
        await asyncio.sleep(_GRACE_S)
        return True

    def _create_group(self, worker: Member, strategy: str) -> None:
        self.release(worker)
        request = self.request_for(worker.role)
        try:
            self.groups[worker.id] = ray.util.placement_group(
                [request.resources] * request.devices,
                strategy=strategy,
                name=_prefix(self._config.name) + worker.id,
                lifetime="detached",
                bundle_label_selector=[request.labels] * request.devices if request.labels else None,
            )
        except ValueError as error:
            raise StartupError(f"Ray refuses --{worker.role}-resources or --{worker.role}-labels: {error}") from None

    def _is_placed(self, worker: Member) -> bool:
        return worker.id in self.groups and self._table(worker)["state"] == "CREATED"

    def nodes_of(self, worker: Member) -> set[str]:
        """The ids of the nodes that hold its placement group."""
        return set(self._table(worker)["bundles_to_node_id"].values()) if worker.id in self.groups else set()

    def _table(self, worker: Member) -> dict[str, Any]:
        return dict(ray.util.placement_group_table(self.groups[worker.id]))


def choose_gpu_share(config: ServeConfig) -> float:
    """A GPU each. Only on a private Ray with too few do workers share them, as evenly as they can."""
    if config.device == "cpu" or not config.abilities.uses_devices:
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


def usable_nodes() -> dict[str, Node]:
    draining = draining_nodes()
    alive = (node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in draining)
    return {node["NodeID"]: Node(node["NodeManagerAddress"], node["Resources"], node["Labels"]) for node in alive}


def _prefix(name: str) -> str:
    return f"kvrelay/{name}/"
