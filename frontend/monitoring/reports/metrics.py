"""GET /metrics: a census in Prometheus's format. No label's value comes from a request."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from itertools import accumulate
from typing import get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from kvrelay.core.protocol.membership import Role, State
from kvrelay.core.protocol.wire import DRAFT_SOURCES, PRIORITIES
from kvrelay.frontend.monitoring.frontend_counts import Census, CopyCounts, Figures, WorkerCounts
from kvrelay.frontend.monitoring.reply_models import STAGES, ClusterView, WorkerCard
from kvrelay.frontend.monitoring.requests.counts import Latencies
from kvrelay.router.counts import Histogram

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# A name that ends in _total is a counter, a `Histogram` is a histogram, and the rest are gauges.
_HELP = {
    "info": "Always 1. Its labels name the model and kvrelay's version.",
    "ready": "1 if the cluster passes its readiness check.",
    "warning": "1 if the cluster serves and yet something is wrong, such as slow KV transfer.",
    "unfit": "1 if the cluster could serve, and is made to fail readiness.",
    "workers": "Workers, by role and state.",
    "link_bytes_per_second": "The measured speed at which the target reads the source's KV pool.",
    "link_slow": "1 if that is not a fast link.",
    "frontend_up": "1 if the frontend's figures are in this scrape.",
    "frontend_restarts_total": "Restarts of the frontend by the controller.",
    "frontend_start_time_seconds": "When the frontend's process began to count.",
    "requests_total": "Generation requests that have ended, by API and outcome.",
    "open_requests": "Choices that have been admitted and have not ended.",
    "queued_requests": "Open choices that have no token yet.",
    "prompt_tokens_total": "Prompt tokens, counted at the first output token.",
    "cached_prompt_tokens_total": "Prompt tokens that no worker had to compute.",
    "cache_hit_tokens_total": "Those tokens by source: device, host, disk or peer.",
    "output_tokens_total": "Generated tokens, counted as they arrive.",
    "time_to_first_token_seconds": "From a request's arrival to its first token.",
    "inter_token_latency_seconds": "Each gap between two tokens of a choice. A step's tokens share its time equally.",
    "request_duration_seconds": "From arrival to the end, of the requests that ended well.",
    "request_stage_seconds_total": "The time that those requests spent in each stage.",
    "routing_decisions_total": "Choices of workers, by where the prompt is computed and what is cached there.",
    "dispatches_total": "Choices that were routed to the worker, to prefill or to decode.",
    "migrations_total": "Times that a choice was moved because a worker or a message was lost.",
    "hand_overs_total": "Streams that left a draining worker with their KV.",
    "queue_moves_total": "Choices that left a worker's queue for a worker with room.",
    "key_file_refused": "1 if the tenants file or the key file has changed, and the frontend cannot use it.",
    "tenant_info": "Always 1. Its labels name a tenant of the file, and its class.",
    "tenant_requests_total": "The tenant's generation requests that have ended, by outcome.",
    "tenant_limited_requests_total": "Those that got 429 for one of its own limits, by limit.",
    "tenant_open_requests": "The tenant's requests that have been admitted and have not ended.",
    "tenant_prompt_tokens_total": "The tenant's prompt tokens, counted as each request ends.",
    "tenant_cached_prompt_tokens_total": "Those that no worker had to compute.",
    "tenant_output_tokens_total": "The tenant's generated tokens, counted as they arrive.",
    "tenant_time_to_first_token_seconds": "From the arrival of a tenant's request to its first token.",
    "tenant_request_duration_seconds": "From arrival to the end, of the tenant's requests that ended well.",
    "tenant_request_stage_seconds_total": "The time that those requests spent in each stage.",
    "worker_info": "Always 1. Its labels say where the worker runs.",
    "worker_up": "1 if the worker is ready or draining.",
    "worker_restarts_total": "Restarts of the worker by the controller.",
    "worker_devices": "The devices that the worker computes on.",
    "worker_running_requests": "Requests in the worker's batch.",
    "worker_waiting_requests": "Requests that wait for room on the worker, or for their KV.",
    "worker_kv_blocks": "The worker's KV blocks: pinned, cached or empty.",
    "worker_kv_usage_ratio": "The share of the worker's KV blocks that are pinned.",
    "worker_tier_blocks": "The blocks of the worker's host or disk tier: cached or empty.",
    "worker_tier_bytes": "The same, in bytes.",
    "worker_computed_tokens_total": "Tokens that went through the worker's model.",
    "worker_preemptions_total": "Requests that lost their blocks because the worker's pool ran dry.",
    "worker_draft_tokens_total": "Draft tokens that the worker has verified, by source.",
    "worker_accepted_draft_tokens_total": "Those that were right, and became output.",
    "adapters": "The LoRA adapters that requests can name.",
    "worker_adapter_slots": "The worker's slots for adapters: pinned by the batch, cached or empty.",
    "worker_adapter_loads_total": "Adapters that the worker has loaded into a slot, done or failed.",
    "worker_adapter_load_seconds_total": "The time that those loads ran.",
    "worker_image_cache_tokens": "The room in the worker's cache of image embeddings: cached or empty.",
    "worker_image_cache_hits_total": "Images whose tokens the worker had to compute, and whose embeddings it had.",
    "worker_image_encodes_total": "Images that went through the worker's vision tower, done or failed.",
    "worker_image_encode_seconds_total": "The time that those ran.",
    "rank_running_requests": "Requests in the batch of one of the worker's data-parallel ranks.",
    "rank_waiting_requests": "Requests that wait on that rank.",
    "rank_kv_usage_ratio": "The share of that rank's KV blocks that are pinned.",
    "transfers_total": "Hand-offs to the worker, done or failed.",
    "transfer_bytes_total": "KV that the worker has pulled and had confirmed.",
    "transfer_seconds_total": "From the first token to the confirmation, over the worker's finished hand-offs.",
    "tier_copies_total": "Blocks and recurrent states loaded from the worker's tier or stored in it, done or failed.",
    "tier_copy_bytes_total": "The size of those that were done.",
    "tier_copy_seconds_total": "The time that those copies ran.",
    "pulls_total": "The worker's pulls of cached prefixes from its peers, done or failed.",
    "pull_bytes_total": "KV that those pulls brought.",
    "pull_seconds_total": "The time that the finished ones ran.",
}

_Sample = tuple[str, dict[str, str], float | Histogram]


@dataclass(frozen=True, slots=True)
class Scrape(Collector):
    """Nothing in it changes, so it can be rendered off the event loop."""

    census: Census
    cluster: ClusterView
    addresses: Mapping[str, list[str]]  # By worker id, those of its data-parallel ranks.
    ready: bool

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterable[Metric]:
        families: dict[str, Metric] = {}
        for name, labels, value in self._samples():
            full_name = f"kvrelay_{name}"
            if name not in families:
                kind = "histogram" if isinstance(value, Histogram) else "counter" if name[-6:] == "_total" else "gauge"
                families[name] = Metric(full_name.removesuffix("_total"), _HELP[name], kind)
            add = families[name].add_sample
            if isinstance(value, Histogram):
                for bound, count in zip((*value.bounds, "+Inf"), accumulate(value.counts), strict=True):
                    add(f"{full_name}_bucket", labels | {"le": str(bound)}, count)
                add(f"{full_name}_count", labels, sum(value.counts))
                add(f"{full_name}_sum", labels, value.sum)
            else:
                add(full_name, labels, value)
        return families.values()

    def _samples(self) -> Iterator[_Sample]:
        everyone = self.census.figures
        yield from _of_cluster(self.cluster, self.ready)
        for name, answered in self.census.answered.items():
            yield "frontend_up", {"frontend": name}, answered
            yield "frontend_restarts_total", {"frontend": name}, max(it.restarts.get(name, 0) for it in everyone)
        for figures in everyone:
            yield from _of_frontend(figures, self.cluster.cache.sources)
        yield from _of_tenants(everyone)
        for worker in self.cluster.workers:
            yield "worker_restarts_total", {"worker": worker.id}, max(it.restarts.get(worker.id, 0) for it in everyone)
            yield from _of_worker(worker)
            heard = [[it.workers[at] for it in everyone if at in it.workers] for at in self.addresses[worker.id]]
            if all(heard):  # A sum that lacked a rank would look like a counter's reset.
                ranks = list(map(max, heard))
                yield from _counted_by_worker(worker.id, ranks)
                yield from _copied_by_worker(worker.id, ranks)
                yield from _prepared_by_worker(worker.id, ranks)
                if worker.speculation.method != "off":
                    yield from _drafted_by_worker(worker.id, ranks)


def _of_cluster(cluster: ClusterView, ready: bool) -> Iterator[_Sample]:
    yield "info", {"model": cluster.model, "version": _version()}, 1
    yield "ready", {}, ready
    yield "warning", {}, bool(cluster.warning)
    yield "unfit", {}, bool(cluster.unfit)
    if cluster.adapters or cluster.adapter_names:
        yield "adapters", {}, len(cluster.adapter_names)
    pools = Counter((worker.role, worker.state) for worker in cluster.workers)
    for role in get_args(Role):
        for state in get_args(State):
            yield "workers", {"role": role, "state": state}, pools[role, state]
    for link in {(link.source, link.target): link for link in cluster.links}.values():
        labels = {"source": link.source, "target": link.target, "transport": link.transport}
        yield "link_bytes_per_second", labels, link.gb_per_s * 1e9
        yield "link_slow", labels, bool(link.problem)


def _of_frontend(figures: Figures, sources: list[str]) -> Iterator[_Sample]:
    own, requests, routing = {"frontend": figures.frontend, "run": figures.run}, figures.requests, figures.routing
    yield "frontend_start_time_seconds", own, figures.start_time
    for (api, outcome), count in requests.outcomes.items():
        yield "requests_total", own | {"api": api, "outcome": outcome}, count
    yield "open_requests", own, figures.open_requests
    yield "queued_requests", own, figures.queued_requests
    yield "prompt_tokens_total", own, routing.prompt_tokens
    yield "cached_prompt_tokens_total", own, routing.cached_tokens
    for source, tokens in routing.fetched.by_source(routing.cached_tokens).items():
        if tokens or source in sources:  # One that has been turned off stays, so that they still add up.
            yield "cache_hit_tokens_total", own | {"source": source}, tokens
    yield "output_tokens_total", own, routing.output_tokens
    yield from _of_latencies("", own, requests)
    yield "inter_token_latency_seconds", own, routing.inter_token
    for (prefill, prefix), count in routing.decisions.items():
        yield "routing_decisions_total", own | {"prefill": prefill, "prefix": prefix}, count
    for worker, count in figures.dispatches.items():
        yield "dispatches_total", own | {"worker": worker}, count
    yield "migrations_total", own, routing.migrations
    yield "hand_overs_total", own, routing.hand_overs
    yield "queue_moves_total", own, routing.queue_moves
    yield "key_file_refused", own, bool(figures.refused_file)


def _of_tenants(everyone: list[Figures]) -> Iterator[_Sample]:
    in_file = {name: it.tenant for figures in everyone for name, it in figures.usage.tenants.items() if it.tenant}
    for name, tenant in in_file.items():
        yield "tenant_info", {"tenant": name, "priority": PRIORITIES[tenant.priority]}, 1
    for figures in everyone:
        for name, usage in figures.usage.tenants.items():
            own, counts = {"frontend": figures.frontend, "run": figures.run, "tenant": name}, usage.counts
            for outcome, count in counts.outcomes.items():
                yield "tenant_requests_total", own | {"outcome": outcome}, count
            for limit, count in counts.limited.items():
                yield "tenant_limited_requests_total", own | {"limit": limit}, count
            yield "tenant_open_requests", own, usage.open_requests
            yield "tenant_prompt_tokens_total", own, counts.prompt_tokens
            yield "tenant_cached_prompt_tokens_total", own, counts.cached_tokens
            yield "tenant_output_tokens_total", own, counts.output_tokens
            yield from _of_latencies("tenant_", own, counts)


def _of_latencies(prefix: str, labels: dict[str, str], latencies: Latencies) -> Iterator[_Sample]:
    yield f"{prefix}time_to_first_token_seconds", labels, latencies.first_token
    yield f"{prefix}request_duration_seconds", labels, latencies.duration
    for stage, ms in zip(STAGES, latencies.stage_ms, strict=True):
        yield f"{prefix}request_stage_seconds_total", labels | {"stage": stage}, ms / 1000


def _of_worker(worker: WorkerCard) -> Iterator[_Sample]:
    labels, blocks = {"worker": worker.id, "role": worker.role}, worker.kv_blocks
    serves = worker.state in ("ready", "draining")
    yield "worker_info", labels | {"host": worker.node, "device": worker.device}, 1
    yield "worker_up", labels, serves
    yield "worker_devices", labels, worker.devices
    if serves:
        yield "worker_running_requests", labels, worker.running
        yield "worker_waiting_requests", labels, worker.waiting
        yield "worker_kv_blocks", labels | {"use": "pinned"}, blocks.pinned
        yield "worker_kv_blocks", labels | {"use": "cached"}, blocks.cached
        yield "worker_kv_blocks", labels | {"use": "empty"}, blocks.total - blocks.pinned - blocks.cached
        yield "worker_kv_usage_ratio", labels, blocks.pinned / blocks.total
        for name, tier in worker.cache.tiers.items():
            cached, empty = (labels | {"tier": name, "use": use} for use in ("cached", "empty"))
            yield "worker_tier_blocks", cached, tier.used_blocks
            yield "worker_tier_blocks", empty, tier.total_blocks - tier.used_blocks
            yield "worker_tier_bytes", cached, tier.used_bytes
            yield "worker_tier_bytes", empty, tier.total_bytes - tier.used_bytes
        if slots := worker.adapters:
            yield "worker_adapter_slots", labels | {"use": "pinned"}, slots.in_use
            yield "worker_adapter_slots", labels | {"use": "cached"}, slots.filled - slots.in_use
            yield "worker_adapter_slots", labels | {"use": "empty"}, slots.slots - slots.filled
        if images := worker.images:
            room = max(0, images.total_tokens - images.used_tokens)
            yield "worker_image_cache_tokens", labels | {"use": "cached"}, images.used_tokens
            yield "worker_image_cache_tokens", labels | {"use": "empty"}, room
        for index, rank in enumerate(worker.data_parallel_ranks):
            own = labels | {"rank": str(index)}
            yield "rank_running_requests", own, rank.running
            yield "rank_waiting_requests", own, rank.waiting
            yield "rank_kv_usage_ratio", own, rank.kv_blocks.pinned / rank.kv_blocks.total


def _counted_by_worker(worker: str, ranks: list[WorkerCounts]) -> Iterator[_Sample]:
    """These have no role, as a series that a worker came back to would jump by all that it had done meanwhile."""
    labels = {"worker": worker}
    yield "worker_computed_tokens_total", labels, sum(it.computed_tokens for it in ranks)
    yield "worker_preemptions_total", labels, sum(it.preemptions for it in ranks)
    yield "transfers_total", labels | {"outcome": "done"}, sum(it.transfers_done for it in ranks)
    yield "transfers_total", labels | {"outcome": "failed"}, sum(it.transfers_failed for it in ranks)
    yield "transfer_bytes_total", labels, sum(it.transfer_bytes for it in ranks)
    yield "transfer_seconds_total", labels, sum(it.transfer_seconds for it in ranks)


def _drafted_by_worker(worker: str, ranks: list[WorkerCounts]) -> Iterator[_Sample]:
    for at, source in enumerate(DRAFT_SOURCES):
        labels = {"worker": worker, "source": source}
        proposed, accepted = map(sum, zip(*(it.drafts[at] for it in ranks), strict=True))
        yield "worker_draft_tokens_total", labels, proposed
        yield "worker_accepted_draft_tokens_total", labels, accepted


def _copied_by_worker(worker: str, ranks: list[WorkerCounts]) -> Iterator[_Sample]:
    kinds = defaultdict[tuple[str, str], list[CopyCounts]](list)
    for rank in ranks:
        for copies in rank.copies:
            kinds[copies.source, copies.direction].append(copies)
    for (source, direction), parts in kinds.items():
        if source == "peer":
            count, stem, labels = "pulls_total", "pull", {"worker": worker}
        else:
            count, stem = "tier_copies_total", "tier_copy"
            labels = {"worker": worker, "tier": source, "direction": direction}
        yield count, labels | {"outcome": "done"}, sum(it.done for it in parts)
        yield count, labels | {"outcome": "failed"}, sum(it.failed for it in parts)
        yield f"{stem}_bytes_total", labels, sum(it.bytes for it in parts)
        yield f"{stem}_seconds_total", labels, sum(it.seconds for it in parts)


def _prepared_by_worker(worker: str, ranks: list[WorkerCounts]) -> Iterator[_Sample]:
    labels = {"worker": worker}
    for kind in dict.fromkeys(job.kind for rank in ranks for job in rank.jobs):
        parts = [job for rank in ranks for job in rank.jobs if job.kind == kind]
        yield f"worker_{kind}s_total", labels | {"outcome": "done"}, sum(it.done for it in parts)
        yield f"worker_{kind}s_total", labels | {"outcome": "failed"}, sum(it.failed for it in parts)
        yield f"worker_{kind}_seconds_total", labels, sum(it.seconds for it in parts)
        if kind == "image_encode":
            yield "worker_image_cache_hits_total", labels, sum(it.image_hits for it in ranks)


@cache
def _version() -> str:
    return version("kvrelay")
