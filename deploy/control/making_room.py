"""Which old workers must go, so that a new one has a place."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from kvrelay.core.errors import StartupError
from kvrelay.deploy.launch.ram_check import lack_of_memory
from kvrelay.deploy.runtime.launcher import Launcher
from kvrelay.deploy.runtime.placement import usable_nodes
from kvrelay.deploy.runtime.ray_internals import free_resources
from kvrelay.deploy.runtime.resource_requests import Node, ResourceRequest
from kvrelay.deploy.runtime.roster import Roster, WorkerEntry, is_serving

Bundles = Sequence[tuple[str, Mapping[str, float]]]  # For each of a worker's devices: the node's id, and what it holds.


async def make_room(
    entry: WorkerEntry, old: list[WorkerEntry], launcher: Launcher, roster: Roster
) -> list[WorkerEntry]:
    """None of `old` if there is spare room, or if their going would not help. The earlier ones are preferred."""
    places = launcher.places(entry.worker_set)
    # Ray counts neither a machine's memory nor a GPU's, which the workers that share it have divided up.
    shares_gpu = 0 < roster.sets[entry.worker_set].gpu_share < 1
    serving = [it for it in roster.workers if is_serving(it)]
    if not (roster.launch.is_private and (shares_gpu or lack_of_memory(serving, 1))):
        with suppress(StartupError):
            await places.reserve([entry], 0, lambda _: None)
            return []
    held = {it.id: launcher.places(it.worker_set).bundles_of(it) for it in old}
    victims = choose_victims(places.request_for(entry.role), usable_nodes(), free_resources(), held)
    return [it for it in old if it.id in victims]


def choose_victims(
    request: ResourceRequest,
    nodes: Mapping[str, Node],
    free: Mapping[str, Mapping[str, float]],
    held: Mapping[str, Bundles],
) -> list[str]:
    """The fewest of the workers in `held` that leave room, on one node if one is large enough."""

    def clear(ids: list[str]) -> list[str]:
        left, victims = {it: Counter(free.get(it, {})) for it in ids}, []
        for worker, bundles in held.items():
            if here := [(node, resources) for node, resources in bundles if node in left]:
                victims.append(worker)
                for node, resources in here:
                    left[node].update(resources)
                if sum(request.devices_on(replace(nodes[it], resources=left[it])) for it in ids) >= request.devices:
                    return victims
        return []

    useful = [name for name, node in nodes.items() if request.devices_on(node)]
    options = map(clear, [[it] for it in useful] if request.fits_one_of(list(nodes.values())) else [useful])
    return min(filter(None, options), key=lambda it: (len(it), list(held).index(it[0])), default=[])
