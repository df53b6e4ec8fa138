"""Looks inside a worker of the native engine."""

from itertools import chain

from kvrelay.workers.engine.sequence import NO_ROW
from kvrelay.workers.engine.tiers.copies import ToDevice


def phase(worker, sequence):
    engine = worker.engine
    if fetch := engine._fetches._open.get(sequence.request.key):
        return "loading" if fetch.load else "pulling"
    if pull := engine._importer._imports.get(sequence.request.key):
        return "transferring" if pull.open_reads else "confirming" if pull.all_offered else "prefilling remotely"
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
    return any(scheduler.cache.most_blocks(len(first.tokens)) > worker.pool.num_free for first in firsts)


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
        "a fetch": [*engine._fetches._open, *engine._donor._loading, *engine._donor._awaited],
        "a sequence": [sequence.request.key for sequence in sequences],
        "a later step": [chunk.request.key for step in later for chunk in step],
    }
    found = [what for what, held in keys.items() if any(key[0] == request_id for key in held)]
    holders = chain(sequences, stepping, engine._exporter._leases.values())
    owned = {*chain(*(holder.blocks for holder in holders), *(read.local for read in worker.reads.values()))}
    owned |= {*chain(*(it.held for _, it in engine._donor._loading.values()))}
    owned |= {*chain(*(it.blocks for it in engine._donor._awaited.values()))}
    owned |= {*chain(*(copy.blocks for copy in worker.tiers.open.values() if isinstance(copy, ToDevice)))}
    owned |= {*chain(*map(worker.pool.whole, owned))}
    if orphans := worker.pool.pinned - owned:
        found.append(f"blocks {sorted(orphans)}, which nothing holds")
    return found


def leftovers(worker):
    engine, scheduler = worker.engine, worker.engine.scheduler
    return _tier_leftovers(worker) | {
        "fetches": engine._fetches._open or engine._donor._loading or engine._donor.is_awaited(),
        "blocks that are being released": scheduler._admission.releasing,
        "sequences": _sequences(worker.engine) or scheduler.in_flight or scheduler.queues._groups,
        "sequences with adapters or images": scheduler._dependent,
        "drafters": worker.drafters,
        "a backlog": any(scheduler.backlog()),
        "lost rows": len(scheduler.queues.free_rows) != scheduler.max_num_seqs,
    }


def _tier_leftovers(worker):
    if (tiers := worker.engine.tiers) is None:
        return {}
    tiers.host.slots.check()
    sizes, loads, disk = worker.tiers.sizes, tiers.loads, tiers.disk
    return {
        "open copies": len(tiers.copies) or loads._on_disk or loads._in_memory,
        "pinned slots": tiers.host.slots.num_pinned,
        "lost slots": len(loads._free_slots) != 2 * sizes.batch_blocks * bool(sizes.disk_blocks),
        "files that are in no book": worker.tiers.files.keys() - disk.sizes.keys() - {it.key for it in disk._dropped},
        "a wrong count of its files": disk._num_used != sum(disk.sizes.values()),
    }


def announced(worker):
    """The blocks that every router's index must have, by tier."""
    lower = worker.engine.tiers.keys() if worker.engine.tiers else ()
    return [{key for key in keys if isinstance(key, bytes)} for keys in (worker.pool.keys(), *lower)]
