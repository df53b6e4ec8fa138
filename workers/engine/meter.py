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
        # Steps that only decode, whatever tokens they bring: routers and slow grammars reckon with waits for a step.
        self.decode = Meter(clock)
        self._undrafted = Meter(clock)  # Those that gave each stream one token, as a step with prompts does.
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
        ahead = [(c, max(1, len(it.tokens))) for c, it in zip(step, result.outcomes, strict=True) if c.lookahead]
        if ahead and not ahead[0][0].draft_source:  # No drafts: in a replay, one step stands for a run of equal ones.
            each, steps = 1.0, max(tokens for _, tokens in ahead)
        else:
            each, steps = 1 + sum(tokens - 1 for chunk, tokens in ahead if chunk.decodes) / max(1, decodes), 1
        self.add(seconds, prompt_tokens, decodes, share_in_use, each, recomputed, result.seconds, steps)
        return prompt_tokens > 0

    def add(
        self,
        seconds: float,
        prompt_tokens: int,
        decodes: int,
        share_in_use: float,
        each: float = 1,
        recomputed: int = 0,
        device_s: float = 0.0,
        steps: int = 1,
    ) -> None:
        """Takes `steps` equal steps, in each of which `decodes` streams got a mean of `each` tokens."""
        work, new_s = self.work, 0.0
        if not prompt_tokens:
            self.decode.add(steps, seconds)
            if each == 1:
                self._undrafted.add(steps, seconds)
            whole_s = max(seconds, device_s) / steps  # `seconds` is too short if the last result came late.
            self.shortest_step_s = min(self.shortest_step_s or whole_s, whole_s)
        else:  # The prompts are charged only the time beyond that of a decode step.
            decode_s = min(self.decode.seconds_each, self._undrafted.seconds_each or self.shortest_step_s)
            prompt_s = max(seconds - (decodes > 0) * decode_s, seconds / 16)
            self.prefill.add(prompt_tokens, prompt_s)
            if prompt_tokens >= _BULK_TOKENS:
                self.bulk.add(prompt_tokens, prompt_s)
            new_s = prompt_s * (1 - recomputed / prompt_tokens)
        work.prompt_s += new_s
        work.step_s += seconds - new_s
        if decodes:
            # Drafts use time that a busy worker would not spend. As far as their tokens pay for it, that time counts
            # as further shortest steps, or the planner would take one fast stream for a full worker.
            worth = max(1, min(each, (seconds - new_s) / self.shortest_step_s)) if self.shortest_step_s else 1
            work.steps += steps * worth
            work.tokens += round(steps * each * decodes)
            work.token_s += seconds * decodes
            work.room += steps * worth * share_in_use
