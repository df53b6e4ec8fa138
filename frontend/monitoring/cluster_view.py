"""The cluster as one router sees it. Internal sockets' addresses stay out."""

from kvrelay.core.protocol.wire import State
from kvrelay.frontend.monitoring.reply_models import ClusterView, FrontendCard, KvBlocks, LinkCard, WorkerCard
from kvrelay.router.fleet import WorkerView
from kvrelay.router.worker_sets import Routers


def describe_cluster(model: str, routers: Routers) -> ClusterView:
    membership = routers.membership
    return ClusterView(
        model=model,
        frontends=[
            FrontendCard(it.id, it.node, it.pid, it.state, it.restarts, it.problem) for it in membership.frontends
        ],
        workers=[_describe(worker) for worker in routers.workers],
        links=[LinkCard(it.source, it.target, it.transport, it.gb_per_s, it.problem) for it in membership.links],
        warning=membership.warning,
        unfit=membership.unfit,
        change=membership.change,
    )


def _describe(worker: WorkerView) -> WorkerCard:
    member, status = worker.member, worker.status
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
        running=status.running,
        waiting=status.waiting,
        kv_blocks=KvBlocks(status.total_blocks, status.pinned_blocks, status.cached_blocks),
        computed_tokens=status.computed_tokens,
        preemptions=status.preemptions,
        problem=member.problem,
    )


def worker_state(worker: WorkerView) -> State:
    """The controller's state for the worker, corrected by what this router has heard since."""
    state = worker.member.state
    if state in ("ready", "draining") and not worker.live:
        return "starting" if worker.is_starting else "lost"
    return "draining" if state == "ready" and worker.status.draining else state
