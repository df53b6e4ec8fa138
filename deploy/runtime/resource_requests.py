"""A worker's resource request to Ray, and the message for a cluster that cannot meet it."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol.membership import Role

_TOKEN_CPU = 0.001  # Keeps a worker off the nodes that offer no CPU, as a head does.


@dataclass(frozen=True, slots=True)
class Node:
    address: str
    resources: Mapping[str, float]  # In all, used or not.
    labels: Mapping[str, str]


@dataclass(frozen=True, slots=True)
class ResourceRequest:
    devices: int
    resources: dict[str, float]  # For each device.
    labels: dict[str, str]  # A label selector of Ray's.

    @classmethod
    def of(cls, config: ServeConfig, role: Role, gpu_share: float) -> "ResourceRequest":
        """On a cluster, a worker that computes on CPUs takes one, so that they spread over the nodes."""
        takes_cpu = config.ray_address is not None and config.abilities.uses_devices and not gpu_share
        resources = ({"GPU": gpu_share} if gpu_share else {}) | {"CPU": 1 if takes_cpu else _TOKEN_CPU}
        if role == "prefill":
            return cls(config.devices_of(role), resources | config.prefill_resources, config.prefill_labels)
        return cls(config.devices_of(role), resources | config.decode_resources, config.decode_labels)

    def admits(self, node: Node) -> bool:
        return all(_selects(wanted, node.labels.get(key)) for key, wanted in self.labels.items())

    def fits_one_of(self, nodes: Sequence[Node]) -> bool:
        return self.count_whole(nodes) > 0

    def count_whole(self, nodes: Sequence[Node]) -> int:
        """How many such workers the nodes would hold if they were empty, with none split."""
        return sum(self.devices_on(node) // self.devices for node in nodes)

    def shortage(self, role: Role, count: int, nodes: Sequence[Node]) -> str:
        """Says why that many workers have no place."""
        admitted = list(filter(self.admits, nodes))
        named = [name for name, amount in self.resources.items() if (name, amount) != ("CPU", _TOKEN_CPU)] or ["CPU"]
        wanted = _amounts({name: self.resources[name] * self.devices for name in named})
        where = " on nodes with " + ",".join(map("=".join, self.labels.items())) if self.labels else ""
        problem = f"{count} {role} worker(s) have no place. Each needs {wanted}{where}."
        if not admitted:
            return f"{problem} None of the cluster's {len(nodes)} node(s) has those labels."
        totals = _amounts({name: sum(node.resources.get(name, 0) for node in admitted) for name in named})
        taken = ", and too much of that is taken" if sum(map(self.devices_on, admitted)) >= self.devices else ""
        return f"{problem} The {len(admitted)} {'such ' * bool(where)}node(s) have {totals} in all{taken}."

    def devices_on(self, node: Node) -> int:
        room = min(node.resources.get(name, 0) / amount for name, amount in self.resources.items())
        return int(room + 1e-9) if self.admits(node) else 0


def _selects(wanted: str, value: str | None) -> bool:
    """Ray's four forms: `a`, `!a`, `in(a,b)` and `!in(a,b)`."""
    plain = wanted.removeprefix("!")
    choices = listed[1].split(",") if (listed := re.fullmatch(r"in\((.*)\)", plain)) else [plain]
    return (value in [choice.strip() for choice in choices]) == (plain == wanted)


def _amounts(resources: Mapping[str, float]) -> str:
    return " and ".join(f"{amount:g} {name}" for name, amount in resources.items())
