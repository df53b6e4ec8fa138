"""Looks inside an adapter and its vLLM."""


def phase(worker, sequence):
    adapter = worker.engine
    if pull := adapter._imports.open.get(sequence.request.key):
        if pull.job is None:
            return "prefilling remotely"
        return (
            "transferring" if pull.read_id is not None else "confirming" if pull.confirmed_at is None else "confirmed"
        )
    if sequence not in adapter.jobs:
        return "queued"
    return "decoding" if sequence.num_output > len(sequence.request.output) else "prefilling"


def _sequences(adapter):
    jobs, isolation = (job.sequence for job in adapter.jobs.by_number.values()), adapter.isolation
    return [*adapter._placing, *adapter._queue, *jobs, *isolation.waiting, *filter(None, [isolation.suspect])]


def remains(worker, request_id, cancelled_by):
    """What a worker still has of a request, but for loads that go on, and what a long step keeps vLLM from freeing."""
    adapter, vllm = worker.engine, worker.vllm
    keys = {
        "a stream": adapter._streams,
        "a prefill": adapter._prefills,
        "a lease": adapter._exporter._leases,
        "an import": [*adapter._imports.open, *worker.importer._imports],
        "a sequence": [sequence.request.key for sequence in _sequences(adapter)],
    }
    found = [what for what, held in keys.items() if any(key[0] == request_id for key in held)]
    jobs = (job for job in vllm.jobs.values() if worker.request_ids[job.number] == request_id)
    if vllm.busy_until < cancelled_by:
        found += [f"job {job.number}" for job in jobs if not (job.state == "ended" and job.is_copying)]
    return found


def leftovers(worker):
    adapter, mirrored, cached = worker.engine, announced(worker)[0], worker.pool.block_hashes
    return {
        "sequences": _sequences(adapter),
        "jobs": worker.vllm.jobs or adapter.jobs._by_sequence or adapter.jobs._leased or adapter.jobs.orders,
        "a turn that it still waits for": adapter.jobs.awaits_turn,
        "holds": worker.vllm.holds,
        "open imports": adapter._imports.open,
        "announced blocks that vLLM does not have": mirrored - cached,
        "cached blocks that it has not announced": cached - mirrored and not worker.has_lost_steps,
    }


def announced(worker):
    """The blocks that every router's index must have, by tier."""
    return [worker.engine.pool._cached]
