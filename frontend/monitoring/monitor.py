"""Keeps this frontend's figures, and gathers the whole cluster's.

Counts are never added up or remembered for another frontend. One that is silent is left out, since an older
figure of its could be less than what the last scrape saw through another frontend.
"""

import asyncio
import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from math import inf
from typing import Protocol

from kvrelay.core.protocol.membership import FrontendMember, Member
from kvrelay.core.protocol.wire import DRAFT_SOURCES, Drafts, Status
from kvrelay.core.tenants import Tenant
from kvrelay.frontend.monitoring.frontend_counts import Census, CopyCounts, Figures, JobCounts, WorkerCounts
from kvrelay.frontend.monitoring.history import History
from kvrelay.frontend.monitoring.journal import NUM_FOUND, Journal
from kvrelay.frontend.monitoring.peers import PATIENCE_S, Peers
from kvrelay.frontend.monitoring.reply_models import FoundRequests
from kvrelay.frontend.monitoring.reports.summary import STEPS_NEEDED
from kvrelay.frontend.monitoring.requests.tenant_usage import TenantUsage, UsageFigures
from kvrelay.router.worker_sets import Routers


class KeysInForce(Protocol):
    @property
    def tenants(self) -> Mapping[str, Tenant]:
        """By name, as the tenants file has them now. Empty without one."""

    @property
    def problem(self) -> str | None:
        """Why the tenants file or the key file, as it is now, is not in use."""


class Monitor:
    def __init__(self, name: str, node: str, routers: Routers, secret: bytes) -> None:
        self._usage = TenantUsage(time.monotonic())
        self.journal = Journal(name, self._usage)
        self.keys: KeysInForce | None = None
        self._name = name
        self._run = secrets.token_hex(4)
        self._start_time, self._started_at = time.time(), time.monotonic()
        self._routers = routers
        self._peers = Peers(node, secret, self._figures, self.journal.find)
        self._history = History(self.journal.counts, routers.counts, STEPS_NEEDED, self._usage_figures)
        self.address = self._peers.address
        self._turn = asyncio.Lock()
        self._latest = Census(-inf, [], {})
        self._lookup_turns = defaultdict[str | None, asyncio.Lock](asyncio.Lock)

    async def census(self) -> Census:
        """Every frontend's figures, taken after this call. Concurrent callers share one census, to spare peers."""
        asked_at = time.monotonic()
        async with self._turn:
            if self._latest.began_at <= asked_at:
                self._latest = await self._take_census()
            return self._latest

    async def look_up(self, wanted: str, tenant: str | None) -> FoundRequests:
        """On every frontend, among one tenant's requests or, with None, among all.

        A tenant has one lookup at a time, so that a flood of them takes few sockets, and delays only its own.
        """
        async with self._lookup_turns[tenant]:
            others = self._other_addresses()
            answers = await asyncio.gather(*(self._peers.look_up(address, wanted, tenant) for address in others))
            found = [record for answer in (self.journal.find(wanted, tenant), *answers) for record in answer or ()]
        found.sort(key=lambda it: (it.outcome != "running", it.age_s))
        return FoundRequests(found[:NUM_FOUND], None not in answers)

    def close(self) -> None:
        self.journal.close()
        self._history.close()
        self._peers.close()

    async def _take_census(self) -> Census:
        began_at = time.monotonic()
        members = self._routers.membership.frontends
        addresses = self._other_addresses()
        answers = dict(zip(addresses, await asyncio.gather(*map(self._peers.ask, addresses)), strict=True))
        answers[self.address] = self._peers.ask_self()  # Last, so that its view of the workers is the newest.
        by_run = {figures.run: figures for figures in answers.values() if figures}
        # By name, since a dead frontend's port may have passed to another. Two that serve may share a name.
        heard = Counter(figures.frontend for figures in by_run.values())
        serving = Counter(member.id for member in members if member.state in ("ready", "draining"))
        answered = {name: heard[name] >= max(1, serving[name]) for name in [*(it.id for it in members), self._name]}
        return Census(began_at, sorted(by_run.values(), key=lambda it: (it.frontend, it.run)), answered)

    def _other_addresses(self) -> set[str]:
        """One that is starting may be on the port already."""
        return {it.peer_address for it in self._routers.membership.frontends if it.state != "lost"} - {"", self.address}

    def _usage_figures(self) -> UsageFigures:
        return self._usage.figures(self.keys.tenants if self.keys else {}, self.journal.running, time.monotonic())

    def _figures(self) -> Figures:
        routers = self._routers
        membership, workers = routers.membership, routers.workers
        # Older worker counts are left out: a silent frontend may have reported newer ones, and counters must not fall.
        lately = time.monotonic() - PATIENCE_S
        ranks = (rank for worker in workers for rank in worker.ranks)
        members: list[Member | FrontendMember] = [*membership.workers, *membership.frontends]
        return Figures(
            frontend=self._name,
            run=self._run,
            start_time=self._start_time,
            started_at=self._started_at,
            taken_at=time.monotonic(),
            requests=self.journal.counts,
            routing=routers.counts,
            dispatches={worker.member.id: sum(it.dispatches for it in worker.ranks) for worker in workers},
            open_requests=routers.num_open_requests,
            queued_requests=sum(dispatcher.num_queued for dispatcher in routers.dispatchers),
            steps=self._history.steps(),
            recent=self.journal.recent(),
            workers={it.address: _counts(it.status) for it in ranks if it.live and it.heard_at >= lately},
            restarts={member.id: member.restarts for member in sorted(members, key=lambda it: it.restarts)},
            usage=self._usage_figures(),
            refused_file=self.keys.problem if self.keys else None,
        )


def _counts(status: Status) -> WorkerCounts:
    moved, kinds = status.transfers, [("peer", "load", status.pulls.transfers)] if status.pulls else []
    for name, tier in (("host", status.host), ("disk", status.disk)):
        if tier:
            kinds += [(name, "load", tier.loads), (name, "store", tier.stores)]
    copies = tuple(CopyCounts(name, way, it.done, it.failed, it.bytes, it.seconds) for name, way, it in kinds)
    drafts = tuple((it.proposed, it.accepted) for it in (status.drafts.get(name, Drafts()) for name in DRAFT_SOURCES))
    transfers = moved.done, moved.failed, moved.bytes, moved.seconds
    adapters, images = status.adapters, status.images
    work = {"adapter_load": adapters and adapters.loads, "image_encode": images and images.encodes}
    jobs = tuple(JobCounts(kind, it.done, it.failed, it.seconds) for kind, it in work.items() if it)
    hits = images.hits if images else 0
    return WorkerCounts(status.computed_tokens, status.preemptions, *transfers, copies, drafts, jobs, hits)
