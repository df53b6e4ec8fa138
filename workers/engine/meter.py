"""Measures a worker's recent speeds, for the routers, and its running totals, for the planner."""

from collections.abc import Callable

from kvrelay.core.protocol.wire import Sample, Work
from kvrelay.workers.engine.scheduling.scheduler import ScheduledStep
from kvrelay.workers.engine.step import StepResult

_HALF_LIFE_S = 30.0  # Old samples fade, so that a worker or a link that was slow is tried again.
_BULK_TOKENS = 256


class Meter:
    """An amount of work and the time that it took, both decaying exponentially."""

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._count = self._seconds = 0.0
        self._faded_at = clock()

    @property
    def seconds_each(self) -> float:
        return self._seconds / self._count if self._count else 0.0

    def add(self, count: float, seconds: float) -> None:
        now = self._clock()
        kept = 0.5 ** ((now - self._faded_at) / _HALF_LIFE_S)
        self._count, self._seconds, self._faded_at = self._count * kept + count, self._seconds * kept + seconds, now

    def sample(self) -> Sample:
        self.add(0, 0)
        return Sample(self._count, self._seconds)


class Speeds:
    def __init__(self, clock: Callable[[], float]) -> None:
        self.prefill = Meter(clock)  # Prompt tokens.
        self.bulk = Meter(clock)  # Those in steps with many.
        self.decode = Meter(clock)  # Steps that only decode.
        self.link = Meter(clock)  # Imported tokens, and the transfer time that did not overlap their prefill.
        self.work = Work()
        self.shortest_step_s = 0.0

    def add_step(self, scheduled: ScheduledStep, result: StepResult, seconds: float, share_in_use: float) -> bool:
        """Returns whether the step computed any prompt tokens.

        `seconds` is the time since the step before ended, or since this one was launched if that was later.
        """
        step, sequences = scheduled
        prompts = [(c.end - c.start, s.num_output) for c, s in zip(step, sequences, strict=True) if not c.decodes]
        decodes, prompt_tokens = len(step) - len(prompts), sum(tokens for tokens, _ in prompts)
        recomputed = sum(tokens for tokens, num_output in prompts if num_output)  # After a preemption or migration.
        # Routers predict the time between tokens, so a step that gives each stream several counts as several.
        count = max(1, *(len(outcome.tokens) for outcome in result.outcomes)) if step[0].lookahead else 1
        self.add(seconds, prompt_tokens, decodes, share_in_use, count, recomputed, result.seconds)
        return prompt_tokens > 0

    def add(
        self,
        seconds: float,
        prompt_tokens: int,
        decodes: int,
        share_in_use: float,
        count: int = 1,
        recomputed: int = 0,
        device_s: float = 0.0,
    ) -> None:
        """Takes a step in which `decodes` streams got `count` tokens each."""
        work, new_s = self.work, 0.0
        if not prompt_tokens:
            self.decode.add(count, seconds)
            whole_s = max(seconds, device_s) / count  # `seconds` is too short if the last result came late.
            self.shortest_step_s = min(self.shortest_step_s or whole_s, whole_s)
        else:  # The prompts are charged only the time beyond that of a decode step.
            prompt_s = max(seconds - (decodes > 0) * self.decode.seconds_each, seconds / 16)
            self.prefill.add(prompt_tokens, prompt_s)
            if prompt_tokens >= _BULK_TOKENS:
                self.bulk.add(prompt_tokens, prompt_s)
            new_s = prompt_s * (1 - recomputed / prompt_tokens)
        work.prompt_s += new_s
        work.step_s += seconds - new_s
        if decodes:
            work.steps += count
            work.tokens += count * decodes
            work.token_s += seconds * decodes
            work.room += count * share_in_use
