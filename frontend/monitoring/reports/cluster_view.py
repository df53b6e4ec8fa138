"""The cluster as one router sees it. Internal sockets' addresses stay out."""

from collections.abc import Sequence

from kvrelay.core.protocol.membership import Limits, State
from kvrelay.core.protocol.wire import Adapter, Status
from kvrelay.frontend.monitoring.reply_models import ClusterView, FrontendCard, KvBlocks, LinkCard, RankCard, WorkerCard
from kvrelay.frontend.monitoring.reports.cache_view import describe_cache
from kvrelay.frontend.monitoring.reports.input_view import describe_adapters, describe_images
from kvrelay.frontend.monitoring.reports.speculation_view import describe_speculation
from kvrelay.router.fleet import WorkerView
from kvrelay.router.worker_sets import Routers


def describe_cluster(model: str, routers: Routers, adapters: Sequence[Adapter] = ()) -> ClusterView:
    membership = routers.membership
    serving = [worker for worker in routers.workers if worker_state(worker) in ("ready", "draining")]
    statuses = [rank.status for worker in serving for rank in worker.ranks]
    limits = {version.worker_set: version.limits for version in membership.versions if version.limits}
    newest = next(reversed(limits.values()), None)
    return ClusterView(
        model=model,
        frontends=[
            FrontendCard(it.id, it.node, it.pid, it.state, it.restarts, it.problem) for it in membership.frontends
        ],
        workers=[_describe(worker, limits.get(worker.member.worker_set), adapters) for worker in routers.workers],
        links=[LinkCard(it.source, it.target, it.transport, it.gb_per_s, it.problem) for it in membership.links],
        warning=membership.warning,
        unfit=membership.unfit,
        change=membership.change,
        cache=describe_cache(statuses),
        speculation=describe_speculation(newest, statuses),
        adapter_names=[adapter.name for adapter in adapters],
        adapters=describe_adapters(statuses, adapters),
        images=describe_images(statuses),
        takes_images=bool(newest and newest.takes_images),
        image_obstacle=(newest.image_obstacle or None) if newest else None,
    )


def _describe(worker: WorkerView, limits: Limits | None, adapters: Sequence[Adapter]) -> WorkerCard:
    member, statuses = worker.member, [it.status for it in worker.ranks]
    ranks = [RankCard(it.id, it.status.running, it.status.waiting, _blocks(it.status)) for it in worker.ranks]
    return WorkerCard(
        id=member.id,
        role=member.role,
        state=worker_state(worker),
        next_role=member.next_role,
        node=member.node,
        pid=member.pid,
        rank_pids=member.rank_pids,
        restarts=member.restarts,
        device=member.device,
        devices=member.devices,
        running=sum(it.running for it in statuses),
        waiting=sum(it.waiting for it in statuses),
        kv_blocks=_blocks(*statuses),
        computed_tokens=sum(it.computed_tokens for it in statuses),
        preemptions=sum(it.preemptions for it in statuses),
        problem=member.problem,
        data_parallel_ranks=ranks if len(ranks) > 1 else [],
        progress=member.progress,
        cache=describe_cache(statuses),
        speculation=describe_speculation(limits, statuses),
        adapters=describe_adapters(statuses, adapters),
        images=describe_images(statuses),
    )


def _blocks(*statuses: Status) -> KvBlocks:
    return KvBlocks(
        sum(it.total_blocks for it in statuses),
        sum(it.pinned_blocks for it in statuses),
        sum(it.cached_blocks for it in statuses),
    )


def worker_state(worker: WorkerView) -> State:
    """The controller's state for the worker, corrected by what this router has heard since."""
    state = worker.member.state
    if state in ("ready", "draining") and not worker.live:
        return "starting" if worker.is_starting else "lost"
    return "draining" if state == "ready" and worker.is_draining else state
