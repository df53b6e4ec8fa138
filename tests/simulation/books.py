"""Looks inside the workers and the routers, to say who holds what."""

from collections import defaultdict
from itertools import chain


def phase(cluster, state):
    """Where a request is, in truth."""
    if state.route is None:
        return "with no worker"
    worker, key = cluster.workers[state.route.decode.address], state.request.key
    if (stream := worker.engine._streams.get(key)) is None:
        return "on the wire"
    return worker.books.phase(worker, stream.sequence)


def imbalances(cluster):
    """All that should not be there, once there are no requests and no faults."""
    workers = {worker.address: worker for worker in cluster.live_workers()}
    if sorted(it.seat for it in workers.values() if it is it.ranks[0]) != sorted(cluster.scenario.roles):
        yield f"the workers are {list(workers)}"
    for worker in workers.values():
        yield from _leftovers(worker.name, _of_worker(worker, cluster))
    for frontend in cluster.frontends.values():
        yield from _leftovers(frontend.name, _of_router(frontend.dispatcher, workers))


def _leftovers(name, books):
    return (f"{name} has {what}" for what, left in books.items() if left)


def _of_worker(worker, cluster):
    engine, frontends = worker.engine, worker.publisher._frontends
    worker.pool.check()
    return worker.books.leftovers(worker) | {
        "pinned blocks": worker.pool.num_pinned,
        "streams": engine._streams,
        "prefills": engine._prefills,
        "leases": engine._exporter._leases,
        "imports": worker.importer._imports,
        "reads": worker.importer._reads,
        "a dead frontend": frontends.keys() - cluster.network.connections.keys(),
        "forgotten a live frontend": len(frontends) < len(cluster.frontends),
        "a dead peer's mappings": any(not cluster.workers[p.address].alive for p in worker.importer._endpoints),
    }


def _of_router(dispatcher, workers):
    fleet, index = dispatcher.fleet, dispatcher.fleet.index
    views = fleet.workers.values()
    if {view.address for view in chain(*fleet.open.values())} != workers.keys():
        return {"a wrong list of workers": True}
    holders = defaultdict(lambda: [0, 0, 0])
    for view in views:
        worker = workers[view.address]
        for tier, block_hashes in enumerate(worker.books.announced(worker)):
            for block_hash in block_hashes:
                holders[block_hash][tier] |= 1 << view.slot
    is_right = len(index) == len(holders) and all(index.holders(key) == tuple(it) for key, it in holders.items())
    return {
        "request states": dispatcher.states or dispatcher._queued,
        "bookings": any(index._booked) or index._bookers or any(view.unreported for view in views),
        "a load that is not there": any(
            view.requests or view.backlog_tokens or view.free_blocks != view.status.total_blocks for view in views
        ),
        "an index that differs from the caches": not is_right,
        "an index that awaits a snapshot": any(view.event_number is None for view in views),
        "slots of dead workers": len(index._booked) - len(index._free_slots) != len(views),
    }
