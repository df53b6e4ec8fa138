"""Keeps this frontend's figures, and gathers the whole cluster's.

Counts are never added up or remembered for another frontend. One that is silent is left out, since an older
figure of its could be less than what the last scrape saw through another frontend.
"""

import asyncio
import secrets
import time
from collections import Counter, defaultdict
from math import inf

from kvrelay.core.config import ServeConfig
from kvrelay.core.wire import FrontendMember, Member, Status
from kvrelay.frontend.monitoring.figures import Census, Figures, WorkerCounts
from kvrelay.frontend.monitoring.history import STEP_S, Growth, History, add_up, step_at
from kvrelay.frontend.monitoring.journal import NUM_RECENT, Journal
from kvrelay.frontend.monitoring.peers import PATIENCE_S, Peers
from kvrelay.frontend.monitoring.views import ClusterView, StatusView, Traffic
from kvrelay.router.links import Router

_MINUTE_STEPS = 60 // STEP_S
_POINTS = 90
_POINT_STEPS = 3  # Behind each point of a plot. One alone has too few requests for a steady line.


class Monitor:
    def __init__(self, name: str, node: str, config: ServeConfig, router: Router, secret: bytes) -> None:
        self.journal = Journal(logs_all=config.enable_log_requests)
        self._name = name
        self._run = secrets.token_hex(4)
        self._started_at = time.time()
        self._router = router
        self._peers = Peers(node, secret, self._figures)
        self._history = History(self.journal.counts, router.dispatcher.counts, _POINTS + _POINT_STEPS)
        self.address = self._peers.address
        self._turn = asyncio.Lock()
        self._latest = -inf, Census(0.0, [], {})  # With the time at which it began.

    async def census(self) -> Census:
        """One that began after this call. Those who wait together share it, so a flood costs the others little."""
        asked_at = time.monotonic()
        async with self._turn:
            if self._latest[0] <= asked_at:
                self._latest = time.monotonic(), await self._take_census()
            return self._latest[1]

    def status(self, census: Census, cluster: ClusterView, problem: str | None) -> StatusView:
        end, by_step, first = step_at(census.began_at), defaultdict[int, list[Growth]](list), inf
        for figures in census.figures:
            ahead = int((figures.taken_at - census.began_at) / STEP_S)  # 0, unless its node's clock is off.
            first = min(first, step_at(figures.started_at) - ahead)
            for step, growth in figures.steps:
                by_step[step - ahead].append(growth)
        totals = {step: add_up(growths) for step, growths in by_step.items()}

        def traffic(stop: int, steps: int) -> Traffic:
            growths = [totals[step] for step in range(stop - steps, stop) if step in totals]
            return self._history.traffic(growths, STEP_S * max(1, min(steps, stop - first)))

        recent = sorted((entry for figures in census.figures for entry in figures.recent), key=lambda it: it.age_s)
        return StatusView(
            cluster=cluster,
            problem=problem,
            silent_frontends=[name for name, answered in census.answered.items() if not answered],
            open_requests=sum(figures.open_requests for figures in census.figures),
            queued_requests=sum(figures.queued_requests for figures in census.figures),
            last_minute=traffic(end, _MINUTE_STEPS),
            history=[traffic(end - age, _POINT_STEPS) for age in reversed(range(_POINTS))],
            history_step_s=STEP_S,
            recent=recent[:NUM_RECENT],
        )

    def close(self) -> None:
        self._history.close()
        self._peers.close()

    async def _take_census(self) -> Census:
        began_at = time.time()
        members = self._router.membership.frontends
        # One that is starting may be on the port already.
        addresses = {it.peer_address for it in members if it.state != "lost"} - {"", self.address}
        answers = dict(zip(addresses, await asyncio.gather(*map(self._peers.ask, addresses)), strict=True))
        answers[self.address] = self._peers.ask_self()  # Last, so that its view of the workers is the newest.
        by_run = {figures.run: figures for figures in answers.values() if figures}
        # By name, since a dead frontend's port may have passed to another. Two that serve may share a name.
        heard = Counter(figures.frontend for figures in by_run.values())
        serving = Counter(member.id for member in members if member.state in ("ready", "draining"))
        answered = {name: heard[name] >= max(1, serving[name]) for name in [*(it.id for it in members), self._name]}
        return Census(began_at, sorted(by_run.values(), key=lambda it: (it.frontend, it.run)), answered)

    def _figures(self) -> Figures:
        dispatcher, membership = self._router.dispatcher, self._router.membership
        workers = dispatcher.fleet.workers.values()
        # After a wait for a silent frontend, what is this recent is later than anything which that one has reported.
        lately = time.monotonic() - PATIENCE_S
        members: list[Member | FrontendMember] = [*membership.workers, *membership.frontends]
        return Figures(
            frontend=self._name,
            run=self._run,
            started_at=self._started_at,
            taken_at=time.time(),
            requests=self.journal.counts,
            routing=dispatcher.counts,
            dispatches={worker.member.id: worker.dispatches for worker in workers},
            open_requests=len(dispatcher.flights),
            queued_requests=dispatcher.num_queued,
            steps=self._history.steps(),
            recent=self.journal.recent(),
            workers={it.member.address: _counts(it.status) for it in workers if it.live and it.heard_at >= lately},
            restarts={member.id: member.restarts for member in sorted(members, key=lambda it: it.restarts)},
        )


def _counts(status: Status) -> WorkerCounts:
    moved = status.transfers
    return WorkerCounts(
        status.computed_tokens, status.preemptions, moved.done, moved.failed, moved.bytes, moved.seconds
    )
