"""How long the workers' steps and transfers take in a replay."""

from dataclasses import dataclass
from typing import Protocol

from kvrelay.workers.sequence import Step
from kvrelay.workers.sim.timing import step_seconds


class Timing(Protocol):
    def step_seconds(self, step: Step) -> float: ...

    def transfer_seconds(self, tokens: int) -> float: ...


@dataclass(frozen=True, slots=True)
class Rates:
    """The simulated engine's model, in which a hand-off copies nothing."""

    token_ms: float
    prefill_tokens_per_s: float

    def step_seconds(self, step: Step) -> float:
        return step_seconds(step, self.token_ms, self.prefill_tokens_per_s)

    def transfer_seconds(self, tokens: int) -> float:
        return 0.0
