"""Plays a scenario whose streams have drafts. It sets their lengths itself, since the engine's go by measured times."""

import random
from collections.abc import Mapping
from unittest import mock

from kvrelay.benchmarks.gpu_dry_run.scenarios import Scenario
from kvrelay.benchmarks.gpu_dry_run.traffic import OWNER, StepCost, Traffic
from kvrelay.core.protocol import wire
from kvrelay.workers.engine.sequence import Sequence
from kvrelay.workers.engine.step import Draft, Step
from kvrelay.workers.execution.inputs import PackedStep

_STEPS_WITH_DRAFTS = 3
_MAX_TOKENS = 1000  # No stream gets so far.


class DraftTraffic(Traffic):
    def play(self, scenario: Scenario) -> tuple[StepCost, list[StepCost]]:
        """The last step with drafts is shown. It and the plain step after it are launched behind one with drafts."""
        if not scenario.drafts:
            return super().play(scenario)
        rng, scheduler = random.Random(0), self._engine.scheduler
        scheduler.lookahead = None
        prompts = (rng.choices(range(self._vocab_size), k=length) for length in scenario.streams)
        requests = [self._submit(prompt, _MAX_TOKENS, scenario.params) for prompt in prompts]
        while not all(self._tokens.values()):
            self._finish_step()
        lengths = dict(zip((request.id for request in requests), scenario.drafts, strict=False))

        def lookahead(sequences: list[Sequence]) -> Mapping[Sequence, Draft]:
            counts = {it: lengths[it.request.id] for it in sequences if it.request.id in lengths}
            if scenario.by_model:
                return {it: Draft(count, (), "model") for it, count in counts.items()}
            return {it: Draft(count, (0,) * count, "context") for it, count in counts.items()}

        first = len(self._steps)
        for number in range(_STEPS_WITH_DRAFTS + 2):
            scheduler.lookahead = lookahead if number < _STEPS_WITH_DRAFTS else None
            self._finish_step()
        for request in requests:
            self._engine.receive(OWNER, wire.Cancel(request.key))
        self._drain()
        verifying = [step for step in self._steps[first:] if step.drafts == sum(scenario.drafts)]
        assert len(verifying) == _STEPS_WITH_DRAFTS and verifying[-1].slack, "the steps lack their drafts or overlap"
        return verifying[-1], self._steps

    def forward(self, step: Step) -> None:
        """With several ranks, the driver's runner then also takes the step as a follower's would."""
        runner, announced = self._worker.runner, list[PackedStep]()
        with mock.patch.object(runner, "announce", announced.append if runner.ranks else None):
            super().forward(step)
        if announced and (self._steps[-1].drafts or self._steps[-1].slack or announced[0].extras):
            with self._ledger.measuring():
                runner.follow(announced[0])
