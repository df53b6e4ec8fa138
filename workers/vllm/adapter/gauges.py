"""How busy and how fast one of vLLM's schedulers is: the figures for routers, and whether an import would fit."""

from collections import Counter
from collections.abc import Callable
from copy import copy

from kvrelay.core.protocol import wire
from kvrelay.workers.engine.meter import Speeds
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.vllm import messages
from kvrelay.workers.vllm.adapter.imports import Imports
from kvrelay.workers.vllm.adapter.jobs import Jobs
from kvrelay.workers.vllm.adapter.pool_mirror import PoolMirror


class Gauges:
    def __init__(
        self, ready: messages.Ready, jobs: Jobs, imports: Imports, pool: PoolMirror, clock: Callable[[], float]
    ) -> None:
        self.speeds = Speeds(clock)
        self.transfers = wire.Transfers()
        self._ready = ready
        self._jobs = jobs
        self._imports = imports
        self._pool = pool
        self._clock = clock
        self._load = messages.Load()
        self._computed_tokens = 0
        self._drafts = wire.Drafts()
        self._turns = 0
        self._turned_at = clock()

    @property
    def stalled_s(self) -> float:
        return self._clock() - self._turned_at if self._has_work else 0.0

    @property
    def _has_work(self) -> bool:
        jobs = self._jobs
        return bool(jobs.by_number or self._load.running or jobs.awaits_turn or jobs.probe is not None)

    def skip_idle_time(self) -> None:
        if not self._has_work:
            self._turned_at = self._clock()

    def take_step(self, step: messages.Step) -> None:
        self._load = step.load
        if step.turns != self._turns:
            self._turns, self._turned_at, self._jobs.awaits_turn = step.turns, self._clock(), False
        if step.drafts:
            self._drafts.proposed += step.drafts.proposed
            self._drafts.accepted += step.drafts.accepted
        if step.chunks or step.decodes:
            prompt_tokens = sum(end - start for _, start, end in step.chunks)
            self._computed_tokens += prompt_tokens + step.decodes
            share = max(step.load.running / self._ready.max_running, self._pool.num_pinned / self._pool.num_blocks)
            each = 1 + sum(max(0, len(it.tokens) - 1) for it in step.outputs) / max(1, step.decodes)  # With drafts.
            self.speeds.add(step.seconds, prompt_tokens, step.decodes, share, each)

    def add_transfer(self, tokens: int, seconds: float) -> None:
        self.speeds.link.add(tokens, seconds)
        self.transfers.done += 1
        self.transfers.bytes += tokens * self._ready.block_bytes // self._ready.limits.block_size
        self.transfers.seconds += seconds

    def has_room(self, sequence: Sequence) -> bool:
        """A peer is asked only when vLLM could load its answer, since the lease would not outlast a long queue."""
        count = len(self._jobs.by_number) + len(self._imports.asked())
        if count >= self._ready.max_running:
            return False
        return not count or self._count_wanted([sequence]) <= self._pool.num_free

    def status(self, requests: list[Sequence], queue: list[Sequence]) -> wire.Status:
        pool, speeds, running = self._pool, self.speeds, min(self._load.running, len(requests))
        prompts = queue + [job.sequence for job in self._jobs.by_number.values() if not job.has_output]
        local = (it for it in prompts if it.source is None)
        flows = Counter(it.flow for it in requests)
        source = "context" if self._ready.limits.speculation == "ngram" else "model"
        return wire.Status(
            running=running,
            waiting=len(requests) - running,
            total_blocks=pool.num_blocks,
            pinned_blocks=pool.num_pinned,
            cached_blocks=pool.num_cached,
            computed_tokens=self._computed_tokens,
            preemptions=self._load.preemptions,
            max_running=self._ready.max_running,
            wanted_blocks=self._count_wanted(queue),
            backlog_tokens=sum(max(0, len(it.tokens) - (it.num_computed or it.expected_hit)) for it in local),
            prefill=speeds.prefill.sample(),
            decode=speeds.decode.sample(),
            link=speeds.link.sample(),
            event_number=pool.changes.event_number,
            transfers=copy(self.transfers),
            work=copy(speeds.work),
            shortest_step_s=speeds.shortest_step_s,
            flows=[] if flows.keys() == {wire.DEFAULT_FLOW} else list(flows.items()),
            drafts={source: copy(self._drafts)} if self._drafts.proposed else {},
        )

    def _count_wanted(self, queued: list[Sequence]) -> int:
        """The blocks of these, and of those that are under way and may have none yet."""
        new = [job.sequence for job in self._jobs.by_number.values() if not job.has_begun]
        size = self._ready.limits.block_size
        return sum(-(-(len(it.tokens) - it.expected_hit) // size) for it in queued + new + self._imports.asked())
