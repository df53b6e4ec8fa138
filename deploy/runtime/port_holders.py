"""Holds the direct frontends' port on the nodes of an existing Ray.

Actors do it, since the frontends may be on other nodes than the command, and only sockets of one user can share a port.
"""

import time
from contextlib import ExitStack
from typing import Any

import ray

from kvrelay.core.errors import StartupError
from kvrelay.core.ports import CAN_HOLD, hold
from kvrelay.deploy.launch.launch_config import LaunchConfig
from kvrelay.deploy.runtime.launcher import Launcher, describe, remove_members, this_node
from kvrelay.deploy.runtime.resource_requests import Node, ResourceRequest
from kvrelay.deploy.runtime.roster import Roster

_LEAVING_S = 8.0  # For a killed keeper's frontends to leave the port. Ray gives an actor 5 s to end.


class PortHolder:
    def hold(self, host: str, port: int, shared: bool, beside_ours: bool) -> StartupError | None:
        self._held, deadline = ExitStack(), time.monotonic() + _LEAVING_S
        while True:
            try:
                self._held.enter_context(hold(host, port, shared=shared, beside_ours=beside_ours))
            except StartupError as error:
                if time.monotonic() >= deadline:
                    return error
                time.sleep(0.1)
            else:
                if not CAN_HOLD:
                    self._held.close()
                return None


def hold_for_frontends(launch: LaunchConfig) -> list[Any]:
    """On each node that may get one. Call it as the cluster's keeper. The port is held while the result is kept."""
    config, adopted = launch.config, set()
    if (roster := Roster.load(config)) and not roster.closing:
        launcher = Launcher(roster)
        adopted = {entry.node for entry in roster.frontends if launcher.find(entry)}
    else:
        remove_members(config.name)  # The controller would, but a killed keeper's frontends may have the port.
    request = ResourceRequest(1, {}, config.frontend_labels or this_node())
    nodes = [node for node in ray.nodes() if node["Alive"] and request.admits(Node("", {}, node["Labels"]))]
    ids = {node["NodeManagerAddress"]: node["NodeID"] for node in nodes}  # One machine may run several nodes.
    kind: Any = ray.remote(num_cpus=0)(PortHolder)
    holders = {address: kind.options(label_selector={"ray.io/node-id": it}).remote() for address, it in ids.items()}
    port = config.host, config.port, config.frontends > 1
    calls = {address: it.hold.remote(*port, address in adopted) for address, it in holders.items()}
    for address, call in calls.items():
        try:
            refusal = ray.get(call)
        except ray.exceptions.RayError as error:
            refusal = f"The port cannot be checked: {describe(error)}."
        if refusal:
            raise StartupError(f"On the node {address}: {refusal}")
    return list(holders.values())
