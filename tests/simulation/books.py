"""Looks inside the workers and the routers, to say who holds what."""

from itertools import chain

from kvrelay.workers.engine.sequence import NO_ROW


def phase(cluster, state):
    """Where a request is, in truth."""
    if state.route is None:
        return "with no worker"
    engine, key = cluster.workers[state.route.decode.member.address].engine, state.request.key
    if (stream := engine._streams.get(key)) is None:
        return "on the wire"
    if pull := engine._importer._imports.get(key):
        return "transferring" if pull.open_reads else "confirming" if pull.all_offered else "prefilling remotely"
    sequence = stream.sequence
    if sequence in engine._compiling:
        return "compiling"
    if sequence in engine._grammar_waits.tokens:
        return "waiting for its grammar"
    if not sequence.blocks:
        return "queued"
    if sequence.row == NO_ROW:
        return "suspended"
    return "decoding" if sequence.num_output and sequence.num_computed == len(sequence.tokens) - 1 else "prefilling"


def is_full(worker):
    """The first request of a queue lacks blocks."""
    scheduler = worker.engine.scheduler
    firsts = scheduler.waiting[:1] + scheduler.queues.waiting_imports[:1]
    return any(len(first.tokens) > worker.pool.num_free * scheduler.block_size for first in firsts)


def _sequences(engine):
    it = engine.scheduler.queues
    queued = chain(it.running, it.suspended, it.importing, it.waiting, it.waiting_imports)
    return [*queued, *engine._compiling, *engine._grammar_waits.tokens, *engine.isolation.waiting]


def remains(worker, request_id, cancelled_by):
    """What a worker still has of a request, but for open reads and steps that were scheduled by `cancelled_by`."""
    engine, scheduler = worker.engine, worker.engine.scheduler
    sequences = _sequences(engine)
    stepping = [sequence for step in scheduler.in_flight for sequence in step.sequences]
    later = [it.step for it, at in zip(scheduler.in_flight, worker.scheduled_at, strict=True) if at > cancelled_by]
    keys = {
        "a stream": engine._streams,
        "a prefill": engine._prefills,
        "a lease": engine._exporter._leases,
        "an import": engine._importer._imports,
        "a sequence": [sequence.request.key for sequence in sequences],
        "a later step": [chunk.request.key for step in later for chunk in step],
    }
    found = [what for what, held in keys.items() if any(key[0] == request_id for key in held)]
    holders = chain(sequences, stepping, engine._exporter._leases.values())
    owned = {*chain(*(holder.blocks for holder in holders), *(read.local for read in worker.reads.values()))}
    if orphans := worker.pool.pinned - owned:
        found.append(f"blocks {sorted(orphans)}, which nothing holds")
    return found


def imbalances(cluster):
    """All that should not be there, once there are no requests and no faults."""
    workers = {worker.address: worker for worker in cluster.live_workers()}
    if sorted(worker.seat for worker in workers.values()) != sorted(cluster.scenario.roles):
        yield f"the workers are {list(workers)}"
    for worker in workers.values():
        yield from _leftovers(worker.name, _of_worker(worker, cluster))
    for frontend in cluster.frontends.values():
        yield from _leftovers(frontend.name, _of_router(frontend.dispatcher, workers))


def _leftovers(name, books):
    return (f"{name} has {what}" for what, left in books.items() if left)


def _of_worker(worker, cluster):
    engine, scheduler, connections = worker.engine, worker.engine.scheduler, cluster.network.connections
    worker.pool.check()
    return {
        "pinned blocks": worker.pool.num_pinned,
        "streams": engine._streams,
        "prefills": engine._prefills,
        "sequences": _sequences(engine) or scheduler.in_flight or scheduler.queues._groups,
        "a backlog": any(scheduler.backlog()),
        "lost rows": len(scheduler.queues.free_rows) != scheduler.max_num_seqs,
        "leases": engine._exporter._leases,
        "imports": engine._importer._imports,
        "reads": engine._importer._reads,
        "a dead frontend": worker.publisher._frontends.keys() - connections.keys(),
        "forgotten a live frontend": len(worker.publisher._frontends) < len(cluster.frontends),
        "a dead peer's mappings": any(not cluster.workers[p.address].alive for p in engine._importer._endpoints),
    }


def _of_router(dispatcher, workers):
    fleet, index = dispatcher.fleet, dispatcher.fleet.index
    views = fleet.workers.values()
    if {view.member.address for view in chain(*fleet.open.values())} != workers.keys():
        return {"a wrong list of workers": True}
    holders = {}
    for view in views:
        for block_hash in workers[view.member.address].pool.block_hashes:
            holders[block_hash] = holders.get(block_hash, 0) | 1 << view.slot
    return {
        "request states": dispatcher.states or dispatcher._queued,
        "bookings": any(index._booked) or any(view.unreported for view in views),
        "a load that is not there": any(
            view.requests or view.backlog_tokens or view.free_blocks != view.status.total_blocks for view in views
        ),
        "an index that differs from the caches": index._holders != holders,
        "an index that awaits a snapshot": any(view.event_number is None for view in views),
        "slots of dead workers": len(index._stored) - len(index._free_slots) != len(views),
    }
