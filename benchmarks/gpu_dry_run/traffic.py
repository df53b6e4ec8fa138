"""Plays a scenario on a started worker. The real engine keeps two steps in flight, and the real runner launches."""

import random
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from kvrelay.benchmarks.gpu_dry_run.fake_card.ledger import Cost, Ledger
from kvrelay.benchmarks.gpu_dry_run.scenarios import SPELLINGS, Scenario
from kvrelay.core.config import ServeConfig
from kvrelay.core.protocol import wire
from kvrelay.kvtransfer.handoff import Identity
from kvrelay.workers.engine.cache.image_cache import ImageCache
from kvrelay.workers.engine.engine import Engine
from kvrelay.workers.engine.step import Histories, PendingResult, SamplerOutput, Step, StepResult, needs_runners_drafts
from kvrelay.workers.engine.turn import Turn
from kvrelay.workers.sampling.grammar_matcher import MatcherFactory
from kvrelay.workers.startup import interface
from kvrelay.workers.startup.worker import Worker

OWNER = b"frontend"
_LONG_ENOUGH = 8  # Tokens. No stream ends before the step that is shown.
MOST_RECOMPUTED = 64  # Tokens, of a prefix that another request has computed.


@dataclass(slots=True)
class StepCost:
    tokens: int
    state_bytes: int  # What the step must read of the pool.
    drafts: int  # Its further rows.
    slack: bool  # It is launched before the device knows where the drafts of the step before have left it.
    forward: Cost = field(default_factory=Cost)
    sampling: Cost = field(default_factory=Cost)
    peak_bytes: int = 0  # Outside graphs, above what was in use when start-up ended.

    @property
    def operand_bytes(self) -> int:
        return self.forward.operand_bytes + self.sampling.operand_bytes


def new_engine(config: ServeConfig, worker: Worker, *, speculates: bool) -> Engine:
    """With an empty cache, and no tiers."""
    rank = worker.rank
    speculation = rank.speculation if speculates else None
    sizes = len(rank.runner.pool), rank.max_num_seqs, rank.max_step_tokens
    images = ImageCache(config.image_cache_tokens, rank.vision.cache.whole_tokens) if rank.vision else None
    identity, groups = Identity({}, b"", 0), rank.layout.groups
    return interface.build_engine(
        config, identity, b"secret", *sizes, groups=groups, speculation=speculation, images=images
    )


class Traffic:
    """Implements the part of `Ports` that `Turn.schedule` uses."""

    def __init__(self, engine: Engine, worker: Worker, ledger: Ledger, idle_bytes: int) -> None:
        self._engine = engine
        self._worker = worker
        self._vocab_size = worker.rank.model.vocab_size
        self._ledger = ledger
        self._idle_bytes = idle_bytes
        self._turn = Turn(self._engine, self, async_scheduling=True)  # type: ignore[arg-type]
        self._matchers = MatcherFactory(lambda: SPELLINGS, self._vocab_size)
        self._steps: list[StepCost] = []
        self._pending: deque[tuple[Step, StepCost, PendingResult]] = deque()
        self._tokens: dict[str, int] = {}  # How many tokens each request has been given.

    def play(self, scenario: Scenario) -> tuple[StepCost, list[StepCost]]:
        """The step to show, and all of them."""
        rng = random.Random(0)
        streams = [rng.choices(range(self._vocab_size), k=length) for length in scenario.streams]
        prefix = streams[0] if scenario.follows_on else []
        for index, prompt in enumerate(streams):
            self._submit(prompt, 1 if scenario.follows_on else _LONG_ENOUGH + index // 50, scenario.params)
        while not all(self._tokens.values()):
            self._finish_step()
        for length in scenario.prompts:
            prompt = prefix + rng.choices(range(self._vocab_size), k=length)
            self._submit(prompt, 2, scenario.params | {"score_prompt": scenario.scored})
        steps = [self._finish_step()]
        while not all(self._tokens.values()):
            steps.append(self._finish_step())
        self._drain()
        if prefix and (again := sum(step.tokens for step in steps) - sum(scenario.prompts)) > MOST_RECOMPUTED:
            self._ledger.fault("cache", f"'{scenario.name}' computes {again:,} cached tokens again")
        return max(steps, key=lambda step: step.operand_bytes), self._steps

    def forward(self, step: Step) -> None:
        tokens, drafts = sum(chunk.end - chunk.start for chunk in step), sum(chunk.lookahead for chunk in step)
        self._steps.append(cost := StepCost(tokens, self._read(step), drafts, any(chunk.slack for chunk in step)))
        launches = self._ledger.triton_launches
        with self._ledger.measuring() as cost.forward:
            self._worker.forward(step)
        if drafts and self._ledger.triton_launches > launches:
            self._ledger.fault("graph", f"A step of {tokens} row(s) and {drafts} drafts launches kernels one by one")
        cost.peak_bytes = self._ledger.memory.peak - self._idle_bytes

    def sample(self, step: Step, histories: Histories) -> None:
        cost = self._steps[-1]
        # Penalties and grammars are worked out on the host, which must know a draft model's tokens for that.
        reads_drafts = needs_runners_drafts(step, histories)
        with self._ledger.measuring(reads_drafts=reads_drafts) as cost.sampling:
            self._pending.append((step, cost, self._worker.sample(step, histories)))
        cost.peak_bytes = max(cost.peak_bytes, self._ledger.memory.peak - self._idle_bytes)

    def _read(self, step: Step) -> int:
        """The KV within each group's window, and each sequence's recurrent state."""
        pool = self._worker.runner.pool
        groups, sizes = pool.layout.groups, [view.nbytes // len(view) for view in pool.views]
        seen = (sum(chunk.end - window.first_seen(chunk.start) for chunk in step) for window in groups.windows)
        kv = sum(tokens * size for tokens, size in zip(seen, sizes, strict=False)) // pool.layout.block_size
        return kv + len(step) * groups.state_blocks * sizes[-1]

    def _request(self, prompt: list[int], params: wire.SamplingParams) -> wire.Request:
        return wire.Request(str(len(self._tokens)), prompt, params)

    def _submit(self, prompt: list[int], max_tokens: int, params: dict[str, Any]) -> wire.Request:
        request = self._request(prompt, wire.SamplingParams(max_tokens, **params))
        self._tokens[request.id] = 0
        self._engine.receive(OWNER, wire.Submit(request, None))
        while wanted := self._engine.outbox.matchers_wanted:
            self._engine.matcher_made(wanted.popleft(), self._matchers.make(request))
        return request

    def _drain(self) -> None:
        while self._pending or not self._engine.is_idle:
            self._finish_step()

    def _schedule(self) -> None:
        self._turn.schedule()

    def _finish_step(self) -> StepCost:
        self._schedule()
        step, cost, pending = self._pending.popleft()
        result = pending.wait()
        self._engine.finish_step(_half_accepted(step, result) if cost.drafts else result)
        for output in self._engine.outbox.outputs.pop(OWNER, []):
            assert not output.error, output.error
            self._tokens[output.key[0]] += len(output.tokens)
        return cost


def _half_accepted(step: Step, result: StepResult) -> StepResult:
    """The fake card names row 0 as every chunk's last, so only the first chunk has its token."""
    token = result.outcomes[0].tokens
    return replace(result, outcomes=tuple(SamplerOutput(token * (1 + chunk.lookahead // 2)) for chunk in step))
